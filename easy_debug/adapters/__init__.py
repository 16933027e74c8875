"""What we know of frameworks, behind one interface."""
