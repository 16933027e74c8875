"""Pairs the rows that one expert was given on two sides, by their values."""

from __future__ import annotations

import numpy as np

from easy_debug.analysis.matching.step_of_one_run import BothLeaves, PlacedLeaf
from easy_debug.analysis.measuring.nearest_rows import nearest_rows, sketch_rows
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Assembly, Fit
from easy_debug.analysis.resharding.picks import Pick
from easy_debug.tensors import dtypes


def _calls(leaves: list[PlacedLeaf]) -> list[tuple[int, int, tuple[int, ...]]]:
    return [(placed.rank, placed.micro, placed.leaf.shape[:1]) for placed in leaves]


def _sketch(leaves: list[PlacedLeaf]) -> np.ndarray:
    return np.concatenate(
        [sketch_rows(assembly.load_dense(each.stored.stored(each.leaf)).values()) for each in leaves]
    )


def _gathered(leaves: list[PlacedLeaf], rows: np.ndarray) -> Assembly:
    parts, start = [], 0
    for placed in leaves:
        own = np.flatnonzero((rows >= start) & (rows < start + placed.leaf.shape[0]))
        whole = assembly.single(placed.stored.stored(placed.leaf), placed.rank)
        parts += [(whole, own, Pick((0,), (rows[own] - start,)))] if len(own) else []
        start += placed.leaf.shape[0]
    return assembly.of_rows(parts, len(rows))


class RoutedRows:
    """Equal rows give equal outputs, so it does not matter which of them pair. Their gradients do differ."""

    def __init__(self, inputs: BothLeaves):
        self._calls = list(map(_calls, inputs))
        self._rows: tuple[np.ndarray, np.ndarray] | None = None
        leaves = [placed.leaf for side in inputs for placed in side]
        are_rows = all(len(leaf.shape) == 2 and dtypes.noise(leaf.dtype) for leaf in leaves)
        filled = [[placed.leaf.signature for placed in side if placed.leaf.size] for side in inputs]
        # Ranks that were given the same rows hold parts of one expert.
        if (
            are_rows
            and len({leaf.shape[1] for leaf in leaves}) == 1
            and all(0 < len(set(s)) == len(s) for s in filled)
        ):
            self._rows = nearest_rows(*map(_sketch, inputs))

    def fit(self, leaves: BothLeaves) -> Fit | None:
        """Return None for a value of the expert that does not have one row for each of its input's."""
        rests = {placed.leaf.shape[1:] for side in leaves for placed in side}
        if (
            self._rows is None
            or not len(self._rows[0])
            or list(map(_calls, leaves)) != self._calls
            or len(rests) > 1
        ):
            return None
        return _gathered(leaves[0], self._rows[0]), _gathered(leaves[1], self._rows[1])
