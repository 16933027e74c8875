"""Pairs the columns of two tables, and says which of their cells are to be measured."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.matching.pair import Pair
from easy_debug.base.text import shorten
from easy_debug.store.formats.detection import Contents
from easy_debug.tensors import tables
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.tables import TITLE, Cell, Table
from easy_debug.tensors.trees import numbers_as_array


@dataclass
class Column:
    cells: list[Any]
    lines: Sequence[int]
    # The same numbers in their own dtype, where the table is an array.
    array: Dense | None


@dataclass
class ColumnPair(Pair):
    """Two columns of tables."""

    # The row of each element that is measured, and each side's line for each row of the table.
    rows: Sequence[int] = ()
    lines: tuple[Sequence[int], Sequence[int]] = ((), ())
    # Whether the error of its worst cell is far above that of the column as a whole.
    hides_cell: bool = False


def _own_table(contents: Contents) -> Table | None:
    value = contents.value
    if contents.format != "JSON":
        return contents.table
    # One array of rows in a file of JSON Lines is a list of that one document.
    is_wrapped = type(value) is list and len(value) == 1
    inner = tables.from_rows(value[0]) if is_wrapped else None
    return inner if inner and inner.has_header else tables.from_rows(value)


def _table_like(value: Any, other: Table) -> Table | None:
    """Take a value that is held against a table."""
    if type(value) is dict:
        parts = {str(name): _table_like(part, tables.from_lists([[0]])) for name, part in value.items()}
        columns = [next(iter(part.columns.values())) for part in parts.values() if part and len(part.columns) == 1]
        is_table = len(columns) == len(value) and len(set(map(len, columns))) == 1
        return Table(dict(zip(parts, columns)), has_header=True) if is_table else None
    if isinstance(value, Dense):
        return tables.from_array(value)
    is_column = type(value) in (list, tuple) and len(other.columns) == 1
    return tables.from_rows(value) or (tables.from_rows([[cell] for cell in value]) if is_column else None)


def comparable(source: Contents, baseline: Contents) -> tuple[Any, Any]:
    """Return two tables, if one file is a table and the other can be read as one. Else return their trees."""
    a, b = _own_table(source), _own_table(baseline)
    if a and not b:
        b = _table_like(baseline.value, a)
    elif b and not a:
        a = _table_like(source.value, b)
    if a and b:
        return a, b
    if source.format == baseline.format:
        return source.text or source.value, baseline.text or baseline.value
    return source.value, baseline.value


def _columns(table: Table, names: Sequence[str], null_is_empty: bool) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for at, (name, cells) in enumerate(zip(names, table.columns.values())):
        array = table.array and table.array.like(table.array.raw[:, at])
        cells = [Cell.EMPTY if cell is None else cell for cell in cells] if null_is_empty else cells
        columns[name] = Column(cells, table.lines, array)
    return columns


def _names(own: Table, other: Table) -> list[str]:
    """Columns without names take the other side's, in their order."""
    names = list(own.columns)
    if other.has_header and not own.has_header:
        taken = list(other.columns)[: len(names)]
        return taken + [f"{name}#" if name in taken else name for name in names[len(taken) :]]
    return names


def paired_columns(source: Table, baseline: Table, outcome: Outcome) -> tuple[dict[str, Any], dict[str, Any]]:
    sides = source, baseline
    # A text file has one way to write both no value and null.
    null_is_empty = bool(source.lines or baseline.lines)
    a, b = (_columns(own, _names(own, other), null_is_empty) for own, other in (sides, sides[::-1]))
    for which in Which:
        own, other = sides[which], sides[which.other]
        if own.has_header and not other.has_header:
            outcome.warn(f"only the {which.noun} names its columns; they were paired in their order")
            outcome.note_inexact("the header")
        if own.title and not other.title:
            outcome.warn(f"only the {which.noun} has text above its table: {shorten(own.title)!r}")
            outcome.note_inexact("the title")
    if source.title and baseline.title:
        return {TITLE: source.title} | a, {TITLE: baseline.title} | b
    return a, b


def _may_round(a: Any, b: Any) -> bool:
    kinds = {type(a), type(b)}
    return (
        kinds <= {int, float, complex}
        # A count is a count, though one side wrote it with a point.
        and not (int in kinds and complex not in kinds and a % 1 == b % 1 == 0)
        and not any(type(cell) is int and abs(cell) >= 2**53 for cell in (a, b))
    )


def _numbers(column: Column, rows: Sequence[int], kind: type) -> Dense | None:
    if column.array is not None:
        return column.array if len(rows) == len(column.cells) else column.array.like(column.array.raw[rows])
    array = numbers_as_array([kind(column.cells[row]) for row in rows])
    if array is not None:
        array.note = "list"
    return array


def _shown(cell: Any) -> Any:
    return cell.value if cell is Cell.EMPTY else cell


def cells_to_measure(a: Column, b: Column) -> tuple[Sequence[int], Any, Any]:
    """Return rows, and both sides' values there: the first cell that no rounding explains, or else all numbers."""
    kinds = set(map(type, a.cells)) | set(map(type, b.cells))
    rows: Sequence[int] = range(len(a.cells))
    if kinds == {int}:
        integers = _numbers(a, rows, int), _numbers(b, rows, int)
        if None not in integers:
            return rows, *integers
    if kinds != {float}:
        rows = []
        for row, (x, y) in enumerate(zip(a.cells, b.cells)):
            if _may_round(x, y):
                rows.append(row)
            elif x != y:
                return ([row], _shown(x), _shown(y)) if _shown(x) != _shown(y) else ([row], repr(x), repr(y))
    if not rows:
        return [0], _shown(a.cells[0]), _shown(b.cells[0])
    kind = complex if complex in kinds else float
    return rows, _numbers(a, rows, kind), _numbers(b, rows, kind)
