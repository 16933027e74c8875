"""Sparse and quantized tensors as the numbers that they stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from easy_debug.base.errors import EasyDebugError
from easy_debug.tensors.dense import Dense

# Up to here a sparse tensor compares equal to its dense twin.
DENSE_LIMIT = 1 << 24


def from_coordinates(indices: np.ndarray, values: Dense, shape: Sequence[int], layout: str) -> Any:
    """Return a `Dense`, or for a huge shape its coalesced indices and values."""
    shape = tuple(shape)
    numbers = values.values()
    sparse_shape = np.array(shape[: len(indices)]).reshape(-1, 1)
    if indices.size and ((indices < 0).any() or (indices >= sparse_shape).any()):
        raise EasyDebugError("a sparse tensor has indices outside its shape")
    if math.prod(shape) <= DENSE_LIMIT:
        whole = np.zeros(shape, numbers.dtype)
        if len(indices):
            np.add.at(whole, tuple(indices), numbers)
        else:
            whole += numbers.sum(axis=0)
        dense = _in_dtype(whole, values.dtype)
        dense.note = f"{layout}, {indices.shape[1]:,} stored"
        return dense
    unique, where = np.unique(indices, axis=1, return_inverse=True)
    sums = np.zeros((unique.shape[1], *numbers.shape[1:]), numbers.dtype)
    np.add.at(sums, where.reshape(-1), numbers)
    kept = (sums != 0).any(axis=tuple(range(1, sums.ndim)))
    return {
        "size": str(list(shape)),
        "indices": Dense(unique[:, kept], is_tensor=True),
        "values": _in_dtype(sums[kept], values.dtype),
    }


def _in_dtype(numbers: np.ndarray, dtype: str) -> Dense:
    if dtype == "bfloat16":
        bits = numbers.view(np.uint32)
        rounded = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).astype(np.uint16)
        return Dense(np.asarray(rounded), dtype, is_tensor=True)
    return Dense(numbers.astype(np.float16) if dtype == "float16" else numbers, is_tensor=True)


def from_compressed(
    pointers: np.ndarray, plain: np.ndarray, values: Dense, shape: Sequence[int], layout: str
) -> Any:
    """Take the CSR, CSC, BSR and BSC layouts, with batch dims or without."""
    batch = pointers.shape[:-1]
    batches, stored = math.prod(batch), plain.shape[-1]
    counts = np.diff(pointers.reshape(batches, -1), axis=1)
    if (counts < 0).any() or (counts > stored).any() or (counts.sum(axis=1) != stored).any():
        raise EasyDebugError("a sparse tensor's indices do not match its values")
    major = np.repeat(np.tile(np.arange(counts.shape[1]), batches), counts.ravel())
    rows, columns = (major, plain.ravel()) if layout.endswith("r") else (plain.ravel(), major)
    owner = np.repeat(np.arange(batches), stored)
    raw = values.raw.reshape(batches * stored, *values.shape[len(batch) + 1 :])
    if layout.startswith("sparse_b"):
        height, width = raw.shape[1:3]
        down, across = np.divmod(np.arange(height * width), width)
        rows, columns = (rows[:, None] * height + down).ravel(), (columns[:, None] * width + across).ravel()
        owner = np.repeat(owner, height * width)
        raw = raw.reshape(len(rows), *raw.shape[3:])
    leading = np.unravel_index(owner, batch) if batch else ()
    return from_coordinates(np.stack([*leading, rows, columns]).astype(np.int64), values.like(raw), shape, layout)


def dequantized(codes: Dense, scale: Any, zero_point: Any, axis: int | None = None) -> Dense:
    if axis is not None:
        shape = [-1 if dim == axis else 1 for dim in range(len(codes.shape))]
        scale, zero_point = np.reshape(scale, shape), np.reshape(zero_point, shape)
    numbers = (codes.values().astype(np.float64) - zero_point).astype(np.float32) * np.asarray(scale, np.float32)
    dense = Dense(np.asarray(numbers, np.float32), is_tensor=True)
    dense.note = f"dequantized from {codes.dtype}"
    return dense
