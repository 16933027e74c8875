"""What happened when and where in one run."""
