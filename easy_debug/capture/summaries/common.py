"""The quick way for what most values on a CPU are: finite float32 tensors that lie in order in memory.

A step has hundreds of them, and most are small, so each call that is saved counts.
"""

from __future__ import annotations

import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from easy_debug.capture.summaries import tables
from easy_debug.capture.summaries.cpu import SMALL
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.schema.leaf import Leaf, Stats
from easy_debug.tensors import fingerprint, masks
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest_bytes

# NumPy is quicker on smaller tensors, and torch's threads on larger. Still larger would lose precision in one sum.
_FOR_NUMPY, _LARGEST = 16384, 1 << 22
# A smaller sum of float32 squares has lost terms to underflow.
_LEAST_SQUARES = 1e-25
_GLIMPSE, _FEW_ROWS = 64, 64
_PLAIN = (torch.Tensor, torch.nn.Parameter)
# Only as much of it is ever read as the tensor has.
_Memory: Any = ctypes.c_float * _LARGEST


def elements(value: Any) -> np.ndarray | None:
    """Return a flat view that is good while the tensor lives, or None for a value that is not of the common kind."""
    is_plain = (
        type(value) in _PLAIN and value.dtype is torch.float32 and value.is_cpu and value.layout is torch.strided
    )
    if not is_plain or value.is_nested or value.is_neg() or not value.is_contiguous():
        return None
    size = value.numel()
    # FSDP frees the memory under a tensor.
    if not 0 < size <= _LARGEST or value.untyped_storage().nbytes() < 4 * (value.storage_offset() + size):
        return None
    # `Tensor.numpy()` would forbid resizing it for good.
    return np.frombuffer(_Memory.from_address(value.data_ptr()), np.float32, size)


def _root(squares: float) -> float | None:
    """Return None unless all elements are finite, and their squares neither overflow nor vanish."""
    return math.sqrt(squares) if _LEAST_SQUARES < squares < math.inf else None


