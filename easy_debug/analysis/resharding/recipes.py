"""The ways in which the pieces of a leaf, over ranks and micro-batches, may make one tensor."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.base.selection import unpack_numbers
from easy_debug.store.runs.value_files import StoredLeaf
from easy_debug.tensors.shards import Layout, Positions

Shape = tuple[int, ...]
# A share of the batch, and a micro-batch of it.
Cell = tuple[int, int]
# The name of a common way to split a batch, or the rows that each cell was found to hold.
BatchOrder = str | dict[Cell, np.ndarray]
BATCH_ORDERS = ("rank by rank", "dealt to the ranks in turn", "micro-batch by micro-batch")
_LIKE_A_PARAMETER = re.compile(r"grad|weight|bias|param", re.IGNORECASE)


class Piece(NamedTuple):
    leaf: StoredLeaf
    rank: int
    cell: Cell
    stage: int
    # As declared. A DTensor's is in the leaf.
    layout: Layout | None


class Join(NamedTuple):
    """`kind` is same, cat, blocks, deal, batch, sum, mean, weighted, max or min."""

    kind: str
    dim: int = 0
    blocks: int = 1

    def words(self, over: str) -> str:
        if self.kind == "same":
            return ""
        if self.kind in ("cat", "batch", "blocks", "deal"):
            how = {"blocks": f" in {self.blocks} blocks", "deal": ", interleaved"}.get(self.kind, "")
            return f"{over} joined along dim {self.dim}{how}"
        return f"the {'mean' if self.kind == 'weighted' else self.kind} of {over}"


def _shape_after(join: Join, shapes: Sequence[Shape]) -> Shape | None:
    first, dim = shapes[0], join.dim
    if join.kind not in ("cat", "batch", "blocks", "deal"):
        return first if all(shape == first for shape in shapes) else None
    if not 0 <= dim < len(first) or any(
        len(shape) != len(first) or shape[:dim] + shape[dim + 1 :] != first[:dim] + first[dim + 1 :]
        for shape in shapes
    ):
        return None
    sizes = [shape[dim] for shape in shapes]
    if join.kind == "blocks" and any(size % join.blocks or size == join.blocks for size in sizes):
        return None
    if join.kind == "deal" and (sizes != sorted(sizes, reverse=True) or sizes[0] > sizes[-1] + 1 or sizes[0] < 2):
        return None
    return (*first[:dim], sum(sizes), *first[dim + 1 :])


def _in_a_row(sizes: Sequence[int]) -> list[range]:
    return [range(stop - size, stop) for size, stop in zip(sizes, itertools.accumulate(sizes))]


def _batch_places(order: BatchOrder, cells: Sequence[Cell], sizes: Sequence[int], rows: dict[Cell, int]) -> list:
    """`rows` are the cells' batch sizes. A dim may hold a multiple of them, as when batch and time are one."""
    counts = [rows.get(cell, size) for cell, size in zip(cells, sizes)]
    each = sum(sizes) // (sum(counts) or 1)
    if [count * each for count in counts] != list(sizes):
        counts, each = list(sizes), 1
    places: dict[Cell, Positions] = {}
    if isinstance(order, dict):
        places = {cell: order[cell] for cell in cells if cell in order}
    elif order == BATCH_ORDERS[1]:
        shares = sorted({share for share, _ in cells})
        for number, share in enumerate(shares):
            own = [(cell, count) for cell, count in zip(cells, counts) if cell[0] == share]
            for (cell, _), local in zip(own, _in_a_row([count for _, count in own])):
                places[cell] = np.arange(local.start, local.stop) * len(shares) + number
    elif order == BATCH_ORDERS[2]:
        ranked = sorted(zip(cells, counts), key=lambda item: item[0][::-1])
        places = dict(zip([cell for cell, _ in ranked], _in_a_row([count for _, count in ranked])))
    found = [np.asarray(places.get(cell, ()), np.int64) for cell in cells]
    if list(map(len, found)) != counts or not np.array_equal(
        np.sort(np.concatenate(found)), np.arange(sum(counts))
    ):
        return _in_a_row(sizes)
    return [(positions[:, None] * each + np.arange(each)).ravel() for positions in found]


