"""One tensor that lies in pieces on several ranks, as plain data, and read without building it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from easy_debug.base.errors import NoValueError
from easy_debug.schema.layouts import FlatShard, MeshShard
from easy_debug.schema.leaf import Leaf
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.fingerprint import as_array
from easy_debug.tensors.shards import Part, Positions, Region, placed_parts
from easy_debug.tensors.trees import numbers_as_array


@dataclass(slots=True)
class Copy:
    """A leaf, and the ranks that hold just these bits."""

    stored: StoredLeaf
    ranks: list[int]


@dataclass(slots=True)
class Tile:
    # Replicas. There are several only where they disagree.
    copies: list[Copy]
    region: Region
    weight: float = 1.0
    # Where the tile starts in a flat shard.
    offset: int | None = None

    def copy(self, variant: int) -> Copy:
        return self.copies[variant if variant < len(self.copies) else -1]


@dataclass(slots=True)
class Assembly:
    shape: tuple[int, ...]
    tiles: list[Tile]
    # How tiles that overlap combine: "sum", "max" or "min". None if none do.
    op: str | None = None
    # The dims along which tiles lie elsewhere than their fingerprints took them to.
    moved: frozenset[int] = frozenset()

    @property
    def leaf(self) -> Leaf:
        """The first piece's, which stands for all in dtype and kind."""
        return self.tiles[0].copies[0].stored.leaf

    @property
    def variants(self) -> int:
        return max([len(tile.copies) for tile in self.tiles])

    @property
    def is_single(self) -> bool:
        tile = self.tiles[0]
        return len(self.tiles) == 1 and tile.weight == 1 and tile.offset is None

    @property
    def ranks(self) -> list[int]:
        return sorted({rank for tile in self.tiles for copy in tile.copies for rank in copy.ranks})

    def leaves(self, variant: int = 0) -> list[StoredLeaf]:
        return [tile.copy(variant).stored for tile in self.tiles]


# A source and a baseline of one shape.
Fit = tuple[Assembly, Assembly]


def single(stored: StoredLeaf, rank: int) -> Assembly:
    """Return a leaf as the whole, whatever it may be a shard of."""
    shape = stored.leaf.shape
    return Assembly(shape, [Tile([Copy(stored, [rank])], tuple(map(range, shape)))])


def _add_copies(copies: list[Copy], more: list[Copy]) -> list[Copy]:
    by_signature = {copy.stored.leaf.signature: copy for copy in copies}
    for copy in more:
        known = by_signature.get(copy.stored.leaf.signature)
        by_signature[copy.stored.leaf.signature] = Copy(known.stored, known.ranks + copy.ranks) if known else copy
    return list(by_signature.values())


def _terms(layout: MeshShard | FlatShard) -> list[tuple[str, int]]:
    """Return the op and the size of each axis of the mesh along which ranks hold terms."""
    if isinstance(layout, FlatShard):
        return []
    return [
        (placement.op, size) for placement, size in zip(layout.parsed_placements(), layout.mesh) if placement.op
    ]


def from_shards(shards: Sequence[tuple[StoredLeaf, int, MeshShard | FlatShard]]) -> Assembly | None:
    """Join shards that say where they lie, each with its rank. None if they do not cover the whole."""
    whole_shape, terms = shards[0][2].whole_shape, _terms(shards[0][2])
    weight = 1 / math.prod(size for op, size in terms if op == "avg")
    by_part: dict[Hashable, list[Tile]] = {}
    for stored, rank, layout in shards:
        if layout.whole_shape != whole_shape:
            return None
        shape = stored.leaf.shape
        is_outside_mesh = isinstance(layout, MeshShard) and layout.coordinate is None
        if is_outside_mesh or (0 in shape and 0 not in whole_shape):
            continue
        parts = placed_parts(layout, shape)[1]
        if any(part.offset is None and part.shape != shape for part in parts):
            return None
        for tile in by_part.setdefault(
            layout.part(), [Tile([], part.region, weight, part.offset) for part in parts]
        ):
            tile.copies = _add_copies(tile.copies, [Copy(stored, [rank])])
    tiles = [tile for of_part in by_part.values() for tile in of_part]
    covered = sum(math.prod(map(len, tile.region)) for tile in tiles)
    if not tiles or covered != math.prod(whole_shape) * math.prod(size for _, size in terms):
        return None
    return Assembly(whole_shape, tiles, terms[0][0].replace("avg", "sum") if terms else None)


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
            inner = tile.region[dim]
            moved = positions[inner.start : inner.stop] if isinstance(inner, range) else as_array(positions)[inner]
            tiles.append(replace(tile, region=(*tile.region[:dim], moved, *tile.region[dim + 1 :])))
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


def _open_grid(cuts: Sequence[Any]) -> tuple[Any, ...]:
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
        leaf = tile.copy(self._variant).stored
        if id(leaf) not in self._loaded:
            self._loaded[id(leaf)] = load_dense(leaf)
        dense = self._loaded[id(leaf)]
        if tile.offset is None:
            return dense
        dense.release()
        return dense.like(Part(tile.region, tile.offset).cut_from(dense.raw))

    def read(self, box: Any) -> np.ndarray:
        """`box` has a slice or an array of positions for each dim."""
        assembly = self._assembly
        if assembly.is_single:
            return self.dense(assembly.tiles[0]).read(_open_grid(box))
        shape = tuple(cut.stop - cut.start if isinstance(cut, slice) else len(cut) for cut in box)
        out: np.ndarray | None = None
        seen = np.zeros(shape, bool) if assembly.op in ("max", "min") else None
        for tile in assembly.tiles:
            cuts: list[Any] = [_overlap(positions, wanted) for positions, wanted in zip(tile.region, box)]
            if None in cuts:
                continue
            values = self.dense(tile).read(_open_grid([cut[0] for cut in cuts]))
            values = np.asarray(values * tile.weight) if tile.weight != 1 else values
            if out is None and values.shape == shape and not assembly.op and _all_slices(cuts):
                return values
            target = _open_grid([cut[1] for cut in cuts])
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
