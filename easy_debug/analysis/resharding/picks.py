"""Some rows of a tensor, in any order, read as a tensor of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from easy_debug.tensors.dense import Dense


class Pick(NamedTuple):
    """The dims that become the first one, and for each of them where each row lies along it."""

    dims: tuple[int, ...]
    along: tuple[np.ndarray, ...]

    def place(self, index: Sequence[int]) -> tuple[int, ...]:
        """Return where an element of the rows lies in the tensor."""
        picked, rest = dict(zip(self.dims, self.along)), iter(index[1:])
        dims = range(len(index) - 1 + len(self.dims))
        return tuple(int(picked[dim][index[0]] if dim in picked else next(rest)) for dim in dims)


def open_grid(cuts: Sequence[Any]) -> tuple[Any, ...]:
    """Return an index that takes each cut along its own dim."""
    if sum(not isinstance(cut, slice) for cut in cuts) < 2:
        return tuple(cuts)
    return np.ix_(*(np.arange(cut.start, cut.stop) if isinstance(cut, slice) else cut for cut in cuts))


def read_rows(dense: Dense, pick: Pick, cuts: Sequence[Any]) -> np.ndarray:
    """`cuts` has a slice or an array of positions for the rows, and for each of the other dims."""
    rows, rest = [along[cuts[0]] for along in pick.along], cuts[1:]
    if pick.dims != tuple(range(len(pick.dims))):
        dense = dense.like(np.moveaxis(dense.raw, pick.dims, range(len(pick.dims))))
    if all(isinstance(cut, slice) for cut in rest):
        return dense.read((*rows, *rest))
    return dense.read(tuple(rows))[open_grid([slice(0, len(rows[0])), *rest])]
