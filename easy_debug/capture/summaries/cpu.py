"""Summarises a value in the host's memory. NumPy can do all of it; torch's threads do the common cases faster."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from easy_debug.device.isolation import unobserved
from easy_debug.schema.leaf import Leaf, Stats
from easy_debug.schema.levels import Level
from easy_debug.tensors import fingerprint
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest
from easy_debug.tensors.leaves import scalar_leaf, tensor_leaf
from easy_debug.tensors.statistics import statistics
from easy_debug.tensors.torch_tensors import has_arithmetic

# Smaller tensors get a digest with their fingerprint. Larger ones would lose precision in one float32 sum.
_SMALL, _LARGE = 4096, 1 << 22
# A smaller sum of float32 squares has lost terms to underflow.
_LEAST_SQUARES = 1e-25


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
        leaf.stats = (known_stats and known_stats(leaf)) or _statistics(value, tensor)
    elif exact or not _add_norm_and_sketch(leaf, tensor):
        _add_whole_fingerprint(leaf, value, tensor, exact)
    return leaf


def _is_common(tensor: Any) -> bool:
    """Whether it is float32 of a middling size, in order in memory."""
    is_float32 = tensor is not None and tensor.is_floating_point() and tensor.element_size() == 4
    return is_float32 and _SMALL < tensor.numel() <= _LARGE and tensor.is_contiguous()


def _norm(flat: Any) -> float | None:
    """Return None unless all elements are finite, and their squares neither overflow nor vanish."""
    squares = flat.dot(flat).item()
    return math.sqrt(squares) if _LEAST_SQUARES < squares < math.inf else None


@unobserved
def _common_statistics(tensor: Any) -> Stats | None:
    flat = tensor.view(-1)
    norm = _norm(flat)
    if norm is None:
        return None
    return Stats(flat.amin().item(), flat.amax().item(), flat.sum().item() / len(flat), norm)


def _statistics(dense: Dense, tensor: Any) -> Stats:
    return (_common_statistics(tensor) if _is_common(tensor) else None) or statistics(dense)


@unobserved
def _common_sketch(tensor: Any) -> tuple[float, np.ndarray] | None:
    from easy_debug.capture.summaries import kernels

    matrix = tensor.view(-1, tensor.shape[-1])
    signs = kernels.sign_matrices(*matrix.shape)
    norm = _norm(tensor.view(-1))
    if signs is None or norm is None:
        return None
    return norm, signs[0].mm(matrix.mm(signs[1])).numpy()


def _add_norm_and_sketch(leaf: Leaf, tensor: Any) -> bool:
    """The cheapest fingerprint, for activations. Return False, with nothing done, where it does not apply."""
    measured = _common_sketch(tensor) if leaf.layout is None and _is_common(tensor) else None
    if measured is None:
        return False
    norm, sketch = measured
    leaf.stats, leaf.sketch = Stats(norm=norm), fingerprint.encode_scaled(sketch / norm)
    return True


@unobserved
def _sketch_with_torch(tensor: Any, leaf: Leaf) -> np.ndarray | None:
    from easy_debug.capture.summaries import kernels

    sketch = kernels.sketch(tensor, leaf.layout).numpy()
    return sketch if np.isfinite(sketch).all() else None


def _add_whole_fingerprint(leaf: Leaf, dense: Dense, tensor: Any, exact: bool) -> None:
    leaf.stats = statistics(dense)
    is_finite = leaf.stats.norm is not None and not leaf.stats.nonfinite
    sketch = _sketch_with_torch(tensor, leaf) if tensor is not None and is_finite else None
    if exact or sketch is None or dense.size <= _SMALL:
        leaf.digest = fingerprint.exact_digest(dense)
    if sketch is None:
        sketch = fingerprint.sketch(dense, leaf.layout)
    leaf.sketch = fingerprint.encode_sketch(sketch, leaf.stats.norm)
