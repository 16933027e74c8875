"""How the values that ranks hold under one name relate to each other."""

from __future__ import annotations

import re
from collections.abc import Hashable
from enum import Enum
from typing import Any

from msgspec import Struct, structs

from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import suggestion


class Axis(str, Enum):
    """A way in which a job spreads its work. The ranks that differ only along one axis are a group."""

    DATA = "data"
    TENSOR = "tensor"
    PIPELINE = "pipeline"
    EXPERT = "expert"
    CONTEXT = "context"


class _Layout(Struct, frozen=True, kw_only=True, omit_defaults=True, tag_field="kind", gc=False):
    # The ranks within which it holds, such as "0-3". None stands for all.
    group: str | None = None


class Replicated(_Layout, frozen=True, tag="replicated"):
    # Whether the user gave only a group, or nothing at all.
    assumed: bool = False


class Local(_Layout, frozen=True, tag="local"):
    """Each rank's own, with no relation to the others'."""


class Distinct(_Layout, frozen=True, tag="distinct"):
    """No two ranks may hold the same value."""


class Shard(_Layout, frozen=True, tag="shard"):
    dim: int


class Partial(_Layout, frozen=True, tag="partial"):
    op: str


class MeshShard(_Layout, frozen=True, tag="dtensor"):
    """One rank's part of a tensor that is laid over a mesh of ranks."""

    shape: tuple[int, ...]
    # One for each axis of the mesh, as `Placement` writes it.
    placements: tuple[str, ...]
    # A file that holds a single shard does not tell the rest.
    mesh: tuple[int, ...] = ()
    ranks: str = ""
    coordinate: tuple[int, ...] | None = None
    axes: tuple[str, ...] = ()

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shape

    def parsed_placements(self) -> list[Placement]:
        return [Placement.parse(text) for text in self.placements]

    def part(self) -> tuple[int, ...]:
        """Return the coordinate along the axes on which ranks hold different things."""
        return tuple(at for at, text in zip(self.coordinate or (), self.placements) if text != _REPLICATE)


class FlatShard(_Layout, frozen=True, tag="flat"):
    """A stretch of a flattened tensor."""

    shape: tuple[int, ...]
    offset: int
    # Where what was flattened is itself a shard.
    within: MeshShard | None = None

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.shape if self.within is None else self.within.shape

    def part(self) -> Hashable:
        return self.offset, self.within and self.within.part()


Layout = Replicated | Local | Distinct | Shard | Partial | MeshShard | FlatShard
_REPLICATE = "R"


class Placement(Struct, frozen=True):
    """What one axis of a mesh does to a tensor: it cuts `dim`, holds the terms of `op`, or replicates."""

    dim: int | None = None
    split_factor: int = 1
    op: str | None = None

    @classmethod
    def parse(cls, text: str) -> Placement:
        kind, *details = text.split(":")
        if kind == "S":
            return cls(int(details[0]), int(details[1]) if len(details) > 1 else 1)
        return cls(op=details[0]) if kind == "P" else cls()

    def text(self) -> str:
        if self.dim is None:
            return f"P:{self.op}" if self.op else _REPLICATE
        return f"S:{self.dim}" if self.split_factor == 1 else f"S:{self.dim}:{self.split_factor}"

    def describe(self) -> str:
        if self.dim is None:
            return f"Partial({self.op})" if self.op else "Replicate()"
        return f"Shard({self.dim})" if self.split_factor == 1 else f"StridedShard({self.dim}, {self.split_factor})"


def within(layout: Layout, group: str) -> Layout:
    return structs.replace(layout, group=group)


def replica_class(layout: Layout) -> Hashable | None:
    """Return what ranks that must hold the same bits have in common, or None if there are no such ranks."""
    if isinstance(layout, Replicated):
        return layout.group or "all"
    if isinstance(layout, MeshShard) and layout.coordinate is not None and _REPLICATE in layout.placements:
        return layout.ranks, layout.part()
    if isinstance(layout, FlatShard):
        return layout.group, layout.offset
    return None


def describe_layout(layout: Layout) -> str:
    if isinstance(layout, MeshShard):
        placements = ", ".join(placement.describe() for placement in layout.parsed_placements())
        return f"DTensor shard of {list(layout.shape)}, {placements}"
    if isinstance(layout, FlatShard):
        return f"flat shard of {list(layout.whole_shape)}"
    return f"Shard({layout.dim})" if isinstance(layout, Shard) else type(layout).__name__.lower()


_WORDS: dict[str, Layout] = {
    "replicated": Replicated(),
    "replicate": Replicated(),
    "replicate()": Replicated(),
    "local": Local(),
    "distinct": Distinct(),
}


def parse_layout(value: Any) -> Layout:
    """Take a word, text such as `Shard(1)`, or one of torch's placements."""
    if isinstance(value, str):
        text = value.lower().replace(" ", "")
        if match := re.fullmatch(r"shard[(:]?(?:dim=)?(-?\d+)\)?", text):
            return Shard(int(match[1]))
        if match := re.fullmatch(r"partial(?:\((sum|avg|max|min)?\))?", text):
            return Partial(match[1] or "sum")
        if text in _WORDS:
            return _WORDS[text]
    elif hasattr(value, "is_partial"):
        if hasattr(value, "dim"):
            return Shard(value.dim)
        return Partial(value.reduce_op) if value.is_partial() else Replicated()
    hint = suggestion(str(value), ("replicated", "local", "distinct", "partial"))
    raise EasyDebugError(
        f"unknown layout {value!r}; use replicated, local, distinct, Shard(dim) or Partial().{hint}"
    )
