"""The model and the optimizer that a run is held to."""
