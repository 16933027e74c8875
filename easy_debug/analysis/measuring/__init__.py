"""How far two tensors are apart, and in what pattern."""
