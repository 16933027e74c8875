"""What a run holds, as text."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from easy_debug.analysis.findings.finding import place
from easy_debug.base.selection import name_numbers, name_ranks
from easy_debug.base.text import byte_size, count, escape, shorten
from easy_debug.store.runs.value_files import stored_size
from easy_debug.tensors.leaves import entry_type

if TYPE_CHECKING:
    from easy_debug.store.runs.recorded import Record
    from easy_debug.store.runs.run import Run


def record_type(record: Record) -> str:
    if "gap" in record.line:
        return "not recorded"
    return entry_type(record.leaves[0]) if len(record.leaves) == 1 else f"{len(record.leaves)} leaves"


def describe_ranks(run: Run) -> list[str]:
    """Return a line for each host, and one for the ranks that are absent."""
    by_host: dict[str, set[int]] = {}
    for index in run.indexes:
        by_host.setdefault(index.header.get("host", "an unknown host"), set()).add(index.rank)
    lines = [f"{name_ranks(ranks)} of {run.world_size} on {host}" for host, ranks in by_host.items()]
    if len(lines) > 4:
        lines = [f"{name_ranks(run.ranks)} of {run.world_size} on {len(lines)} hosts"]
    return lines + ([f"absent: {name_ranks(run.absent_ranks)}"] if run.absent_ranks else [])


@dataclass
class _Row:
    what: str
    records: int = 0
    size: int = 0
    steps: set[int] = field(default_factory=set)


def describe_run(run: Run, most: int | None = 25) -> str:
    rows: dict[str, _Row] = {}
    without = 0
    files: set[tuple[str, int]] = set()
    for record in run.records():
        row = rows.setdefault(place(record.phase, record.name), _Row(record_type(record)))
        row.records += 1
        row.steps.add(record.step)
        if "dropped" in record.line or record.index.dropped.get(record.step, -1) > record.line["seq"]:
            without += 1
            continue
        row.size += record.line.get("size", 0)
        for entry in record.leaves:
            if "file" in entry and (entry["file"], entry["offset"]) not in files:
                files.add((entry["file"], entry["offset"]))
                row.size += stored_size(entry)
    lines = [f"run {run.path}", *(f"  {line}" for line in describe_ranks(run))]
    total = f"{count(sum(row.records for row in rows.values()), 'record')}, {byte_size(sum(r.size for r in rows.values()))}"
    lines.append(f"  {name_numbers('step', run.steps)}, {total}" if rows else "  no records")
    if attempts := max(index.attempt for index in run.indexes):
        lines.append(f"  {attempts + 1} attempts")
    if without:
        lines.append(f"  values dropped to save disk: {count(without, 'record')}")
    if running := [rank for rank, index in run.newest().items() if not index.ended]:
        lines.append(f"  still running, or killed: {name_ranks(running)}")
    lines += [
        f"  {message}" for message in [*run.unreadable.values(), *(m for i in run.indexes for m in i.damage)]
    ]
    shown = [(shorten(escape(name), 60), row) for name, row in list(rows.items())[:most]]
    width, what = (
        max((len(text) for text in texts), default=0)
        for texts in ((n for n, _ in shown), (r.what for _, r in shown))
    )
    lines += [""] if shown else []
    for name, row in shown:
        lines.append(
            f"  {name:{width}}  {row.what:{what}}  {row.records:>6,} x  {byte_size(row.size):>9}  "
            + name_numbers("step", row.steps)
        )
    if len(rows) > len(shown):
        lines.append(f"  {len(rows) - len(shown):,} more names (--detailed lists them)")
    return "\n".join(map(escape, lines))