@dataclass
class Recipe:
    """Join the ranks within each cell, then the cells."""

    groups: list[list[Assembly]]
    cells: list[Cell]
    inner: Join
    outer: Join
    shape: Shape
    declared: bool = False

    @property
    def name(self) -> tuple[int, Join, Join]:
        return len(self.groups), self.inner, self.outer

    @property
    def inferred(self) -> str:
        """What was assumed of the ranks beyond their being replicas or holding parts of the batch."""
        inner = "" if self.declared or len(self.groups[0]) == 1 else self.inner.words("the ranks' values")
        outer = "" if self.outer.kind == "batch" else self.outer.words("the parts of the batch")
        return ", then ".join(filter(None, (inner, outer)))

    def build(self, order: BatchOrder, rows: dict[Cell, int], scale: float = 1.0) -> Assembly:
        parts = [self._join(self.inner, group, order, rows) for group in self.groups]
        whole = self._join(self.outer, parts, order, rows)
        return whole if scale == 1 else assembly.as_terms([whole], [scale])

    def _join(self, join: Join, parts: list[Assembly], order: BatchOrder, rows: dict[Cell, int]) -> Assembly:
        count = len(parts)
        if count == 1:
            return parts[0]
        if join.kind == "same":
            return assembly.as_replicas(parts)
        if join.kind in ("sum", "max", "min"):
            return assembly.as_terms(parts, [1.0] * count, join.kind)
        if join.kind in ("mean", "weighted"):
            weights = [rows.get(cell, 1) for cell in self.cells] if join.kind == "weighted" else [1] * count
            return assembly.as_terms(parts, [weight / sum(weights) for weight in weights])
        sizes = [part.shape[join.dim] for part in parts]
        total = sum(sizes)
        places: Sequence[Positions] = _in_a_row(sizes)
        if join.kind == "batch":
            places = _batch_places(order, self.cells, sizes, rows)
        elif join.kind == "deal":
            places = [np.arange(number, total, count) for number in range(count)]
        elif join.kind == "blocks":
            starts = np.arange(join.blocks)[:, None] * (total // join.blocks)
            places = [
                (starts + np.array(own, np.int64)).ravel() for own in _in_a_row([s // join.blocks for s in sizes])
            ]
        return assembly.side_by_side(parts, join.dim, places)


def _declared_join(layout: Layout | None, dims: int) -> Join | None:
    if layout is None or layout.get("assumed"):
        return None
    if layout["kind"] == "shard":
        return Join("cat", layout["dim"] % (dims or 1))
    if layout["kind"] == "partial":
        return Join(layout["op"].replace("avg", "mean"))
    return Join("same") if layout["kind"] == "replicated" else None


def _agree(parts: Sequence[Assembly]) -> bool:
    return assembly.as_replicas(parts).variants == 1


def _grouped(pieces: Sequence[Piece], label: Sequence[object]) -> list[list[Piece]]:
    groups: dict[object, list[Piece]] = {}
    for piece, its in zip(pieces, label):
        groups.setdefault((its, piece.cell[1]), []).append(piece)
    return sorted(groups.values(), key=lambda group: (group[0].cell, group[0].stage, group[0].rank))


def _singles(group: Sequence[Piece]) -> list[Assembly]:
    return [assembly.single(piece.leaf, piece.rank) for piece in group]


def _layers(
    pieces: Sequence[Piece], guess_grid: bool
) -> Iterator[tuple[list[list[Assembly]], list[Cell], Join | None]]:
    """Yield the pieces in groups of ranks that share a cell, with the join that is known for them."""
    layout = pieces[0].layout
    known = _declared_join(layout, len(assembly.entry_shape(pieces[0].leaf.entry)))
    if all("mesh" in piece.leaf.entry.get("layout", ()) or "offset" in (piece.layout or ()) for piece in pieces):
        layouts = [piece.leaf.entry.get("layout") or piece.layout or {} for piece in pieces]
        groups = _grouped(pieces, [its.get("ranks", piece.stage) for piece, its in zip(pieces, layouts)])
        wholes = [
            assembly.from_shards([(p.leaf, p.rank, p.leaf.entry.get("layout") or p.layout or {}) for p in group])
            for group in groups
        ]
        if all(wholes):
            yield [[whole] for whole in wholes if whole], [group[0].cell for group in groups], Join("same")
        return
    if known and layout:
        groups = _grouped(pieces, [(piece.layout or {}).get("group", piece.stage) for piece in pieces])
        for group in groups:
            members = unpack_numbers((group[0].layout or {}).get("group", "")) if "group" in layout else ()
            group.sort(key=lambda piece: members.index(piece.rank) if piece.rank in members else piece.rank)
    else:
        groups = _grouped(pieces, [(piece.stage, piece.cell[0]) for piece in pieces])
    cells = [group[0].cell for group in groups]
    yield list(map(_singles, groups)), cells, known
    # Ranks that nothing tells apart may be a grid, with neighbours sharing a part of the batch.
    size = len(groups[0])
    if guess_grid and not known and len({cell[0] for cell in cells}) == 1 and size <= 64:
        for width in (n for n in range(2, size) if size % n == 0 and all(len(g) == size for g in groups)):
            grid = (
                sorted(
                    ((at // width, group[0].cell[1]), group[at : at + width])
                    for group in groups
                    for at in range(0, size, width)
                )
                if len(set(cells)) == len(cells)
                else []
            )
            if grid:
                yield [_singles(row) for _, row in grid], [cell for cell, _ in grid], None


def recipes(pieces: Sequence[Piece], phase: str, label: str, replicas_before: bool = False) -> list[Recipe]:
    """Return the ways worth trying, likeliest first. `label` is the leaf's name and path."""
    dims = len(assembly.entry_shape(pieces[0].leaf.entry))
    numeric = "shape" in pieces[0].leaf.entry or pieces[0].leaf.entry["dtype"] in ("int", "float")
    is_state = phase in ("param", "grad", "buffer", "optimizer")
    # A gradient that was never reduced is the sum or mean of the ranks', and must not pass as that.
    reduces = numeric and not (
        is_state or replicas_before or (phase == "dump" and _LIKE_A_PARAMETER.search(label))
    )
    found = []
    for groups, cells, known in _layers(pieces, guess_grid=True):
        scalar = all(part.shape in ((), (1,)) for group in groups for part in group)
        terms = [Join("sum")] if reduces else []
        means = [Join("mean")] if reduces and scalar and phase != "grad_output" else []
        inners = [known or Join("same")]
        if not known and any(len(group) > 1 for group in groups):
            inners += [Join("cat", dim) for dim in range(dims)]
            inners += [] if all(map(_agree, groups)) and phase != "dump" else means + terms
            inners += [Join("blocks", dim, blocks) for blocks in (2, 3, 4) for dim in range(dims)]
            inners += [Join("deal", dim) for dim in range(dims)]
        for inner in inners:
            shapes = [_shape_after(inner, [part.shape for part in group]) for group in groups]
            if None in shapes:
                continue
            outers = [Join("same")]
            if len(groups) > 1:
                outers += [Join("cat" if is_state else "batch", dim) for dim in range(len(shapes[0] or ()))]
                outers += means + [Join("weighted")] * bool(means) + terms
            for outer in outers:
                if (shape := _shape_after(outer, shapes)) is not None:  # type: ignore[arg-type]
                    found.append(Recipe(groups, cells, inner, outer, shape, known is not None))
    return found
