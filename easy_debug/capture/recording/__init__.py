"""The one way from a probe to the run's folder."""
