"""Which records are counterparts: across ranks, across runs, and in collectives."""
