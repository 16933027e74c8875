"""Whether rounding explains a difference."""
