"""Who this process is, and helpers that talk to the other ranks."""
