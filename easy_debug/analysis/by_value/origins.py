"""How a tensor of one code base is made of the other's, and that tensor made so."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.by_value.lines import COLUMNS, ROWS, as_lines
from easy_debug.analysis.resharding.assembly import load_dense
from easy_debug.analysis.resharding.recipes import Shape
from easy_debug.schema.leaf import Leaf, Stats
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest_bytes


class Piece(NamedTuple):
    """Lines of a tensor along an axis, and their places among the lines of the one that is made."""

    name: str
    shape: Shape
    axis: int
    lines: np.ndarray
    places: np.ndarray

    @property
    def total(self) -> int:
        """How many lines its tensor has."""
        return line_count(self.shape, self.axis)

    @property
    def is_in_order(self) -> bool:
        return bool((np.diff(self.lines) == 1).all() and (np.diff(self.places) == 1).all())

    def describe(self, axis: int) -> str:
        noun = "elements" if len(self.shape) < 2 else "columns" if self.axis == COLUMNS else "rows"
        parts = [self.name]
        if len(self.lines) < self.total:
            parts.append(
                f"{noun} {self.lines[0]}-{self.lines[-1]}" if self.is_in_order else f"{len(self.lines)} {noun}"
            )
        parts += [f"{noun} permuted"] * (not self.is_in_order and not (np.diff(self.lines) > 0).all())
        return ", ".join(parts + ["transposed"] * (self.axis != axis))


def line_count(shape: Shape, axis: int) -> int:
    return math.prod(shape) // (shape[-1 - axis] if len(shape) > 1 else 1)


class Origin(NamedTuple):
    shape: Shape
    axis: int
    pieces: list[Piece]

    @classmethod
    def whole(cls, shape: Shape, name: str, other: Shape, axis: int = ROWS) -> Origin:
        lines = np.arange(line_count(shape, ROWS))
        return cls(shape, ROWS, [Piece(name, other, axis, lines, lines)])

    @property
    def keeps_lines(self) -> bool:
        """Whether it has all lines of one tensor, in their order."""
        first = self.pieces[0]
        return len(self.pieces) == 1 and len(first.lines) == first.total and first.is_in_order

    @property
    def is_plain(self) -> bool:
        return self.keeps_lines and self.pieces[0][1:3] == (self.shape, self.axis)

    def describe(self) -> str:
        return " + ".join(piece.describe(self.axis) for piece in self.pieces)


@dataclass
class _Made:
    origin: Origin
    parts: Sequence[StoredLeaf]
    # Of an activation, whose last dim has the lines.
    is_last_dim: bool

    def __call__(self) -> Dense:
        shape, axis, pieces = self.origin
        parts = [load_dense(part).values() for part in self.parts]
        if self.is_last_dim:
            made = np.zeros(shape, parts[0].dtype)
            for piece, values in zip(pieces, parts):
                made[..., piece.places] = values[..., piece.lines]
            return Dense(made, is_tensor=True)
        turned = (*shape[:-2], shape[-1], shape[-2]) if axis == COLUMNS else shape
        made = np.zeros(turned, parts[0].dtype)
        for piece, values in zip(pieces, parts):
            as_lines(made, ROWS)[piece.places] = as_lines(values, piece.axis)[piece.lines]
        return Dense(made.swapaxes(-1, -2) if axis == COLUMNS else made, is_tensor=True)


def made(origin: Origin, parts: Sequence[StoredLeaf], path: str, is_last_dim: bool = False) -> StoredLeaf:
    """Return a leaf that is put together when it is read. Its statistics are those of parts as large as it is."""
    first, size = parts[0].leaf, math.prod(origin.shape)
    digest = digest_bytes(
        f"{part.leaf.signature} {piece.lines[:1]}".encode() for part, piece in zip(parts, origin.pieces)
    )
    norm = math.hypot(*(part.leaf.stats.norm or 0 for part in parts)) * math.sqrt(
        size / (sum(p.leaf.size for p in parts) or 1)
    )
    leaf = Leaf(
        path, first.dtype, origin.shape, device=first.device, stats=Stats(norm=norm), digest=digest, id=first.id
    )
    return StoredLeaf(leaf, None, value=_Made(origin, parts, is_last_dim))
