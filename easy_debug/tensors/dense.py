"""A tensor or array without torch, read a block at a time."""

from __future__ import annotations

import itertools
import math
import mmap
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from easy_debug.schema.layouts import Layout
from easy_debug.tensors import dtypes

# Elements in a block: its temporaries stay in the cache.
BLOCK = 1 << 17
_RESIDENT_BYTES = 32 << 20
Box = tuple[slice, ...]


def blocks(shape: Sequence[int], limit: int = BLOCK) -> Iterator[Box]:
    """Cut a shape into boxes of at most `limit` elements, in row-major order."""
    if 0 in shape:
        return
    cut, inner = len(shape), 1
    while cut and inner * shape[cut - 1] <= limit:
        cut -= 1
        inner *= shape[cut]
    tail = tuple(slice(0, size) for size in shape[cut:])
    if cut == 0:
        yield tail
        return
    step, size = limit // inner, shape[cut - 1]
    for outer in itertools.product(*map(range, shape[: cut - 1])):
        head = tuple(slice(i, i + 1) for i in outer)
        for start in range(0, size, step):
            yield (*head, slice(start, min(start + step, size)), *tail)


class Dense:
    """Elements in `raw`, to be understood as `dtype`, which NumPy may not know."""

    __slots__ = (
        "raw",
        "dtype",
        "is_tensor",
        "note",
        "storage",
        "backing",
        "device",
        "layout",
        "aliases",
        "_touched",
    )

    def __init__(self, raw: np.ndarray, dtype: str | None = None, *, is_tensor: bool = False, backing: Any = None):
        self.raw = raw
        self.dtype = dtype or dtypes.numpy_name(raw.dtype)
        self.is_tensor = is_tensor
        self.backing = backing
        self.note = ""  # What `view` should add: sparse, quantized, a DTensor's placements.
        self.storage: str | None = None
        self.device = "cpu"
        self.layout: Layout | None = None
        # The other names that its file notes for it. None in a format that never drops a tied weight's name.
        self.aliases: tuple[str, ...] | None = None
        self._touched = 0

    @property
    def memory(self) -> Hashable:
        """What is equal between the same elements under two names."""
        return self.raw.__array_interface__["data"][0], self.shape, self.raw.strides, self.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.raw.shape

    @property
    def size(self) -> int:
        return self.raw.size

    @property
    def is_numeric(self) -> bool:
        return self.raw.dtype.kind in "biufc"

    def like(self, raw: np.ndarray) -> Dense:
        return Dense(raw, self.dtype, is_tensor=self.is_tensor, backing=self.backing)

    def contiguous(self) -> Dense:
        if self.raw.flags.c_contiguous:
            return self
        copy = self.like(np.ascontiguousarray(self.raw))
        copy.device, copy.layout = self.device, self.layout
        return copy

    def raw_block(self, box: Any) -> np.ndarray:
        if isinstance(self.backing, mmap.mmap) and self._touched > _RESIDENT_BYTES:
            self.release()
        block = np.asarray(self.raw[box]) if box else self.raw
        if self.backing is not None:
            contiguous = block.flags.c_contiguous
            self._touched += block.nbytes if contiguous else max(block.nbytes, _span(block))
        return block

    def release(self) -> None:
        """Give mapped pages back, or a long pass would count the whole file as our memory."""
        if isinstance(self.backing, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self.backing.madvise(mmap.MADV_DONTNEED)
        self._touched = 0

    def read(self, box: Any) -> np.ndarray:
        return dtypes.decode(self.raw_block(box), self.dtype)

    def values(self) -> np.ndarray:
        return dtypes.decode(self.raw, self.dtype)

    def raw_chunks(self, limit: int = BLOCK) -> Iterator[np.ndarray]:
        """Yield the raw elements, flat, in row-major order and native byte order."""
        raw = self.raw
        if raw.size <= limit and raw.dtype.isnative and self.backing is None:
            if raw.size:
                yield raw.ravel()
            return
        for box in blocks(raw.shape, limit):
            block = self.raw_block(box).ravel()
            yield block if block.dtype.isnative else block.astype(block.dtype.newbyteorder("="))
        self.release()


def _span(block: np.ndarray) -> int:
    return sum(abs(stride) * (size - 1) for stride, size in zip(block.strides, block.shape))


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Take flat values. OpenBLAS would start threads for float64, and those stall beside torch's."""
    if a.dtype.kind == b.dtype.kind == "f" and max(a.itemsize, b.itemsize) == 8:
        return float(np.einsum("i,i", a.ravel(), b.ravel()))
    return float(np.vdot(a, b).real)


def norm(values: np.ndarray) -> float:
    """Return the L2 norm of flat values, where their squares would overflow or vanish too."""
    if values.dtype.kind not in "fc":
        values = values.astype(np.float64)
    squares = dot(values, values)
    if 1e-25 < squares < math.inf or squares != squares:
        return math.sqrt(squares)
    sizes = np.abs(values)
    largest = float(sizes.max()) if sizes.size else 0.0
    if largest == 0 or not math.isfinite(largest):
        return largest
    sizes = sizes.astype(np.float64) / largest
    return largest * math.sqrt(float(np.vdot(sizes, sizes)))
