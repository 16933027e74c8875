"""Tensors that relate each token to the tokens that it looks at. Their last dim is padded too."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from easy_debug.analysis.resharding.assembly import load_dense
from easy_debug.analysis.tokens.batch import Batch
from easy_debug.schema.leaf import Leaf
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.masks import MASKED


def is_mask(leaf: Leaf) -> bool:
    """Booleans, or zeros with a huge negative number or infinity between them."""
    stats = leaf.stats
    if len(leaf.shape) < 2 or stats.nan:
        return False
    if leaf.dtype == "bool":
        return len(leaf.shape) > 2 or leaf.shape[0] == leaf.shape[1]
    is_low = bool(stats.neg_inf) or (stats.min or 0) <= MASKED
    is_blank = stats.norm == 0 and len(leaf.shape) == 4 and leaf.shape[1] == 1
    return is_blank or (is_low and not stats.max) or bool(leaf.mask and not leaf.mask.norm and not stats.max)


def are_weights(leaf: Leaf) -> bool:
    """Whether it may be the weights of attention, by head and token, which add up to 1."""
    stats = leaf.stats
    return (
        len(leaf.shape) == 4
        and (stats.min or 0) >= 0
        and math.isclose((stats.mean or 0) * leaf.shape[-1], 1, rel_tol=0.02)
    )


@dataclass
class _Counts:
    mask: StoredLeaf
    # A token's row and column.
    row: int
    column: int

    def __call__(self) -> Dense:
        values = load_dense(self.mask).values()
        sees = values if values.dtype.kind == "b" else values > MASKED
        # True means either, by the function that takes the mask. A token always sees itself.
        queries, keys = sees.shape[-2:]
        of_row = sees[self.row % len(sees)] if sees.ndim > 2 else sees
        is_inverse = (
            values.dtype.kind == "b" and queries == keys and not of_row[..., self.column, self.column].any()
        )
        return Dense(np.count_nonzero(sees != is_inverse, axis=-1).astype(np.int64), is_tensor=True)


def as_counts(mask: StoredLeaf, batch: Batch) -> tuple[Leaf, Callable[[], Dense]] | None:
    """Return how many tokens each token may look at, whatever the mask's form and its padding."""
    leaf = mask.leaf
    if leaf.shape[-2] != batch.columns or leaf.shape[-1] < batch.columns or len(leaf.shape) > 4:
        return None
    row, column = np.unravel_index(batch.real.argmax(), batch.real.shape)
    counts = Leaf(leaf.path, "int64", leaf.shape[:-1], digest=leaf.digest and f"{leaf.digest} counted")
    return counts, _Counts(mask, int(row), int(column))
