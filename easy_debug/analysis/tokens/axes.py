"""The ways in which the dims of a tensor may stand for the slots of its batch."""

from __future__ import annotations

import functools
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.resharding.recipes import Shape
from easy_debug.analysis.tokens.batch import Batch


class Span(Enum):
    """Which of a row's slots a tensor has."""

    ALL = auto()
    # Each token but the last, with what is predicted of the next one.
    PREDICTING = auto()
    # Labels, of which each token is held to the next.
    NEXT = auto()
    # The last column, as of the logits for the next token. Or all, after those of earlier calls, as of a cache.
    END = auto()
    # The last few, as of the logits of a completion.
    LAST_FEW = auto()
    # The tokens of all rows, without the padding.
    UNPADDED = auto()
    # One for each row. It counts as its last token's.
    POOLED = auto()


class Extent(NamedTuple):
    """What the shapes of a batch's tensors depend on."""

    rows: int
    columns: int
    tokens: int
    width: int
    # Whether every row ends in a token.
    is_flush: bool

    @classmethod
    def of(cls, batch: Batch) -> Extent:
        return cls(
            batch.rows,
            batch.columns,
            int(np.count_nonzero(batch.real)),
            batch.width,
            bool(batch.real[:, -1].all()),
        )


class Slots(NamedTuple):
    rows: np.ndarray
    columns: np.ndarray
    # Whether each holds the last token of its sequence, and the token that stands for its row.
    is_last: np.ndarray
    is_pooled: np.ndarray


class Axes(NamedTuple):
    """The dim of the rows and that of the columns. They are one dim if it is flat, and None if the tensor has none."""

    row: int | None
    column: int | None
    span: Span = Span.ALL
    # Of a flat dim.
    by_column: bool = False

    @property
    def dims(self) -> tuple[int, ...]:
        return tuple(dict.fromkeys(dim for dim in (self.row, self.column) if dim is not None))

    def rest(self, shape: Shape) -> Shape:
        return tuple(size for dim, size in enumerate(shape) if dim not in self.dims)

    def fits(self, shape: Shape, extent: Extent) -> bool:
        if max(self.dims) >= len(shape):
            return False
        columns = extent.columns - (self.span is Span.PREDICTING)
        if self.column is None:
            return shape[0] == extent.rows
        size = shape[self.column]
        if self.row == self.column:
            return size == (extent.tokens if self.span is Span.UNPADDED else extent.rows * columns)
        if self.span is Span.END:
            is_whole = size == extent.width or (size == 1 and extent.is_flush)
            return shape[0] == extent.rows and len(shape) > 2 and is_whole
        if self.span is Span.LAST_FEW:
            return shape[0] == extent.rows and 1 < size <= columns
        return size == columns and (self.row is None or shape[self.row] in (1, extent.rows))

    def is_shared(self, shape: Shape, extent: Extent) -> bool:
        """Whether all rows of the batch use the same elements."""
        return self.row != self.column and extent.rows > (1 if self.row is None else shape[self.row])

    def places(self, shape: Shape, batch: Batch, slots: Slots) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return which of the slots the tensor has, and where each lies along each of `dims`."""
        rows, columns, is_last, is_pooled = slots
        if self.column is None:
            return is_pooled, [rows]
        has, size = np.ones(len(rows), bool), batch.columns - (self.span is Span.PREDICTING)
        if self.span is Span.PREDICTING:
            has = ~is_last & (columns < size)
        elif self.span is Span.NEXT:
            has, columns = columns + 1 < size, columns + 1
        elif self.span in (Span.END, Span.LAST_FEW):
            columns = columns + shape[self.column] - size
            has = columns >= 0
        if self.row == self.column:
            flat = columns * batch.rows + rows if self.by_column else rows * size + columns
            return has, [np.cumsum(batch.real)[flat] - 1 if self.span is Span.UNPADDED else flat]
        return has, [columns] if self.row is None else [rows % shape[self.row], columns]


LABELS = Axes(0, 1, Span.NEXT)
# Of what relates each token to the tokens that it looks at, by the number of dims without the last.
QUERIES = {1: Axes(None, 0), 2: Axes(0, 1), 3: Axes(0, 2)}
# The likeliest first. Within a tier, the values decide.
_TIERS = (
    (Axes(0, 1), Axes(1, 0), Axes(0, 0), Axes(0, 0, by_column=True), Axes(0, 2)),
    (Axes(None, 0), Axes(1, 2), Axes(0, 0, Span.UNPADDED), Axes(1, 1)),
    (Axes(0, 1, Span.PREDICTING), Axes(0, 0, Span.PREDICTING), Axes(0, 2, Span.PREDICTING)),
    (Axes(0, 1, Span.END), Axes(0, 2, Span.END)),
    (Axes(0, None, Span.POOLED),),
    (Axes(0, 1, Span.LAST_FEW),),
)


@functools.lru_cache(1024)
def readings(shapes: frozenset[tuple[Shape, Extent]], is_gradient: bool = False) -> list[tuple[int, Axes, Shape]]:
    """Take a leaf's shape in each batch. Return the axes that fit them all, with their tier and the other dims."""
    found = []
    for tier, of_tier in enumerate(_TIERS):
        for axes in of_tier:
            rests = {axes.rest(shape) if axes.fits(shape, extent) else None for shape, extent in shapes}
            if len(rests) > 1 or (rest := rests.pop()) is None:
                continue
            # The gradient of what rows share is their sum, and belongs to no token.
            if not (is_gradient and any(axes.is_shared(*each) for each in shapes)):
                found.append((tier, axes, rest))
    return found
