"""Summarises any value in the host's memory."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from easy_debug.device.isolation import unobserved
from easy_debug.schema.leaf import Leaf, Stats
from easy_debug.schema.levels import Level
from easy_debug.tensors import fingerprint, masks
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest
from easy_debug.tensors.leaves import scalar_leaf, tensor_leaf
from easy_debug.tensors.statistics import statistics
from easy_debug.tensors.torch_tensors import has_arithmetic

# Smaller tensors get a digest with their fingerprint.
SMALL = 4096


def summarise(
    path: str,
    value: Any,
    level: Level = Level.TENSOR,
    tensor: Any = None,
    exact: bool = True,
    known_stats: Callable[[Leaf], Stats | None] | None = None,
) -> Leaf:
    """Describe a `Dense` or a scalar.

    `tensor` holds the same elements, where they came from torch. Without `exact`, a large fingerprint gets no digest.
    `known_stats` gives the statistics of an earlier leaf with the same digest.
    """
    if not isinstance(value, Dense):
        return scalar_leaf(path, value)
    leaf = tensor_leaf(path, value)
    if tensor is not None and not (tensor.is_cpu and has_arithmetic(tensor) and not tensor.is_neg()):
        tensor = None
    if level is not Level.FINGERPRINT or not value.is_numeric:
        leaf.digest = digest(value)
        leaf.stats = (known_stats and known_stats(leaf)) or statistics(value)
    else:
        _add_fingerprint(leaf, value, tensor, exact)
    return leaf


@unobserved
def _sketch_with_torch(tensor: Any, leaf: Leaf) -> np.ndarray | None:
    from easy_debug.capture.summaries import kernels

    sketch = kernels.sketch(tensor, leaf.layout).numpy()
    return sketch if np.isfinite(sketch).all() else None


def _add_fingerprint(leaf: Leaf, dense: Dense, tensor: Any, exact: bool) -> None:
    leaf.stats = statistics(dense)
    is_finite = leaf.stats.norm is not None and not leaf.stats.nonfinite
    sketch = _sketch_with_torch(tensor, leaf) if tensor is not None and is_finite else None
    if exact or sketch is None or dense.size <= SMALL:
        leaf.digest = fingerprint.exact_digest(dense)
    if sketch is None:
        sketch = fingerprint.sketch(dense, leaf.layout)
    leaf.sketch = fingerprint.encode_sketch(sketch, leaf.stats.norm)
    leaf.mask = masks.describe(dense, leaf.layout, leaf.stats)
