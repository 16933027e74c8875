"""A table as columns of cells, from rows of JSON or from an array."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from easy_debug.tensors.dense import Dense
from easy_debug.tensors.trees import SCALARS, flatten

# Rows whose keys leave more than this many places for each cell have too little in common to be a table.
_SPARSEST = 50
# The key of what stands above a table.
TITLE = "(title)"


class Cell(Enum):
    """Unlike JSON's null, this is no value."""

    EMPTY = "(empty)"


@dataclass
class Table:
    # Each as long as the others.
    columns: dict[str, list[Any]]
    # Without a header, the columns are named by `numbered`.
    has_header: bool
    # Of a text file: the line of each row, and what stands above the table.
    lines: Sequence[int] = ()
    title: str = ""
    # The numbers in their own dtype, where the table is an array.
    array: Dense | None = None

    def as_tree(self) -> dict[str, Any]:
        """Return the columns as lists, with None for an empty cell."""
        tree: dict[str, Any] = {TITLE: self.title} if self.title else {}
        return tree | {
            name: [None if cell is Cell.EMPTY else cell for cell in cells] for name, cells in self.columns.items()
        }


def numbered(position: int) -> str:
    return f"column {position}"


def from_lists(rows: Sequence[Sequence[Any]]) -> Table:
    width = max(map(len, rows), default=0)
    columns = {numbered(at): [row[at] if at < len(row) else Cell.EMPTY for row in rows] for at in range(width)}
    return Table(columns, has_header=False)


def from_rows(tree: Any) -> Table | None:
    """Return a list of dicts, or of lists, as a table if all their values are scalars."""
    if type(tree) not in (list, tuple) or not tree or not all(type(row) in (dict, list, tuple) for row in tree):
        return None
    are_dicts = [type(row) is dict for row in tree]
    if any(are_dicts) != all(are_dicts):
        return None
    rows: list[dict[Any, Any]] = (
        list(map(flatten, tree)) if all(are_dicts) else [dict(enumerate(row)) for row in tree]
    )
    names = dict.fromkeys(name for row in rows for name in row)
    cells = [cell for row in rows for cell in row.values()]
    if not cells or len(names) * len(rows) > _SPARSEST * len(cells) or not set(map(type, cells)) <= set(SCALARS):
        return None
    if not any(are_dicts):
        return from_lists(tree)
    return Table({name: [row.get(name, Cell.EMPTY) for row in rows] for name in names}, has_header=True)


def from_array(dense: Dense) -> Table | None:
    """One dim is one column."""
    if len(dense.shape) not in (1, 2) or not dense.size or not dense.is_numeric:
        return None
    array = dense.like(dense.raw.reshape(dense.shape[0], -1))
    columns = {numbered(at): cells for at, cells in enumerate(array.values().T.tolist())}
    return Table(columns, has_header=False, array=None if dense.note == "list" else array)
