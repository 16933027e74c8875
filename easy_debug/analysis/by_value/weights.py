"""Finds the origin of each of one code base's weights among the other's. Each tensor is read once."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping

import numpy as np

from easy_debug.analysis.by_value.lines import COLUMNS, ROWS, Lines, lines_of
from easy_debug.analysis.by_value.origins import Origin, Piece
from easy_debug.analysis.resharding.assembly import Assembly, Whole
from easy_debug.analysis.resharding.recipes import Shape
from easy_debug.schema.record import parent_of

# Shorter lines are equal by chance.
_SHORTEST_LINE = 4


def by_module(names: Iterable[str]) -> dict[str, list[str]]:
    modules: dict[str, list[str]] = {}
    for name in names:
        modules.setdefault(parent_of(name), []).append(name)
    return modules


class _LineIndex:
    """All lines of one side's matrices, sorted by their hashes."""

    def __init__(self, tensors: Mapping[str, Lines]):
        self.groups = [
            (name, axis) for name, lines in tensors.items() if len(lines.shape) > 1 for axis in (ROWS, COLUMNS)
        ]
        hashes = [tensors[name].hashes[axis] for name, axis in self.groups]
        self.starts = np.cumsum([0, *map(len, hashes)])
        self._hashes = np.concatenate([np.zeros(0, np.uint64), *hashes])
        self._order = np.argsort(self._hashes, kind="stable")
        self._sorted = self._hashes[self._order]

    def group_of(self, lines: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.starts, lines, "right") - 1

    def find(self, hashes: np.ndarray) -> np.ndarray | None:
        """Return each line's number here, or -1. None unless most lines that can be told apart are here."""
        _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        is_unique = counts[inverse] == 1
        at = np.minimum(np.searchsorted(self._sorted, hashes), len(self._sorted) - 1)
        known = np.flatnonzero(is_unique & (self._sorted[at] == hashes))
        if 2 * len(known) <= np.count_nonzero(is_unique):
            return None
        # A line that was changed, or is one of several zeros, is taken to follow the last that is known.
        places = np.arange(len(hashes))
        anchors = known[np.maximum(np.searchsorted(known, places, "right") - 1, 0)]
        found = self._order[at[anchors]]
        guessed = found + places - anchors
        guessed = np.where(self.group_of(guessed) == self.group_of(found), guessed, -1)
        # Among permuted lines, it is one of those that are left over instead.
        taken, unknown = guessed[known], np.setdiff1d(places, known)
        if len(unknown) and np.isin(guessed[unknown], [-1, *taken]).any() and np.ptp(taken) < len(hashes):
            holes = np.setdiff1d(np.arange(taken.min(), taken.max()), taken)
            guessed[unknown[: len(holes)]] = holes[: len(unknown)]
        return guessed


