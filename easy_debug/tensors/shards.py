"""Which elements of the whole each shard holds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from easy_debug.schema.layouts import FlatShard, Layout, MeshShard

# The global positions that a shard holds along one dim.
Positions = range | np.ndarray
Region = tuple[Positions, ...]


def _chunk(positions: Any, parts: int, which: int) -> Any:
    size = -(-len(positions) // parts)
    return positions[which * size : (which + 1) * size]


def _owned(positions: Positions, cuts: Sequence[tuple[int, int, int]]) -> Positions:
    for number, (factor, parts, which) in enumerate(cuts):
        later = cuts[number + 1 :]
        if factor == 1:
            positions = _chunk(positions, parts, which)
        elif factor == math.prod(cut[1] for cut in later):
            # FSDP2 over tensor parallelism: the later mesh axes cut first.
            return _chunk(_owned(positions, later), parts, which)
        else:
            whole = np.asarray(positions, dtype=np.int64)
            positions = np.concatenate([_chunk(_chunk(whole, factor, k), parts, which) for k in range(factor)])
    return positions


def shard_region(layout: MeshShard) -> Region:
    """Return the global positions of a shard on a mesh."""
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in layout.shape]
    for placement, parts, which in zip(layout.parsed_placements(), layout.mesh, layout.coordinate or ()):
        if placement.dim is not None:
            cuts[placement.dim].append((placement.split_factor, parts, which))
    return tuple(_owned(range(size), dim_cuts) for size, dim_cuts in zip(layout.shape, cuts))


def flat_boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[range, ...]]:
    """Cut a stretch of a flattened tensor into boxes, in order."""
    if start >= stop:
        return
    if not shape:
        yield ()
        return
    inner = math.prod(shape[1:])
    while start < stop:
        row, offset = divmod(start, inner)
        rows = 0 if offset else (stop - start) // inner
        if rows:
            yield (range(row, row + rows), *map(range, shape[1:]))
            start += rows * inner
        else:
            end = min(stop - row * inner, inner)
            yield from ((range(row, row + 1), *box) for box in flat_boxes(shape[1:], offset, end))
            start = row * inner + end


class Part(NamedTuple):
    """A box of the whole that a shard holds."""

    region: Region
    # Where it starts in a flat shard. None if it is all of the shard.
    offset: int | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.region))

    def cut_from(self, shard: Any) -> Any:
        """Take a NumPy array or a tensor."""
        if self.offset is None:
            return shard
        return shard[self.offset : self.offset + math.prod(self.shape)].reshape(self.shape)


def placed_parts(layout: Layout | None, shape: Sequence[int]) -> tuple[tuple[int, ...], list[Part]]:
    """Return the shape of the whole, and the parts of it that a shard of this shape holds."""
    if isinstance(layout, MeshShard) and layout.coordinate is not None:
        return layout.shape, [Part(shard_region(layout))]
    if isinstance(layout, FlatShard):
        parts = []
        offset = 0
        held = tuple(map(range, layout.shape)) if layout.within is None else shard_region(layout.within)
        for box in flat_boxes(layout.shape, layout.offset, layout.offset + math.prod(shape)):
            parts.append(Part(tuple(along[cut.start : cut.stop] for along, cut in zip(held, box)), offset))
            offset += math.prod(map(len, box))
        return layout.whole_shape, parts
    return tuple(shape), [Part(tuple(map(range, shape)))]
