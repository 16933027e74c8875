"""Moves runs between machines."""
