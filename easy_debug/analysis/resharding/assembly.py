"""One tensor that lies in pieces on several ranks, as plain data, and read without building it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from easy_debug.base.errors import NoValueError
from easy_debug.store.runs.value_files import StoredLeaf
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.fingerprint import as_array
from easy_debug.tensors.leaves import Entry, signature
from easy_debug.tensors.shards import Index, Layout, Positions, placed_parts
from easy_debug.tensors.trees import numbers_as_array


@dataclass(slots=True)
class Copy:
    """A leaf, and the ranks that hold just these bits."""

    leaf: StoredLeaf
    ranks: list[int]


@dataclass(slots=True)
class Tile:
    # Replicas. There are several only where they disagree.
    copies: list[Copy]
    index: Index
    weight: float = 1.0
    # Where the tile starts in a flat shard.
    offset: int | None = None

    def copy(self, variant: int) -> Copy:
        return self.copies[min(variant, len(self.copies) - 1)]


@dataclass(slots=True)
class Assembly:
    shape: tuple[int, ...]
    tiles: list[Tile]
    # How tiles that overlap combine: "sum", "max" or "min". None if none do.
    op: str | None = None
    # The dims along which tiles lie elsewhere than their fingerprints took them to.
    moved: frozenset[int] = frozenset()

    @property
    def entry(self) -> Entry:
        return self.tiles[0].copies[0].leaf.entry

    @property
    def variants(self) -> int:
        return max(len(tile.copies) for tile in self.tiles)

    @property
    def is_single(self) -> bool:
        tile = self.tiles[0]
        return len(self.tiles) == 1 and tile.weight == 1 and tile.offset is None

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for tile in self.tiles for copy in tile.copies for rank in copy.ranks})

    def leaves(self, variant: int = 0) -> list[StoredLeaf]:
        return [tile.copy(variant).leaf for tile in self.tiles]


def entry_shape(entry: Entry) -> tuple[int, ...]:
    return tuple(entry.get("shape", ()))


def single(leaf: StoredLeaf, rank: int) -> Assembly:
    """Return a leaf as the whole, whatever it may be a shard of."""
    shape = entry_shape(leaf.entry)
    return Assembly(shape, [Tile([Copy(leaf, [rank])], tuple(map(range, shape)))])


def _add_copies(copies: list[Copy], more: list[Copy]) -> list[Copy]:
    by_mark = {signature(copy.leaf.entry): copy for copy in copies}
    for copy in more:
        mark = signature(copy.leaf.entry)
        by_mark[mark] = Copy(by_mark[mark].leaf, by_mark[mark].ranks + copy.ranks) if mark in by_mark else copy
    return list(by_mark.values())


def from_shards(shards: Sequence[tuple[StoredLeaf, int, Layout]]) -> Assembly | None:
    """Join the shards of a DTensor or a flat parameter. None if they do not cover it."""
    layout = shards[0][2]
    placements = layout.get("placements", ())
    terms = [(p[2:], size) for p, size in zip(placements, layout.get("mesh", ())) if p.startswith("P")]
    weight = 1 / math.prod(size for op, size in terms if op == "avg")
    by_place: dict[Any, list[Tile]] = {}
    for leaf, rank, its in shards:
        if its["shape"] != layout["shape"]:
            return None
        shape = entry_shape(leaf.entry)
        if its.get("coordinate", ()) is None or (0 in shape and 0 not in layout["shape"]):
            continue
        where = its.get("offset", tuple(c for c, p in zip(its.get("coordinate", ()), placements) if p != "R"))
        parts = placed_parts(its, shape)[1]
        if any(offset is None and tuple(map(len, index)) != shape for index, offset in parts):
            return None
        for tile in by_place.setdefault(where, [Tile([], index, weight, offset) for index, offset in parts]):
            tile.copies = _add_copies(tile.copies, [Copy(leaf, [rank])])
    tiles = [tile for found in by_place.values() for tile in found]
    covered = sum(math.prod(map(len, tile.index)) for tile in tiles)
    if not tiles or covered != math.prod(layout["shape"]) * math.prod(size for _, size in terms):
        return None
    return Assembly(tuple(layout["shape"]), tiles, terms[0][0].replace("avg", "sum") if terms else None)


def as_replicas(parts: Sequence[Assembly]) -> Assembly:
    tiles = [replace(tile) for tile in parts[0].tiles]
    for part in parts[1:]:
        for tile, other in zip(tiles, part.tiles):
            tile.copies = _add_copies(tile.copies, other.copies)
    return replace(parts[0], tiles=tiles)


def as_terms(parts: Sequence[Assembly], weights: Sequence[float], op: str = "sum") -> Assembly:
    tiles = [replace(tile, weight=tile.weight * w) for part, w in zip(parts, weights) for tile in part.tiles]
    return replace(parts[0], tiles=tiles, op=op if len(parts) > 1 else parts[0].op)


def side_by_side(parts: Sequence[Assembly], dim: int, places: Sequence[Positions]) -> Assembly:
    """Put each part at its positions along a dim."""
    tiles = []
    for part, positions in zip(parts, places):
        for tile in part.tiles:
            inner = tile.index[dim]
            moved = positions[inner.start : inner.stop] if isinstance(inner, range) else as_array(positions)[inner]
            tiles.append(replace(tile, index=(*tile.index[:dim], moved, *tile.index[dim + 1 :])))
    shape = list(parts[0].shape)
    shape[dim] = sum(map(len, places))
    return Assembly(tuple(shape), tiles, parts[0].op, parts[0].moved | {dim})


def load_dense(leaf: StoredLeaf) -> Dense:
    value = leaf.load()
    dense = value if isinstance(value, Dense) else numbers_as_array(value)
    if dense is None:
        raise NoValueError("it is not a number")
    return dense


def _overlap(positions: Positions, wanted: slice | np.ndarray) -> tuple[Any, Any] | None:
    """Return where the shared positions lie in the tile, and in what is wanted."""
    if isinstance(wanted, slice) and isinstance(positions, range):
        start, stop = max(positions.start, wanted.start), min(positions.stop, wanted.stop)
        if start >= stop:
            return None
        return slice(start - positions.start, stop - positions.start), slice(
            start - wanted.start, stop - wanted.start
        )
    held = as_array(positions)
    if isinstance(wanted, slice):
        inner = np.flatnonzero((held >= wanted.start) & (held < wanted.stop))
        outer = held[inner] - wanted.start
    else:
        _, inner, outer = np.intersect1d(held, wanted, assume_unique=True, return_indices=True)
    return (inner, outer) if len(inner) else None


def mesh(cuts: Sequence[Any]) -> tuple[Any, ...]:
    """Return an index that takes each cut along its own dim."""
    if sum(not isinstance(cut, slice) for cut in cuts) < 2:
        return tuple(cuts)
    return np.ix_(*(np.arange(cut.start, cut.stop) if isinstance(cut, slice) else cut for cut in cuts))


class Whole:
    """The values of an assembly."""

    def __init__(self, assembly: Assembly, variant: int = 0):
        self.shape, self._assembly, self._variant = assembly.shape, assembly, variant
        self._loaded: dict[int, Dense] = {}

    def dense(self, tile: Tile) -> Dense:
        leaf = tile.copy(self._variant).leaf
        if id(leaf) not in self._loaded:
            self._loaded[id(leaf)] = load_dense(leaf)
        dense = self._loaded[id(leaf)]
        if tile.offset is None:
            return dense
        lengths = list(map(len, tile.index))
        dense.release()
        return dense.like(dense.raw[tile.offset : tile.offset + math.prod(lengths)].reshape(lengths))

    def read(self, box: Any) -> np.ndarray:
        """`box` has a slice or an array of positions for each dim."""
        assembly = self._assembly
        if assembly.is_single:
            return self.dense(assembly.tiles[0]).read(mesh(box))
        shape = tuple(cut.stop - cut.start if isinstance(cut, slice) else len(cut) for cut in box)
        out: np.ndarray | None = None
        seen = np.zeros(shape, bool) if assembly.op in ("max", "min") else None
        for tile in assembly.tiles:
            cuts: list[Any] = [_overlap(positions, wanted) for positions, wanted in zip(tile.index, box)]
            if None in cuts:
                continue
            values = self.dense(tile).read(mesh([cut[0] for cut in cuts]))
            values = np.asarray(values * tile.weight) if tile.weight != 1 else values
            if out is None and values.shape == shape and not assembly.op and _all_slices(cuts):
                return values
            target = mesh([cut[1] for cut in cuts])
            out = np.zeros(shape, values.dtype) if out is None else out
            if seen is not None:
                pick = np.maximum if assembly.op == "max" else np.minimum
                out[target], seen[target] = np.where(seen[target], pick(out[target], values), values), True
            elif assembly.op:
                out[target] += values
            else:
                out[target] = values
        return np.zeros(shape) if out is None else out


def _all_slices(cuts: list[Any]) -> bool:
    return all(isinstance(cut[1], slice) for cut in cuts)
