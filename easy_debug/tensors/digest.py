"""Digests of leaves, and who disagrees by them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np

from easy_debug.tensors.dense import Dense


def digest_bytes(parts: Iterable[Any]) -> str:
    # Imported late: fingerprints must work where no compiled package but torch and NumPy exists.
    import xxhash

    hasher = xxhash.xxh3_64()
    for part in parts:
        hasher.update(part)
    return hasher.hexdigest()


def digest(dense: Dense) -> str:
    """Return the xxh3 of the elements' bytes, in row-major order."""
    return digest_bytes(chunk.view(np.uint8) for chunk in dense.raw_chunks(1 << 20) if chunk.nbytes)


def odd_ranks(digests: Mapping[int, Hashable]) -> list[int]:
    """Return the ranks outside the majority, or all of them if there is none."""
    common, count = Counter(digests.values()).most_common(1)[0]
    if 2 * count <= len(digests):
        return sorted(digests)
    return sorted(rank for rank, value in digests.items() if value != common)
