"""The quick way for what most values on a CPU are: finite tensors of float32 or a half dtype, of a moderate size.

A step has hundreds of them, and most are small, so each call that is saved counts.
"""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from easy_debug.capture.summaries import host_sketch
from easy_debug.capture.summaries.cpu import SMALL
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.schema.layouts import Layout
from easy_debug.schema.leaf import Leaf, Stats
from easy_debug.tensors import dtypes, fingerprint, masks
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest_bytes
from easy_debug.tensors.torch_tensors import refuse_unless_readable

# NumPy is quicker on smaller tensors, and torch's threads on larger. Still larger would lose precision in one sum.
_FOR_NUMPY, _LARGEST = 16384, 1 << 22
# A smaller sum of float32 squares has lost terms to underflow.
_LEAST_SQUARES = 1e-25
_GLIMPSE = 64
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_DTYPES = {getattr(torch, name): (name, dtypes.RAW[name]) for name in ("float32", "bfloat16", "float16")}
# Only as much of it is ever read as the tensor has.
_Memory: Any = ctypes.c_float * _LARGEST


class Elements(NamedTuple):
    """A tensor that lies in order in memory, and a flat view of its bits that is good while it lives."""

    tensor: torch.Tensor
    dtype: str
    raw: np.ndarray

    def in_float32(self) -> tuple[torch.Tensor, np.ndarray]:
        """Return the numbers as a tensor and as a flat array, which are good until this thread's next call."""
        if self.dtype == "float32":
            return self.tensor, self.raw
        flat = _scratch.numbers[: self.raw.size]
        return _widened(self.tensor, flat), flat


class _Scratch(threading.local):
    """New memory for each tensor would cost more in page faults than reading it does."""

    def __init__(self) -> None:
        self.numbers = np.empty(_LARGEST, np.float32)


