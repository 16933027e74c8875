"""What a run says of one model: its state, its passes, and how the pieces of a value fit together."""
