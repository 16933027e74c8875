"""A run's folder: its writer, its indexes and its values."""
