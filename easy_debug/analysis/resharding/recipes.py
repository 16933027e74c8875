"""The ways in which the pieces of a leaf, over ranks and micro-batches, may make one tensor."""

from __future__ import annotations

import itertools
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.base.selection import unpack_numbers
from easy_debug.schema.layouts import FlatShard, Layout, MeshShard, Partial, Replicated, Shard
from easy_debug.schema.leaf import Use
from easy_debug.schema.roles import Role
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors.shards import Positions

Shape = tuple[int, ...]
_LIKE_A_PARAMETER = re.compile(r"grad|weight|bias|param", re.IGNORECASE)
# As of fused projections: gate and up; query, key and value; the gates of an LSTM.
_BLOCK_COUNTS = (2, 3, 4)
_LARGEST_GUESSED_GRID = 64


class Cell(NamedTuple):
    """A data-parallel share of the batch, and a micro-batch of it."""

    share: int
    micro: int


class CommonOrder(Enum):
    BY_RANK = "rank by rank"
    DEALT = "dealt to the ranks in turn"
    BY_MICRO_BATCH = "micro-batch by micro-batch"


# A common way to split a batch, or the rows that each cell was found to hold.
BatchOrder = CommonOrder | dict[Cell, np.ndarray]


class Piece(NamedTuple):
    stored: StoredLeaf
    rank: int
    cell: Cell
    stage: int
    # As declared, or as the tensor told.
    layout: Layout | None


class How(Enum):
    SAME = "same"
    CONCATENATED = "concatenated"
    BLOCKS = "blocks"
    INTERLEAVED = "interleaved"
    # Each rank has a chunk from the start and its mirror image from the end, as in causal context parallelism.
    ZIGZAG = "zigzag"
    BATCH = "batch"
    SUM = "sum"
    MEAN = "mean"
    WEIGHTED_MEAN = "weighted mean"
    MAX = "max"
    MIN = "min"


_ALONG_A_DIM = (How.CONCATENATED, How.BLOCKS, How.INTERLEAVED, How.ZIGZAG, How.BATCH)
_MANNERS = {How.INTERLEAVED: ", interleaved", How.ZIGZAG: ", in zigzag order"}


class Join(NamedTuple):
    how: How
    dim: int = 0
    blocks: int = 1

    def describe(self, what: str) -> str:
        if self.how in _ALONG_A_DIM:
            manner = f" in {self.blocks} blocks" if self.how is How.BLOCKS else _MANNERS.get(self.how, "")
            return f"{what} joined along dim {self.dim}{manner}"
        return f"the {'mean' if self.how is How.WEIGHTED_MEAN else self.how.value} of {what}"


SAME = Join(How.SAME)


def _can_lie_so(join: Join, sizes: list[int]) -> bool:
    if join.how is How.BLOCKS:
        return all(size % join.blocks == 0 and size != join.blocks for size in sizes)
    if join.how is How.INTERLEAVED:
        return sizes == sorted(sizes, reverse=True) and 2 <= sizes[0] <= sizes[-1] + 1
    return join.how is not How.ZIGZAG or (len(set(sizes)) == 1 and sizes[0] % 2 == 0)


def _shape_after(join: Join, shapes: Sequence[Shape]) -> Shape | None:
    first, dim = shapes[0], join.dim
    if join.how not in _ALONG_A_DIM:
        return first if all(shape == first for shape in shapes) else None
    if not 0 <= dim < len(first) or any(len(shape) != len(first) for shape in shapes):
        return None
    sizes = [shape[dim] for shape in shapes]
    if len({shape[:dim] + shape[dim + 1 :] for shape in shapes}) > 1 or not _can_lie_so(join, sizes):
        return None
    return (*first[:dim], sum(sizes), *first[dim + 1 :])


def _in_a_row(sizes: Sequence[int]) -> list[range]:
    return [range(stop - size, stop) for size, stop in zip(sizes, itertools.accumulate(sizes))]