@unobserved
def _widened(tensor: torch.Tensor, flat: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(flat.reshape(tensor.shape)).copy_(tensor)


_scratch, _compacted = _Scratch(), unobserved(torch.Tensor.contiguous)


def elements(value: Any) -> Elements | None:
    """Return None for a value that is not of the common kind."""
    if type(value) not in _PLAIN or not value.is_cpu or value.layout is not torch.strided or value.is_nested:
        return None
    kind, size = _DTYPES.get(value.dtype), value.numel()
    if kind is None or not 0 < size <= _LARGEST or value.is_neg():
        return None
    # FSDP frees the memory under a tensor.
    if not value.is_contiguous():
        refuse_unless_readable(value)
        value = _compacted(value)
    elif value.untyped_storage().nbytes() < kind[1].itemsize * (value.storage_offset() + size):
        return None
    # `Tensor.numpy()` would forbid resizing it for good.
    return Elements(value, kind[0], np.frombuffer(_Memory.from_address(value.data_ptr()), kind[1], size))


def _root(squares: float) -> float | None:
    """Return None unless all elements are finite, and their squares neither overflow nor vanish."""
    return math.sqrt(squares) if _LEAST_SQUARES < squares < math.inf else None


def _small_stats(flat: np.ndarray, with_range: bool) -> Stats | None:
    norm = _root(float(np.vdot(flat, flat)))
    if norm is None or not with_range:
        return None if norm is None else Stats(norm=norm)
    return Stats(flat.item(flat.argmin()), flat.item(flat.argmax()), float(np.add.reduce(flat)) / flat.size, norm)


def _large_stats(line: torch.Tensor, with_range: bool) -> Stats | None:
    norm = _root(line.dot(line).item())
    if norm is None or not with_range:
        return None if norm is None else Stats(norm=norm)
    low, high = torch.aminmax(line)
    return Stats(low.item(), high.item(), line.sum().item() / len(line), norm)


@unobserved
def _large_stats_of(tensor: torch.Tensor) -> Stats | None:
    return _large_stats(tensor.view(-1), with_range=True)


class CommonCase:
    """Its methods return None where the general routine must take over.

    The `Dense` is good while what comes with it lives.
    """

    def __init__(self) -> None:
        # A module's output is often its parent's too, and the next one's input. A gradient is often its only term.
        self._sketched: dict[Hashable, tuple[weakref.ref[Any], Hashable, str]] = {}

    def forget(self) -> None:
        self._sketched.clear()

    def whole(
        self, path: str, tensor: Any, known: Callable[[Leaf], Stats | None] | None = None
    ) -> tuple[Leaf, Dense, Any] | None:
        """Return a leaf with a digest and statistics. `known` gives those of an earlier leaf with that digest."""
        found = elements(tensor)
        if found is None:
            return None
        leaf = Leaf(path, found.dtype, tuple(tensor.shape), digest=digest_bytes((found.raw,)))
        if not (stats := known and known(leaf)):
            wide, flat = found.in_float32()
            stats = _small_stats(flat, with_range=True) if flat.size <= _FOR_NUMPY else _large_stats_of(wide)
            if stats is None:
                return None
        leaf.stats = stats
        return (
            leaf,
            Dense(found.raw.reshape(leaf.shape), found.dtype, is_tensor=True),
            found.tensor.untyped_storage(),
        )

    def fingerprint(
        self, path: str, tensor: Any, layout: Layout | None, exact: bool, is_supplement: bool, may_repeat: bool
    ) -> tuple[Leaf, Dense, Any] | None:
        """A supplement gets only its norm, and with `exact` the digest that is quickest here.

        With `may_repeat`, a tensor that this step has already sketched, and that looks unchanged, is not sketched again.
        """
        found = elements(tensor)
        leaf = found and Leaf(path, found.dtype, tuple(tensor.shape), layout=layout)
        if found is None or leaf is None or (factors := host_sketch.factors(leaf.shape, layout)) is None:
            return None
        (wide, flat), raw = found.in_float32(), found.raw
        is_full = (exact or flat.size <= SMALL) and not is_supplement
        if flat.size > _FOR_NUMPY:
            self._measure_large(leaf, found, wide, factors, is_full, may_repeat and not (exact and is_supplement))
        elif stats := _small_stats(flat, is_full):
            leaf.stats, leaf.sketch = stats, fingerprint.encode_scaled(factors.of_small(flat) / stats.norm)
        if leaf.sketch is None or (
            (leaf.stats.norm or 0) >= -masks.MASKED and masks.is_mask(float(flat.min()), float(flat.max()))
        ):
            return None
        dense = Dense(raw, found.dtype, is_tensor=True)
        if is_full:
            is_words = not (raw.nbytes % 4 or found.tensor.data_ptr() % 4)
            leaf.digest = (
                fingerprint.exact_digest_of_words(raw.view(np.int32))
                if is_words
                else fingerprint.exact_digest(dense)
            )
        elif exact:
            leaf.digest = digest_bytes((raw,))
        return leaf, dense, found.tensor

    @unobserved
    def _measure_large(
        self,
        leaf: Leaf,
        found: Elements,
        wide: torch.Tensor,
        factors: host_sketch.Factors,
        with_range: bool,
        may_repeat: bool,
    ) -> None:
        """Leave the leaf without a sketch if the general routine must take over."""
        line, (tensor, _, raw) = wide.view(-1), found
        stats = _large_stats(line, with_range)
        if stats is None or accelerator.rounds_products(line):
            return
        leaf.stats = stats
        if not may_repeat or tensor.is_inference():
            leaf.sketch = fingerprint.encode_scaled(factors.of_large(line) / stats.norm)
            return
        storage, key = tensor.untyped_storage(), (tensor.data_ptr(), leaf.shape, leaf.layout, tensor._version)
        # A collective, or a write through `.data`, leaves the version as it was. The norm or a glimpse shows those.
        witness, earlier = (stats.norm, raw[:: raw.size // _GLIMPSE | 1].tobytes()), self._sketched.get(key)
        if earlier is None or earlier[0]() is not storage or earlier[1] != witness:
            text = fingerprint.encode_scaled(factors.of_large(line) / stats.norm)
            earlier = self._sketched[key] = weakref.ref(storage), witness, text
        leaf.sketch = earlier[2]
