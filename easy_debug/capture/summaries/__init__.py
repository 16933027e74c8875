"""Statistics, digests and fingerprints of a live tensor: one routine for each device."""
