"""What a run holds, as `ls` and a notebook show it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from easy_debug.base.selection import name_numbers, name_ranks
from easy_debug.base.text import byte_size, count, escape, shorten
from easy_debug.schema.record import Record
from easy_debug.schema.roles import place
from easy_debug.store.runs.read_values import stored_size

if TYPE_CHECKING:
    from easy_debug.store.runs.run import Run

_MOST_HOSTS = 4


def record_type(record: Record) -> str:
    if record.gap is not None:
        return "not recorded"
    return record.leaves[0].type_name if len(record.leaves) == 1 else f"{len(record.leaves)} leaves"


def describe_ranks(run: Run) -> list[str]:
    """Return a line for each host, and one for the ranks that are absent."""
    by_host: dict[str, set[int]] = {}
    for index in run.indexes:
        by_host.setdefault(index.header.host or "an unknown host", set()).add(index.rank)
    lines = [f"{name_ranks(ranks)} of {run.largest_world_size} on {host}" for host, ranks in by_host.items()]
    if len(lines) > _MOST_HOSTS:
        lines = [f"{name_ranks(run.ranks)} of {run.largest_world_size} on {len(lines)} hosts"]
    if run.absent_ranks:
        lines.append(f"absent: {name_ranks(run.absent_ranks)}")
    return lines


@dataclass
class _Row:
    type_name: str
    records: int = 0
    dropped: int = 0
    size: int = 0
    steps: set[int] = field(default_factory=set)


def _rows(run: Run) -> dict[str, _Row]:
    rows: dict[str, _Row] = {}
    # Equal tensors are stored once.
    counted: set[tuple[str, int | None]] = set()
    for record, index in run.select().stored():
        row = rows.setdefault(place(record.role, record.name), _Row(record_type(record)))
        row.records += 1
        row.steps.add(record.step)
        if record.dropped is not None or index.was_dropped(record):
            row.dropped += 1
            continue
        row.size += record.size or 0
        for leaf in record.leaves:
            if leaf.file and (leaf.file, leaf.offset) not in counted:
                counted.add((leaf.file, leaf.offset))
                row.size += stored_size(leaf)
    return rows


def _overview(run: Run, rows: list[_Row]) -> Iterator[str]:
    yield from describe_ranks(run)
    if rows:
        records, size = sum(row.records for row in rows), sum(row.size for row in rows)
        yield f"{name_numbers('step', run.steps)}, {count(records, 'record')}, {byte_size(size)}"
    else:
        yield "no records"
    if len(sizes := [str(attempt.world_size) for attempt in run.attempts]) > 1:
        yield f"{len(sizes)} attempts" + (f", of {', '.join(sizes)} ranks" if len(set(sizes)) > 1 else "")
    if dropped := sum(row.dropped for row in rows):
        yield f"values dropped to save disk: {count(dropped, 'record')}"
    if running := [rank for rank, index in run.newest().items() if not index.ended]:
        yield f"still running, or killed: {name_ranks(running)}"
    yield from run.unreadable.values()
    for index in run.indexes:
        yield from index.flaws


def _table(rows: dict[str, _Row], most: int | None) -> Iterator[str]:
    shown = [(shorten(escape(name), 60), row) for name, row in list(rows.items())[:most]]
    name_width = max(len(name) for name, _ in shown)
    type_width = max(len(row.type_name) for _, row in shown)
    for name, row in shown:
        amounts = f"{row.records:>6,} x  {byte_size(row.size):>9}"
        yield f"{name:{name_width}}  {row.type_name:{type_width}}  {amounts}  {name_numbers('step', row.steps)}"
    if len(rows) > len(shown):
        yield f"{len(rows) - len(shown):,} more names (--detailed lists them)"


def describe_run(run: Run, most: int | None = 25) -> str:
    rows = _rows(run)
    lines = [f"run {run.path}", *(f"  {line}" for line in _overview(run, list(rows.values())))]
    if rows:
        lines += ["", *(f"  {line}" for line in _table(rows, most))]
    return "\n".join(map(escape, lines))