class WeightMap:
    """`origins` has, for each of the target's weights that the other side has too, how it is made of those."""

    def __init__(self, target: Mapping[str, Assembly], other: Mapping[str, Assembly]):
        dtypes = {whole.leaf.dtype for side in (target, other) for whole in side.values()}
        half = "float16" if "float16" in dtypes and "bfloat16" not in dtypes else "bfloat16"
        self.target, self.other = (
            {name: lines_of(Whole(whole), half) for name, whole in side.items() if 0 not in whole.shape}
            for side in (target, other)
        )
        self.origins: dict[str, Origin] = {}
        self._used: set[str] = set()
        self._equals: dict[bytes, list[tuple[str, int]]] = {}
        for axis in (ROWS, COLUMNS):
            for name, lines in self.other.items():
                self._equals.setdefault(lines.whole(axis), []).append((name, axis))
        self._siblings = by_module(self.target), by_module(self.other)
        for name, lines in sorted(self.target.items(), key=lambda item: len(item[1].shape) < 2):
            origin = (
                None if name in self.origins or lines.is_constant else self._equal(name) or self._of_lines(lines)
            )
            if origin:
                self._add(name, origin)
                self._add_siblings(name, origin)

    def _add(self, name: str, origin: Origin) -> None:
        self.origins[name] = origin
        self._used.update(piece.name for piece in origin.pieces)

    def _equal(self, name: str) -> Origin | None:
        """Of several equal ones, such as tied weights, each is taken in its turn."""
        equals = self._equals.get(self.target[name].whole())
        if not equals:
            return None
        other, axis = min(equals, key=lambda each: (each[0] != name, each[0] in self._used))
        return Origin.whole(self.target[name].shape, other, self.other[other].shape, axis)

    @functools.cached_property
    def _index(self) -> _LineIndex:
        return _LineIndex(self.other)

    def _of_lines(self, lines: Lines) -> Origin | None:
        for axis in (ROWS, COLUMNS) if len(lines.shape) > 1 and self._index.groups else ():
            found = self._index.find(lines.hashes[axis]) if lines.shape[-1 - axis] >= _SHORTEST_LINE else None
            if found is None:
                continue
            # Lines beyond those that the other side has make the tensors' shapes differ.
            shape, known = lines.shape, np.flatnonzero(found >= 0)
            if len(shape) == 2 and known[-1] + 1 == len(known):
                shape = (len(known), shape[1]) if axis == ROWS else (shape[0], len(known))
            groups, pieces = self._index.group_of(found[known]), []
            for group in dict.fromkeys(groups.tolist()):
                (name, own), places = self._index.groups[group], known[groups == group]
                pieces.append(
                    Piece(name, self.other[name].shape, own, found[places] - self._index.starts[group], places)
                )
            return Origin(shape, axis, pieces)
        return None

    def _vectors_beside(self, name: str, shape: Shape) -> list[str]:
        names = self._siblings[1][parent_of(name)]
        return [each for each in names if each != name and self.other[each].shape == shape]

    def _add_siblings(self, name: str, origin: Origin) -> None:
        """A bias goes with its matrix, even if it is all zeros."""
        shape = self.target[name].shape
        vectors = [
            each
            for each in self._siblings[0][parent_of(name)]
            if len(self.target[each].shape) == 1 and each != name
        ]
        is_only = len(vectors) == 1 and len(self._siblings[0][parent_of(name)]) == 2 and parent_of(name)
        if not is_only or vectors[0] in self.origins or len(shape) > 2 and not origin.keeps_lines:
            return
        own = self.target[vectors[0]].shape
        if origin.keeps_lines or own != (sum(len(piece.lines) for piece in origin.pieces),):
            wanted = [
                (piece._replace(lines=np.arange(own[0]), places=np.arange(own[0])), own)
                for piece in origin.pieces[:1]
            ]
        else:
            wanted = [(piece, (piece.total,)) for piece in origin.pieces]
        beside = [self._vectors_beside(piece.name, size) for piece, size in wanted]
        if all(len(names) == 1 for names in beside):
            pieces = [Piece(names[0], size, ROWS, *piece[3:]) for names, (piece, size) in zip(beside, wanted)]
            self._add(vectors[0], Origin(own, ROWS, pieces))

    def pair_constants(self, names: Iterable[str], others: Iterable[str]) -> None:
        """Weights that are still all ones or all zeros pair in the order in which they are given."""
        free: dict[tuple[Shape, bytes], list[str]] = {}
        for other in others:
            if other not in self._used and self.other[other].is_constant:
                free.setdefault((self.other[other].shape, self.other[other].whole()), []).append(other)
        for name in names:
            lines = self.target[name]
            if name not in self.origins and (equal := free.get((lines.shape, lines.whole()))):
                self._add(name, Origin.whole(lines.shape, equal.pop(0), lines.shape))

    def only_in_target(self) -> list[str]:
        return [name for name in self.target if name not in self.origins]

    def only_in_other(self) -> list[str]:
        """Return the weights of which some lines, or all, are in none of the target's."""
        used: dict[str, dict[int, np.ndarray]] = {}
        for piece in (piece for origin in self.origins.values() for piece in origin.pieces):
            used.setdefault(piece.name, {}).setdefault(piece.axis, np.zeros(piece.total, bool))[piece.lines] = True
        return [name for name in self.other if not any(lines.all() for lines in used.get(name, {}).values())]

    def describe(self) -> dict[str, str]:
        return {name: self.origins[name].describe() for name in self.target if name in self.origins}
