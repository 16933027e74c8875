"""Tensors as NumPy blocks: dtypes, statistics, digests, fingerprints, shards and differences."""
