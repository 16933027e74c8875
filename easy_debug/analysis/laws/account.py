"""One parameter's gradient beside the terms that backward made of it, on all ranks that share it."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.laws.process_step import ProcessStep
from easy_debug.analysis.laws.sampled import norm, slots
from easy_debug.schema.layouts import FlatShard, MeshShard
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record
from easy_debug.tensors import dtypes, samples

# Gradients may be reduced in a coarser dtype than any that is recorded.
_COARSEST = dtypes.noise("bfloat16")


class Term(NamedTuple):
    # How many updates its process had made before it.
    round: int
    record: Record


class Given(NamedTuple):
    """A gradient that an optimizer was given."""

    step: int
    leaf: Leaf


@dataclass(slots=True)
class Entry:
    """What one rank has of a parameter when its optimizer steps."""

    process: ProcessStep
    # Either may be lacking: the rank may hold no part of the gradient, or have made none.
    record: Record | None
    leaf: Leaf | None
    terms: list[Term]
    round: int
    previous: Given | None
    # Whether terms may be lacking, since steps were not recorded or are too long ago.
    has_gap: bool

    @property
    def rank(self) -> int:
        return self.process.index.rank


class Piece(NamedTuple):
    """A part of the gradient, or one replica's version of it."""

    entry: Entry
    leaf: Leaf
    # Where it lies in `Account.gradient`.
    span: slice


class Fit(NamedTuple):
    weights: np.ndarray
    residual: float
    # The residual that the recorded dtypes explain, and that a reduction in bfloat16 would.
    allowed: float
    loose: float


def _is_partial(leaf: Leaf) -> bool:
    return isinstance(leaf.layout, MeshShard) and any(cut.op for cut in leaf.layout.parsed_placements())


@functools.cache
def _precision(*types: str) -> tuple[float, float]:
    """Return the largest noise and the largest least number of these dtypes."""
    return max(map(dtypes.noise, types)), max(dtypes.rounding(dtype)[1] for dtype in types)


