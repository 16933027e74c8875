"""One tensor that lies in pieces on several ranks, as plain data, and read without building it."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from easy_debug.analysis.resharding.picks import Pick, open_grid, read_rows
from easy_debug.base.errors import NoValueError
from easy_debug.base.text import tensor_type
from easy_debug.schema.layouts import FlatShard, MeshShard
from easy_debug.schema.leaf import Leaf
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.fingerprint import as_array
from easy_debug.tensors.shards import Part, Positions, Region, placed_parts
from easy_debug.tensors.trees import numbers_as_array

_MANY_TILES = 8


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
    # The rows of the leaf that it consists of. Their positions rise.
    pick: Pick | None = None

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
    # Whether its leaves have elements that are no part of it, and that their fingerprints cover all the same.
    is_excerpt: bool = False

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
        return len(self.tiles) == 1 and tile.weight == 1 and tile.offset is None and not self.is_excerpt

    @property
    def type_name(self) -> str:
        """A shard that knows its whole is named after that."""
        leaf = self.leaf
        if not leaf.is_tensor:
            return leaf.dtype
        if self.is_single and isinstance(leaf.layout, (MeshShard, FlatShard)):
            return tensor_type(leaf.dtype, leaf.layout.whole_shape)
        return tensor_type(leaf.dtype, self.shape)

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


def _as_range(positions: np.ndarray) -> Positions:
    first, last = int(positions[0]), int(positions[-1])
    return range(first, last + 1) if last - first + 1 == len(positions) else positions


def _rows_in(tile: Tile, whole: Assembly, rows: np.ndarray, pick: Pick) -> Tile | None:
    along, is_inside = list(pick.along), np.array(True)
    for number, dim in enumerate(pick.dims):
        if len(tile.region[dim]) < whole.shape[dim]:
            local = np.full(whole.shape[dim], -1)
            local[as_array(tile.region[dim])] = np.arange(len(tile.region[dim]))
            along[number] = local[along[number]]
            is_inside = is_inside & (along[number] >= 0)
    if is_inside.ndim:
        rows, along = rows[is_inside], [each[is_inside] for each in along]
    rest = (positions for dim, positions in enumerate(tile.region) if dim not in pick.dims)
    if not len(rows):
        return None
    return Tile(tile.copies, (_as_range(rows), *rest), tile.weight, tile.offset, Pick(pick.dims, tuple(along)))


def of_rows(parts: Sequence[tuple[Assembly, np.ndarray, Pick]], count: int) -> Assembly:
    """Take tensors, each with the rows that it gives the result, in rising order, and where it has them."""
    tiles = (_rows_in(tile, whole, rows, pick) for whole, rows, pick in parts for tile in whole.tiles)
    first, _, pick = parts[0]
    shape = (count, *(size for dim, size in enumerate(first.shape) if dim not in pick.dims))
    return Assembly(shape, list(filter(None, tiles)), first.op, frozenset(range(len(shape))), is_excerpt=True)


def cropped(whole: Assembly, shape: tuple[int, ...]) -> Assembly:
    """Return the start of a tensor along each dim."""
    if shape == whole.shape:
        return whole
    tiles = []
    for tile in whole.tiles:
        region = tuple(
            along[: np.count_nonzero(as_array(along) < size)] for along, size in zip(tile.region, shape)
        )
        tiles += [replace(tile, region=region)] if all(map(len, region)) else []
    return replace(whole, shape=shape, tiles=tiles, moved=frozenset(range(len(shape))), is_excerpt=True)


def place_in_leaf(whole: Assembly, index: tuple[int, ...]) -> tuple[Tile, tuple[int, ...]]:
    """Return the first tile that holds an element, and the element's index in that tile's leaf."""
    for tile in whole.tiles:
        found = [np.flatnonzero(as_array(along) == at) for along, at in zip(tile.region, index)]
        if all(map(len, found)):
            local = tuple(int(places[0]) for places in found)
            return tile, tile.pick.place(local) if tile.pick else local
    return whole.tiles[0], index


def load_dense(leaf: StoredLeaf) -> Dense:
    value = leaf.load()
    dense = value if isinstance(value, Dense) else numbers_as_array(value)
    if dense is None:
        raise NoValueError("it is not a number")
    return dense


def _overlap(positions: Positions, wanted: slice | np.ndarray, rise: bool = False) -> tuple[Any, Any] | None:
    """Return where the shared positions lie in the tile, and in what is wanted."""
    if isinstance(wanted, slice) and isinstance(positions, range):
        start, stop = max(positions.start, wanted.start), min(positions.stop, wanted.stop)
        if start >= stop:
            return None
        return slice(start - positions.start, stop - positions.start), slice(
            start - wanted.start, stop - wanted.start
        )
    held = as_array(positions)
    if isinstance(wanted, slice) and rise:
        start, stop = np.searchsorted(held, (wanted.start, wanted.stop)).tolist()
        return (slice(start, stop), held[start:stop] - wanted.start) if start < stop else None
    if isinstance(wanted, slice):
        inner = np.flatnonzero((held >= wanted.start) & (held < wanted.stop))
        outer = held[inner] - wanted.start
    else:
        _, inner, outer = np.intersect1d(held, wanted, assume_unique=True, return_indices=True)
    return (inner, outer) if len(inner) else None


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

    def read_tile(self, tile: Tile, cuts: Sequence[Any]) -> np.ndarray:
        dense = self.dense(tile)
        return read_rows(dense, tile.pick, cuts) if tile.pick else dense.read(open_grid(cuts))

    @functools.cached_property
    def _first_and_last_rows(self) -> np.ndarray:
        return np.array([(tile.region[0][0], tile.region[0][-1]) for tile in self._assembly.tiles]).T

    def _tiles_near(self, box: Any) -> list[Tile]:
        """A long generation has a tile for each token."""
        tiles = self._assembly.tiles
        if len(tiles) < _MANY_TILES or not (tiles[0].pick and isinstance(box[0], slice)):
            return tiles
        first, last = self._first_and_last_rows
        return [tiles[number] for number in np.flatnonzero((first < box[0].stop) & (last >= box[0].start))]

    def read(self, box: Any) -> np.ndarray:
        """`box` has a slice or an array of positions for each dim."""
        assembly = self._assembly
        if assembly.is_single:
            return self.dense(assembly.tiles[0]).read(open_grid(box))
        shape = tuple(cut.stop - cut.start if isinstance(cut, slice) else len(cut) for cut in box)
        out: np.ndarray | None = None
        seen = np.zeros(shape, bool) if assembly.op in ("max", "min") else None
        for tile in self._tiles_near(box):
            rises = (tile.pick is not None and not dim for dim in range(len(box)))
            cuts: list[Any] = list(map(_overlap, tile.region, box, rises))
            if None in cuts:
                continue
            values = self.read_tile(tile, [cut[0] for cut in cuts])
            values = np.asarray(values * tile.weight) if tile.weight != 1 else values
            if out is None and values.shape == shape and not assembly.op and _all_slices(cuts):
                return values
            target = open_grid([cut[1] for cut in cuts])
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
