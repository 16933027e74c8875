"""CSV, TSV and tables set with spaces, as people and spreadsheets save them."""

from __future__ import annotations

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from easy_debug.store.formats.text_files import parse_number
from easy_debug.tensors.tables import Cell, Table, from_lists, numbered

SUFFIXES = (".csv", ".tsv")
# Of two that read a file equally well, the first is taken.
_SEPARATORS = (",", ";", "\t", "|", " ")
_SAMPLED_ROWS, _SAMPLED_CHARACTERS = 200, 1 << 18
# In a cell of text, the sign of another separator than the one that was tried.
_BESIDE_SEPARATOR = re.compile(r"\d[,;\t|]|[,;\t|][-\d]")
_WORDS = {"": Cell.EMPTY, "true": True, "false": False}
# By the decimal mark: a number that has it, with or without the other mark between its thousands.
_MARKED = {
    mark: re.compile(rf"[+-]?(\d*|[1-9]\d{{0,2}}([{other} \xa0\u202f']\d{{3}})+)[{mark}]\d+(e[+-]?\d+)?", re.I)
    for mark, other in (".,", ",.")
}
_THOUSANDS = {other: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other} \xa0\u202f']\d{{3}})+") for other in ".,"}


class _Row(NamedTuple):
    line: int
    words: list[str]


def _rows(text: str, separator: str) -> Iterator[_Row]:
    """Leave out empty rows, and the empty cells at a row's end."""
    lines: Iterable[str] = io.StringIO(text, newline="")
    if separator == " ":
        lines = (line.replace("\t", " ") for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    for row in reader:
        words = [word.strip() for word in row]
        while words and not words[-1]:
            words.pop()
        if words:
            yield _Row(reader.line_num, words)


def _plain_cell(word: str) -> Any:
    number = parse_number(word.replace("\N{MINUS SIGN}", "-"))
    return _WORDS.get(word.lower(), word) if number is None else number


def _cell_parser(rows: list[_Row], separator: str) -> Callable[[str], Any]:
    """`1,234` says nothing of the decimal mark. If no other cell does, it stays text, unless `;` separates."""
    words = {word for row in rows for word in row.words}
    if not any("," in word for word in words):
        return _plain_cell
    marks = [
        mark
        for mark, marked in _MARKED.items()
        if any(marked.fullmatch(word) and not _THOUSANDS[mark].fullmatch(word) for word in words)
    ]
    marks = marks or ([","] if separator == ";" else [])

    def parse(word: str) -> Any:
        for mark, other in ((mark, "," if mark == "." else ".") for mark in marks):
            is_grouped = len(marks) == 1 and _THOUSANDS[other].fullmatch(word)
            if is_grouped or _MARKED[mark].fullmatch(word):
                number = parse_number(re.sub(rf"[{other} \xa0\u202f']", "", word).replace(mark, "."))
                return word if number is None else number
        return _plain_cell(word)

    return parse


def _is_number(cell: Any) -> bool:
    return type(cell) in (int, float, complex)


def _is_comment(row: _Row) -> bool:
    return row.words[0].startswith("#")


def _fit(text: str, separator: str) -> tuple[float, ...]:
    """Return how well a separator reads the first rows, as marks in the order of their weight."""
    rows = [row for row in itertools.islice(_rows(text, separator), _SAMPLED_ROWS) if not _is_comment(row)]
    parse = _cell_parser(rows, separator)
    cells = [list(map(parse, row.words)) for row in rows]
    body = [row for row in cells if any(map(_is_number, row))]
    text_widths = [len(row) for row in cells if not any(map(_is_number, row))]
    if not body:
        is_cut = any(width > 1 for width in text_widths)
        return 0, text_widths.count(text_widths[-1]) if is_cut else 0
    numbers = sum(_is_number(cell) for row in body for cell in row)
    texts = [cell for row in body for cell in row if type(cell) is str]
    uncut = sum(bool(_BESIDE_SEPARATOR.search(cell)) for cell in texts)
    widths = Counter(map(len, body))
    # `0,5` under a header of one name is one number, and not two.
    fits_header = not text_widths or not widths.keys().isdisjoint(text_widths)
    return len(body) * numbers / (numbers + uncut), fits_header, max(widths.values()), -len(texts)


def _header_at(rows: list[_Row], cells: list[list[Any]]) -> tuple[int, bool]:
    """Return where the table starts, and whether with a header: the widest of the rows above the first number."""
    is_text = (_is_comment(row) or not any(map(_is_number, parsed)) for row, parsed in zip(rows, cells))
    above = sum(1 for _ in itertools.takewhile(bool, is_text))
    width = max((len(row.words) for row in rows[above:] or rows), default=0)
    least = min(2, width)
    widths = [len(_names(row)) for row in rows[:above]]
    # A comment is a header only as np.savetxt writes one: last, and with a name for each column.
    fitting = [
        at
        for at, row in enumerate(rows[:above])
        if (at == above - 1 and widths[at] == width if _is_comment(row) else widths[at] >= least)
    ]
    if not fitting:
        return above, False
    return min(fitting, key=lambda at: abs(widths[at] - width)), True


def _names(header: _Row) -> list[str]:
    if not _is_comment(header):
        return header.words
    first = header.words[0].lstrip("# ")
    return [first, *header.words[1:]] if first else header.words[1:]


def _with_header(table: Table, names: list[str]) -> Table:
    length = len(table.lines)
    columns: dict[str, list[Any]] = {}
    for at, (name, cells) in enumerate(itertools.zip_longest(names, table.columns.values())):
        if name or any(cell is not Cell.EMPTY for cell in cells or ()):
            key = name or numbered(at)
            columns[f"{key}#{at}" if key in columns else key] = cells or [Cell.EMPTY] * length
    return Table(columns, True, table.lines, table.title)


def _is_evidently_one(cells: list[list[Any]]) -> bool:
    """Prose has numbers too."""
    if all(_is_number(cell) or cell is Cell.EMPTY for row in cells for cell in row):
        return True
    is_rectangle = len(cells) > 1 and len(set(map(len, cells))) == 1
    return is_rectangle and any(all(map(_is_number, column)) for column in zip(*cells))


def read_table(text: str, is_declared: bool) -> Table | None:
    """Return None for a text that is no table. One that its suffix declares need not look like one."""
    # Excel's hint is no part of the table. Its line stays, for the others' numbers.
    text = re.sub(r"\Asep=.(?=[\r\n])", "", text.rstrip("\x1a"))
    try:
        separator = max(_SEPARATORS, key=lambda separator: _fit(text[:_SAMPLED_CHARACTERS], separator))
        rows = list(_rows(text, separator))
    except csv.Error:
        return None
    parse = _cell_parser(rows, separator)
    cells = [list(map(parse, row.words)) for row in rows]
    start, has_header = _header_at(rows, cells)
    first = start + has_header
    if first >= len(rows) and not (is_declared and has_header):
        return None
    if not (is_declared or _is_evidently_one(cells[first:])):
        return None
    table = from_lists(cells[first:])
    table.lines = [row.line for row in rows[first:]]
    table.title = "\n".join(" ".join(row.words) for row in rows[:start])
    return _with_header(table, _names(rows[start])) if has_header else table
