"""What must hold within one training step, and from each step to the next, in any correct run."""
