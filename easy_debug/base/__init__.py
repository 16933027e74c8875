"""What every layer uses: errors, text, selections of steps and ranks, and progress bars."""
