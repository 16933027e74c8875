"""What we know of each framework, one file each."""