@functools.lru_cache(maxsize=32)
def _sign_matrices(rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    if max(rows, columns) > tables.LENGTH // 8:
        return None
    left, right = (
        tables.signs((range(size),), (size,), range(size), salt, torch.empty(0, dtype=torch.float32, device="cpu"))
        for size, salt in ((rows, fingerprint.ROW_SALT), (columns, fingerprint.COLUMN_SALT))
    )
    return left.T.contiguous(), right


@functools.lru_cache(maxsize=32)
@unobserved
def _small_signs(rows: int, columns: int) -> tuple[np.ndarray, ...]:
    return tuple(factor.numpy() for factor in _sign_matrices(rows, columns) or ())


def _measure_small(leaf: Leaf, flat: np.ndarray, with_range: bool, with_sketch: bool) -> bool:
    norm = _root(float(np.vdot(flat, flat)))
    if norm is None:
        return False
    if with_range:
        leaf.stats = Stats(
            flat.item(flat.argmin()), flat.item(flat.argmax()), float(np.einsum("i->", flat)) / flat.size, norm
        )
    else:
        leaf.stats = Stats(norm=norm)
    if with_sketch:
        matrix = flat.reshape(-1, leaf.shape[-1] if leaf.shape else 1)
        left, right = _small_signs(*matrix.shape)
        leaf.sketch = fingerprint.encode_scaled(left.dot(matrix.dot(right) / norm))
    return True


class CommonCase:
    """Its methods return None where the general routine must take over. The `Dense` is good while the tensor lives."""

    def __init__(self) -> None:
        # A module's output is often its parent's too, and the next one's input.
        self._sketched: dict[Hashable, tuple[weakref.ref[Any], Hashable, str]] = {}

    def forget(self) -> None:
        self._sketched.clear()

    def whole(
        self, path: str, tensor: Any, known: Callable[[Leaf], Stats | None] | None
    ) -> tuple[Leaf, Dense] | None:
        """Return a leaf with a digest and statistics. `known` gives those of an earlier leaf with that digest."""
        flat = elements(tensor)
        if flat is None:
            return None
        leaf = Leaf(path, "float32", tuple(tensor.shape), digest=digest_bytes((flat,)))
        if stats := known and known(leaf):
            leaf.stats = stats
        elif not self._measure(leaf, tensor, flat, with_range=True, with_sketch=False):
            return None
        return leaf, Dense(flat.reshape(leaf.shape), "float32", is_tensor=True)

    def fingerprint(self, path: str, tensor: Any, exact: bool, is_supplement: bool) -> tuple[Leaf, Dense] | None:
        """A supplement gets only its norm, and with `exact` the digest that is quickest here."""
        flat = elements(tensor)
        if flat is None:
            return None
        leaf, is_full = (
            Leaf(path, "float32", tuple(tensor.shape)),
            (exact or flat.size <= SMALL) and not is_supplement,
        )
        if not self._measure(
            leaf, tensor, flat, with_range=is_full, with_sketch=True, may_repeat=not (exact or is_supplement)
        ):
            return None
        if (leaf.stats.norm or 0) >= -masks.MASKED and masks.is_mask(float(flat.min()), float(flat.max())):
            return None
        if is_full:
            leaf.digest = fingerprint.exact_digest_of_words(flat.view(np.int32))
        elif exact:
            leaf.digest = digest_bytes((flat,))
        return leaf, Dense(flat, "float32", is_tensor=True)

    def _measure(
        self,
        leaf: Leaf,
        tensor: Any,
        flat: np.ndarray,
        with_range: bool,
        with_sketch: bool,
        may_repeat: bool = False,
    ) -> bool:
        if flat.size <= _FOR_NUMPY:
            return _measure_small(leaf, flat, with_range, with_sketch)
        glimpse = (
            flat[:: flat.size // _GLIMPSE | 1].tobytes() if may_repeat and not tensor.is_inference() else None
        )
        return self._measure_large(leaf, tensor, with_range, with_sketch, glimpse)

    @unobserved
    def _measure_large(
        self, leaf: Leaf, tensor: torch.Tensor, with_range: bool, with_sketch: bool, glimpse: bytes | None
    ) -> bool:
        line = tensor.view(-1)
        norm = _root(line.dot(line).item())
        if norm is None:
            return False
        if with_range:
            low, high = torch.aminmax(line)
            leaf.stats = Stats(low.item(), high.item(), line.sum().item() / len(line), norm)
        else:
            leaf.stats = Stats(norm=norm)
        if with_sketch:
            leaf.sketch = self._large_sketch(tensor, norm, glimpse)
        return not with_sketch or leaf.sketch is not None

    def _large_sketch(self, tensor: torch.Tensor, norm: float, glimpse: bytes | None) -> str | None:
        """With a `glimpse` of its elements, an activation that was just sketched is not sketched again."""
        storage, shape = tensor.untyped_storage(), tensor.shape
        key = None if glimpse is None else (tensor.data_ptr(), shape, tensor._version)
        # A collective, or a write through `.data`, leaves the version as it was. The norm or the glimpse shows those.
        earlier = self._sketched.get(key)
        if earlier is not None and earlier[0]() is storage and earlier[1] == (norm, glimpse):
            return earlier[2]
        matrix = tensor.view(-1, shape[-1])
        signs = _sign_matrices(*matrix.shape)
        if signs is None or accelerator.rounds_products(tensor):
            return None
        # A product with 17 columns takes half as long again as one with 17 rows.
        left, right = signs
        sketch = left.mm(matrix).mm(right) if len(matrix) > _FEW_ROWS else left.mm(matrix.mm(right))
        text = fingerprint.encode_scaled(sketch.numpy() / norm)
        if key is not None:
            self._sketched[key] = weakref.ref(storage), (norm, glimpse), text
        return text
