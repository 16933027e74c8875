"""A hash of each row and each column of a tensor, from one pass over it. Rounding to half precision keeps them."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from easy_debug.tensors.dense import blocks
from easy_debug.tensors.difference import Values

ROWS, COLUMNS = 0, 1
# Sums of products of 16 bits and these many are exact in float64, for lines of up to half a million elements.
_BITS = 18
_ODD = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)


class Lines(NamedTuple):
    shape: tuple[int, ...]
    # Of the rows and of the columns, in the last two dims. A vector is one row.
    hashes: tuple[np.ndarray, np.ndarray]
    is_constant: bool

    def whole(self, axis: int = ROWS) -> bytes:
        return self.hashes[axis].tobytes()


@functools.lru_cache(64)
def _multipliers(length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(1, 1 << _BITS, (length, 2)).astype(np.float64)


def _rounded(values: np.ndarray, half: str) -> np.ndarray:
    """Return the bits of the nearest numbers in a half dtype."""
    wide = values.real.astype(np.float32) + np.float32(0)  # No zero has a sign.
    if half == "float16":
        with np.errstate(over="ignore"):
            return (wide.astype(np.float16) + np.float16(0)).view(np.uint16).astype(np.float64)
    bits = wide.view(np.uint32)
    return ((bits + (((bits >> 16) & 1) + 0x7FFF)) >> 16).astype(np.float64)


def _hashed(sums: np.ndarray, length: int) -> np.ndarray:
    return sums.reshape(-1, 2).astype(np.uint64) @ _ODD + np.uint64(length)


def lines_of(tensor: Values, half: str) -> Lines:
    shape = (1, 1, *tensor.shape)[-max(2, len(tensor.shape)) :]
    *outer, height, width = shape
    rows, columns = np.zeros((*outer, height, 2)), np.zeros((*outer, width, 2))
    low, high = np.inf, -np.inf
    for box in blocks(tensor.shape):
        *slabs, down, across = (slice(0, 1), slice(0, 1), *box)[-len(shape) :]
        bits = _rounded(np.atleast_2d(tensor.read(box)), half)
        low, high = min(low, bits.min()), max(high, bits.max())
        rows[(*slabs, down)] += bits @ _multipliers(width)[across]
        if len(tensor.shape) > 1:
            columns[(*slabs, across)] += bits.swapaxes(-1, -2) @ _multipliers(height)[down]
    return Lines(
        tuple(tensor.shape),
        (_hashed(rows, width), _hashed(columns[..., : width * (len(tensor.shape) > 1), :], height)),
        low >= high,
    )


def as_lines(values: np.ndarray, axis: int) -> np.ndarray:
    """Return a tensor with one row for each of its lines. A vector's elements are its lines."""
    if values.ndim < 2:
        return values.reshape(-1, 1)
    turned = values.swapaxes(-1, -2) if axis == COLUMNS else values
    return turned.reshape(-1, turned.shape[-1])
