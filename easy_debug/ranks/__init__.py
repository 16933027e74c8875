"""Which rank this process is, and which run it belongs to."""
