"""The sketch of a float32 matrix in the host's memory, with factors that are made once for each shape."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
import torch

from easy_debug.schema.layouts import Layout
from easy_debug.tensors import fingerprint
from easy_debug.tensors.fingerprint import COLUMN_SALT, ROW_SALT, WIDTH
from easy_debug.tensors.shards import placed_parts

_MOST_POSITIONS = 1 << 15
# From so many rows on, those with the same four signs are summed first: four additions an element, for 17 products.
_MANY_ROWS, _BITS = 192, 4
_GROUPS, _PATTERNS = WIDTH // _BITS, 1 << _BITS
_FEW_ROWS = 64


def _signs_of_bags() -> np.ndarray:
    """Return what turns the sums of the bags into the sketch's rows."""
    left = np.zeros((WIDTH + 1, _GROUPS * _PATTERNS), np.float32)
    for sign in range(WIDTH):
        group, bit = divmod(sign, _BITS)
        left[sign, group * _PATTERNS : (group + 1) * _PATTERNS] = 1 - 2 * (np.arange(_PATTERNS) >> bit & 1)
    left[WIDTH, :_PATTERNS] = 1
    return left


class Factors(NamedTuple):
    left: np.ndarray
    right: np.ndarray
    # The same for torch. With bags, which are the rows in each and where each begins, `left` takes their sums.
    tensors: tuple[torch.Tensor, torch.Tensor]
    bags: tuple[torch.Tensor, torch.Tensor] | None

    def of_small(self, flat: np.ndarray) -> np.ndarray:
        return self.left.dot(flat.reshape(-1, len(self.right)).dot(self.right))

    def of_large(self, line: torch.Tensor) -> np.ndarray:
        (left, right), matrix = self.tensors, line.view(-1, len(self.right))
        if self.bags:
            matrix = torch.embedding_bag(matrix, *self.bags)[0]
        # A product with 17 columns takes half as long again as one with 17 rows.
        return (left.mm(matrix).mm(right) if len(matrix) >= _FEW_ROWS else left.mm(matrix.mm(right))).numpy()


@functools.lru_cache(maxsize=64)
def _right(columns: bytes) -> np.ndarray:
    return fingerprint.signs(np.frombuffer(columns, np.int64), COLUMN_SALT).astype(np.float32)


def _bags(rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    bits, groups = fingerprint.mix(rows, ROW_SALT).astype(np.uint16), np.arange(_GROUPS, dtype=np.uint16)[:, None]
    bags = ((bits >> groups * _BITS) % _PATTERNS + groups * _PATTERNS).ravel()
    order = bags.argsort(kind="stable")
    starts = np.searchsorted(bags[order], np.arange(_GROUPS * _PATTERNS))
    return torch.from_numpy(order % len(rows)), torch.from_numpy(starts)


@functools.lru_cache(maxsize=128)
def factors(shape: tuple[int, ...], layout: Layout | None) -> Factors | None:
    """Return None for a shard that is no box of its whole, and for a side that is too long."""
    whole, parts = placed_parts(layout, shape)
    if len(parts) != 1:
        return None
    rows, columns = fingerprint.rows_and_columns(parts[0].region, whole)
    if max(len(rows), len(columns)) > _MOST_POSITIONS:
        return None
    left = np.ascontiguousarray(fingerprint.signs(rows, ROW_SALT).T, np.float32)
    right, has_bags = _right(columns.astype(np.int64).tobytes()), len(rows) >= _MANY_ROWS
    tensors = torch.from_numpy(_signs_of_bags() if has_bags else left), torch.from_numpy(right)
    return Factors(left, right, tensors, _bags(rows) if has_bags else None)