def _rows_of_cells(order: BatchOrder, counts: list[tuple[Cell, int]]) -> dict[Cell, Positions]:
    """Return the rows of the whole batch that each cell holds. Empty if they simply follow each other."""
    if isinstance(order, dict):
        return dict(order)
    rows: dict[Cell, Positions] = {}
    if order is CommonOrder.DEALT:
        shares = sorted({cell.share for cell, _ in counts})
        for number, share in enumerate(shares):
            own = [(cell, count) for cell, count in counts if cell.share == share]
            for (cell, _), local in zip(own, _in_a_row([count for _, count in own])):
                rows[cell] = np.arange(local.start, local.stop) * len(shares) + number
    elif order is CommonOrder.BY_MICRO_BATCH:
        ranked = sorted(counts, key=lambda item: (item[0].micro, item[0].share))
        rows.update(zip([cell for cell, _ in ranked], _in_a_row([count for _, count in ranked])))
    return rows


def _batch_places(
    order: BatchOrder, cells: Sequence[Cell], sizes: list[int], batch_sizes: dict[Cell, int]
) -> Sequence[Positions]:
    """A dim may hold a multiple of the batch size, as when batch and time are one."""
    counts = [batch_sizes.get(cell, size) for cell, size in zip(cells, sizes)]
    per_row = sum(sizes) // (sum(counts) or 1)
    if [count * per_row for count in counts] != sizes:
        counts, per_row = sizes, 1
    rows_of = _rows_of_cells(order, list(zip(cells, counts)))
    rows = [np.asarray(rows_of.get(cell, ()), np.int64) for cell in cells]
    covers_batch = list(map(len, rows)) == counts and np.array_equal(
        np.sort(np.concatenate(rows)), np.arange(sum(counts))
    )
    if not covers_batch:
        return _in_a_row(sizes)
    return [(positions[:, None] * per_row + np.arange(per_row)).ravel() for positions in rows]


@dataclass
class Recipe:
    """Join the ranks within each cell by `inner`, then the cells by `outer`."""

    groups: list[list[Assembly]]
    cells: list[Cell]
    inner: Join
    outer: Join
    shape: Shape
    is_declared: bool = False

    @property
    def name(self) -> tuple[int, Join, Join]:
        return len(self.groups), self.inner, self.outer

    @property
    def splits_batch(self) -> bool:
        return self.outer.how is How.BATCH

    @property
    def is_certain(self) -> bool:
        return len(self.groups) == 1 and (self.is_declared or len(self.groups[0]) == 1)

    @property
    def guesses(self) -> list[tuple[Join, str]]:
        """What it assumes beyond ranks being replicas or holding parts of the batch, each with what is joined."""
        guesses = []
        if self.inner != SAME and not self.is_declared and len(self.groups[0]) > 1:
            guesses.append((self.inner, "the ranks' values"))
        if self.outer != SAME and not self.splits_batch:
            guesses.append((self.outer, "the parts of the batch"))
        return guesses

    def build(self, order: BatchOrder, batch_sizes: dict[Cell, int]) -> Assembly:
        parts = [self._join(self.inner, group, order, batch_sizes) for group in self.groups]
        return self._join(self.outer, parts, order, batch_sizes)

    def build_plainly(self) -> Assembly:
        """For a value whose parts lie in the order of their ranks."""
        return self.build(CommonOrder.BY_RANK, {})

    def _join(
        self, join: Join, parts: list[Assembly], order: BatchOrder, batch_sizes: dict[Cell, int]
    ) -> Assembly:
        if len(parts) == 1:
            return parts[0]
        if join.how is How.SAME:
            return assembly.as_replicas(parts)
        if join.how in (How.SUM, How.MAX, How.MIN):
            return assembly.as_terms(parts, [1.0] * len(parts), join.how.value)
        if join.how in (How.MEAN, How.WEIGHTED_MEAN):
            weights = (
                [1] * len(parts) if join.how is How.MEAN else [batch_sizes.get(cell, 1) for cell in self.cells]
            )
            return assembly.as_terms(parts, [weight / sum(weights) for weight in weights])
        sizes = [part.shape[join.dim] for part in parts]
        places = (
            _batch_places(order, self.cells, sizes, batch_sizes)
            if join.how is How.BATCH
            else places_of(join, sizes)
        )
        return assembly.side_by_side(parts, join.dim, places)


