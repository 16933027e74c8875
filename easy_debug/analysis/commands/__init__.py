"""What `check` and `compare` do: read steps, and show them to the rules."""
