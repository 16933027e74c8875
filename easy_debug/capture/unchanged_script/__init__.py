"""`easy-debug run`: starts a script as Python would, and finds its models."""
