"""How ranks' values relate, and which elements of the whole each shard holds."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import suggestion

Layout = dict[str, Any]
# The global positions that a shard holds along one dim.
Positions = range | np.ndarray
Index = tuple[Positions, ...]
_WORDS = ("replicated", "local", "distinct", "partial")


def parse_layout(value: Any) -> Layout:
    """Take a word, text such as `Shard(1)`, or one of torch's placements."""
    if isinstance(value, str):
        text = value.lower().replace(" ", "")
        if match := re.fullmatch(r"shard[(:]?(?:dim=)?(-?\d+)\)?", text):
            return {"kind": "shard", "dim": int(match[1])}
        if match := re.fullmatch(r"partial(?:\((sum|avg|max|min)?\))?", text):
            return {"kind": "partial", "op": match[1] or "sum"}
        if text in ("replicated", "replicate", "replicate()", "local", "distinct"):
            return {"kind": "replicated" if text.startswith("rep") else text}
    elif hasattr(value, "is_partial"):
        if hasattr(value, "dim"):
            return {"kind": "shard", "dim": value.dim}
        return {"kind": "partial", "op": value.reduce_op} if value.is_partial() else {"kind": "replicated"}
    raise EasyDebugError(
        f"unknown layout {value!r}; use replicated, local, distinct, Shard(dim) or Partial()."
        + suggestion(str(value), _WORDS)
    )


def describe_placements(placements: Sequence[str]) -> str:
    def one(placement: str) -> str:
        kind, *details = placement.split(":")
        name = {"R": "Replicate", "P": "Partial", "S": "Shard" if len(details) == 1 else "StridedShard"}[kind]
        return f"{name}({', '.join(details)})"

    return ", ".join(map(one, placements))


def describe_layout(layout: Layout) -> str:
    kind = layout["kind"]
    if kind == "dtensor":
        return f"DTensor shard of {layout['shape']}, {describe_placements(layout['placements'])}"
    if kind == "flat":
        return f"flat shard of {layout['shape']}"
    return f"Shard({layout['dim']})" if kind == "shard" else kind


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


def shard_index(layout: Layout) -> Index:
    """Return the global positions of a DTensor's shard."""
    cuts: list[list[tuple[int, int, int]]] = [[] for _ in layout["shape"]]
    for placement, parts, which in zip(layout["placements"], layout["mesh"], layout["coordinate"]):
        kind, *details = placement.split(":")
        if kind == "S":
            cuts[int(details[0])].append((int(details[1]) if len(details) > 1 else 1, parts, which))
    return tuple(_owned(range(size), dim_cuts) for size, dim_cuts in zip(layout["shape"], cuts))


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


def placed_parts(
    layout: Layout | None, shape: Sequence[int]
) -> tuple[tuple[int, ...], list[tuple[Index, int | None]]]:
    """Return the whole's shape, and each part's index with, in a flat shard, its offset in the shard."""
    kind = layout["kind"] if layout else None
    if layout and kind == "dtensor" and layout["coordinate"] is not None:
        return tuple(layout["shape"]), [(shard_index(layout), None)]
    if layout and kind == "flat":
        parts: list[tuple[Index, int | None]] = []
        offset = 0
        for box in flat_boxes(layout["shape"], layout["offset"], layout["offset"] + math.prod(shape)):
            parts.append((box, offset))
            offset += math.prod(map(len, box))
        return tuple(layout["shape"]), parts
    return tuple(shape), [(tuple(map(range, shape)), None)]


def replica_class(layout: Layout) -> Any:
    """Return what ranks that must hold the same bits have in common, or None if there are no such ranks."""
    kind = layout["kind"]
    if kind == "replicated":
        return layout.get("group", "all")
    if kind == "dtensor" and layout["coordinate"] is not None and "R" in layout["placements"]:
        fixed = (which for which, placement in zip(layout["coordinate"], layout["placements"]) if placement != "R")
        return layout["ranks"], *fixed
    return ("flat", layout["offset"]) if kind == "flat" else None