def places_of(join: Join, sizes: list[int]) -> Sequence[Positions]:
    """Return where parts of these sizes lie along the dim."""
    total = sum(sizes)
    if join.how is How.ZIGZAG:
        chunks = np.arange(total).reshape(2 * len(sizes), -1)
        return [chunks[[number, -1 - number]].ravel() for number in range(len(sizes))]
    if join.how is How.INTERLEAVED:
        return [np.arange(number, total, len(sizes)) for number in range(len(sizes))]
    if join.how is How.BLOCKS:
        starts = np.arange(join.blocks)[:, None] * (total // join.blocks)
        return [
            (starts + np.array(own, np.int64)).ravel()
            for own in _in_a_row([size // join.blocks for size in sizes])
        ]
    return _in_a_row(sizes)


def _declared_join(layout: Layout | None, dims: int) -> Join | None:
    if isinstance(layout, Shard):
        return Join(How.CONCATENATED, layout.dim % (dims or 1))
    if isinstance(layout, Partial):
        return Join(How(layout.op.replace("avg", "mean")))
    return SAME if isinstance(layout, Replicated) and not layout.assumed else None


class _Grouping(NamedTuple):
    """The pieces in groups of ranks that share a cell, and the join that is known to hold within each."""

    groups: list[list[Assembly]]
    cells: list[Cell]
    known: Join | None


def _grouped(pieces: Sequence[Piece], labels: Sequence[Hashable]) -> list[list[Piece]]:
    groups: dict[Hashable, list[Piece]] = {}
    for piece, label in zip(pieces, labels):
        groups.setdefault((label, piece.cell.micro), []).append(piece)
    return sorted(groups.values(), key=lambda group: (group[0].cell, group[0].stage, group[0].rank))


def _singles(group: Sequence[Piece]) -> list[Assembly]:
    return [assembly.single(piece.stored, piece.rank) for piece in group]


def _own_place(piece: Piece) -> MeshShard | FlatShard | None:
    layout = piece.stored.leaf.layout
    if isinstance(layout, MeshShard) and layout.mesh:
        return layout
    return piece.layout if isinstance(piece.layout, FlatShard) else None


def _whole_of(piece: Piece) -> Hashable:
    """Return what the shards of one whole have in common."""
    layout = _own_place(piece)
    if isinstance(layout, FlatShard) and layout.within is None:
        return piece.stage, layout.group
    mesh = layout.within if isinstance(layout, FlatShard) else layout
    return mesh and mesh.ranks


def _of_placed_shards(pieces: Sequence[Piece]) -> Iterator[_Grouping]:
    groups = _grouped(pieces, list(map(_whole_of, pieces)))
    wholes = [assembly.from_shards([(p.stored, p.rank, _own_place(p)) for p in group]) for group in groups]  # type: ignore[misc]
    if all(wholes):
        yield _Grouping([[whole] for whole in wholes if whole], [group[0].cell for group in groups], SAME)


def _declared_groups(pieces: Sequence[Piece]) -> list[list[Piece]]:
    groups = _grouped(pieces, [(piece.layout and piece.layout.group) or piece.stage for piece in pieces])
    for group in groups:
        text = group[0].layout and group[0].layout.group
        # Shards lie in the order in which the group names its ranks.
        places = {rank: place for place, rank in enumerate(unpack_numbers(text))} if text else {}
        group.sort(key=lambda piece: places.get(piece.rank, piece.rank))
    return groups


def _guessed_grids(groups: list[list[Piece]]) -> Iterator[_Grouping]:
    """Ranks that nothing tells apart may be a grid, with neighbours sharing a part of the batch."""
    cells, size = [group[0].cell for group in groups], len(groups[0])
    is_one_share = len({cell.share for cell in cells}) == 1 and len(set(cells)) == len(cells)
    if not is_one_share or size > _LARGEST_GUESSED_GRID or any(len(group) != size for group in groups):
        return
    for width in (width for width in range(2, size) if size % width == 0):
        grid = {
            Cell(start // width, cell.micro): _singles(group[start : start + width])
            for cell, group in zip(cells, groups)
            for start in range(0, size, width)
        }
        yield _Grouping([grid[cell] for cell in sorted(grid)], sorted(grid), None)


def _groupings(pieces: Sequence[Piece]) -> Iterator[_Grouping]:
    if all(map(_own_place, pieces)):
        yield from _of_placed_shards(pieces)
        return
    known = _declared_join(pieces[0].layout, len(pieces[0].stored.leaf.shape))
    groups = _declared_groups(pieces) if known else _grouped(pieces, [(p.stage, p.cell.share) for p in pieces])
    yield _Grouping(list(map(_singles, groups)), [group[0].cell for group in groups], known)
    if not known:
        yield from _guessed_grids(groups)


def _inner_joins(grouping: _Grouping, role: Role, dims: int, reductions: list[Join]) -> list[Join]:
    if grouping.known or all(len(group) == 1 for group in grouping.groups):
        return [grouping.known or SAME]
    joins = [SAME, *(Join(How.CONCATENATED, dim) for dim in range(dims))]
    if role is Role.DUMP or any(assembly.as_replicas(group).variants > 1 for group in grouping.groups):
        joins += [join for join in reductions if join.how is not How.WEIGHTED_MEAN]
    joins += [Join(How.BLOCKS, dim, blocks) for blocks in _BLOCK_COUNTS for dim in range(dims)]
    joins += [Join(How.INTERLEAVED, dim) for dim in range(dims)]
    return joins + [Join(How.ZIGZAG, dim) for dim in range(dims - 1 if role.traits.of_call else 0)]


def _reductions(grouping: _Grouping, role: Role) -> list[Join]:
    is_scalar = all(part.shape in ((), (1,)) for group in grouping.groups for part in group)
    means = [Join(How.MEAN), Join(How.WEIGHTED_MEAN)] if is_scalar and not role.traits.gradient else []
    return [*means, Join(How.SUM)]


def recipes(pieces: Sequence[Piece], role: Role, label: str, was_replicated: bool = False) -> list[Recipe]:
    """Return the ways worth trying, likeliest first. `label` is the leaf's name and path."""
    leaf = pieces[0].stored.leaf
    if len(pieces) == 1 and pieces[0].layout is None:  # As in one process, which most baselines are.
        return [Recipe([_singles(pieces)], [pieces[0].cell], SAME, SAME, leaf.shape)]
    # A gradient that was never reduced is the sum or mean of the ranks', and must not pass as that.
    # A name only ever makes the verdict stricter.
    is_of_parameter = (
        leaf.use in (Use.GRADIENT, Use.WEIGHT)
        if leaf.use
        else role is Role.DUMP and _LIKE_A_PARAMETER.search(label)
    )
    is_reduced = role.traits.reduced or was_replicated or is_of_parameter
    may_be_terms = not is_reduced and (leaf.is_tensor or leaf.dtype in ("int", "float"))
    along = How.CONCATENATED if role.traits.reduced else How.BATCH
    ways = []
    for grouping in _groupings(pieces):
        groups, cells, known = grouping
        reductions = _reductions(grouping, role) if may_be_terms else []
        for inner in _inner_joins(grouping, role, len(leaf.shape), reductions):
            joined = (_shape_after(inner, [part.shape for part in group]) for group in groups)
            shapes = [shape for shape in joined if shape is not None]
            if len(shapes) < len(groups):
                continue
            outers = [SAME]
            if len(groups) > 1 and role.traits.is_term:
                outers = [Join(How.SUM)]
            elif len(groups) > 1:
                outers += [*(Join(along, dim) for dim in range(len(shapes[0]))), *reductions]
            for outer in outers:
                if (shape := _shape_after(outer, shapes)) is not None:
                    ways.append(Recipe(groups, cells, inner, outer, shape, known is not None))
    return ways