class Account:
    """All vectors are laid out as `gradient` is. Each row of `terms` is one backward pass on one rank."""

    def __init__(self, name: str, entries: Sequence[Entry]):
        """At least one entry must have a leaf, and all terms must be sampled and of its whole's shape."""
        self.name, self.entries = name, entries
        self.pieces = _pieces(entries)
        leaves = [piece.leaf for piece in self.pieces]
        self._size = min(math.prod(samples.whole_shape(leaves[0])), samples.COUNT)
        self.gradient = samples.values(leaves)
        self._made = [(entry, term) for entry in entries for term in entry.terms]
        made = [term.record.leaves[0] for _, term in self._made]
        self.terms = self._spread(made)
        self._slots: np.ndarray | None = None
        if _is_partial(leaves[0]):
            self.gradient = self._spread(leaves).sum(0)
            self.pieces = [self.pieces[0]._replace(span=slice(0, self._size))]
        elif len(leaves) > 1 or isinstance(leaves[0].layout, (MeshShard, FlatShard)):
            self._slots = np.concatenate([slots(leaf) for leaf in leaves])
            self.terms = self.terms[:, self._slots]
        self.norm = norm(self.gradient)
        self._noise, self._smallest = _precision(leaves[0].dtype, made[0].dtype)

    def _spread(self, leaves: list[Leaf]) -> np.ndarray:
        values = samples.values(leaves)
        if len(values) == len(leaves) * self._size:
            return values.reshape(len(leaves), self._size)
        rows, start = np.zeros((len(leaves), self._size)), 0
        for row, where in zip(rows, map(slots, leaves)):
            row[where], start = values[start : start + len(where)], start + len(where)
        return rows

    def ages(self) -> list[int]:
        """Number the terms, from 0 for the newest, so that those with no update between them are alike."""
        if not any(entry.round - term.round or term.record.interruptions for entry, term in self._made):
            return [0] * len(self._made)
        ages = []
        for entry in self.entries:
            # Another model counts its own steps, so its updates may fall within a round without showing in it.
            latest = {term.round: term.record.interruptions for term in entry.terms}
            ages += [
                (entry.round - each.round, latest[each.round] - each.record.interruptions) for each in entry.terms
            ]
        order = sorted(set(ages))
        return [order.index(age) for age in ages]

    @functools.cached_property
    def term_ranks(self) -> np.ndarray:
        return np.array([entry.rank for entry, _ in self._made])

    @functools.cached_property
    def term_passes(self) -> np.ndarray:
        """Which of its rank's backward passes each term is from, in one numbering for the ranks."""
        passes = [(term.record.step, term.record.micro) for _, term in self._made]
        numbers = {each: number for number, each in enumerate(sorted(set(passes)))}
        return np.array([numbers[each] for each in passes])

    def term_at(self, row: int) -> tuple[Entry, Record]:
        entry, term = self._made[row]
        return entry, term.record

    @property
    def has_replicas_apart(self) -> bool:
        return self._slots is not None and len(np.unique(self._slots)) < len(self._slots)

    @property
    def is_pieced(self) -> bool:
        """Whether `gradient` is the pieces' own values, one after another."""
        return not _is_partial(self.pieces[0].leaf)

    @functools.cached_property
    def copies(self) -> int:
        """How many ranks make the same terms, as those of a tensor-parallel group do for a whole weight."""
        sums = [self.terms[self.term_ranks == rank].sum(0) for rank in np.unique(self.term_ranks)]
        largest = max(sums, key=norm)
        return sum(norm(each - largest) <= 4 * _COARSEST * norm(largest) for each in sums)

    @property
    def whole_norm(self) -> float:
        if self.is_pieced:
            return math.hypot(*(piece.leaf.stats.norm or 0.0 for piece in self.pieces))
        return self.norm * math.sqrt(math.prod(samples.whole_shape(self.pieces[0].leaf)) / self._size)

    def judged(self, weights: np.ndarray, scale: float, error: np.ndarray, rows: np.ndarray) -> Fit:
        """`rows` are the terms that were added up, and `scale` is the largest factor on any."""
        roundings = math.sqrt(len(rows))
        size = scale * norm(np.abs(rows).sum(0)) + roundings * self.norm
        underflow = self._smallest * max(scale, 1.0) * roundings * math.sqrt(len(error))
        return Fit(
            weights, norm(error), self._noise * size + underflow, max(self._noise, _COARSEST) * size + underflow
        )

    def fit_sum(self, rows: np.ndarray) -> Fit:
        total = rows.sum(0)
        squares = total.dot(total)
        factor = total.dot(self.gradient) / squares if squares else 0.0
        return self.judged(np.array([factor]), abs(factor), self.gradient - factor * total, rows)

    def can_tell(self, unknowns: int, where: slice = slice(None)) -> bool:
        return int(np.count_nonzero(self.gradient[where])) >= 8 + 2 * unknowns

    def fit(self, columns: Iterable[np.ndarray], rows: np.ndarray, where: slice = slice(None)) -> Fit | None:
        """Return None if there are too few samples to rule out a fit by chance."""
        matrix, gradient = np.stack(list(columns), axis=1)[where], self.gradient[where]
        if not self.can_tell(matrix.shape[1], where):
            return None
        # Columns may differ by a loss scale, which would pass for a lack of rank.
        sizes = np.linalg.norm(matrix, axis=0)
        sizes[sizes == 0] = 1.0
        weights = np.linalg.lstsq(matrix / sizes, gradient, rcond=None)[0] / sizes
        scale = norm(matrix @ weights) / (norm(rows.sum(0)[where]) or 1.0)
        return self.judged(weights, scale, gradient - matrix @ weights, rows[:, where])


def _pieces(entries: Sequence[Entry]) -> list[Piece]:
    pieces: list[Piece] = []
    seen, start = set(), 0
    for entry in entries:
        if (leaf := entry.leaf) is not None:
            part = leaf.layout.part() if isinstance(leaf.layout, (MeshShard, FlatShard)) else None
            if (part, leaf.samples) not in seen:
                seen.add((part, leaf.samples))
                stop = start + len(slots(leaf))
                pieces.append(Piece(entry, leaf, slice(start, stop)))
                start = stop
    return pieces
