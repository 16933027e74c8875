"""Values, records and findings. No input or output."""
