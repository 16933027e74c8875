"""Whether a run is all there: its ranks, their ends, and its files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from easy_debug.analysis.findings.finding import Outcome, place
from easy_debug.analysis.measuring.executors import Mapper
from easy_debug.base.errors import DamagedError, EasyDebugError, NoValueError
from easy_debug.base.selection import Selection, name_numbers, name_ranks, selects
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.recorded import Record
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.value_files import ValueFile, stored_size
from easy_debug.tensors import fingerprint
from easy_debug.tensors.leaves import Entry


def _verify(work: tuple[ValueFile, list[Entry]]) -> str | None:
    file, entries = work
    try:
        file.check(file.read()[0], entries)
    except NoValueError:
        return None
    except EasyDebugError as error:
        return str(error)
    return None


class Files:
    """Equal digests in the index stand for equal files only while nothing has touched the files."""

    def __init__(self, run: Run, every_byte: bool = False):
        self._every_byte = every_byte
        location = run.location
        self._sizes = None if location is None or location.is_local else location.source.files()
        # An archive is at hand, and unlike a folder has no dates that we set.
        self._packed = location is not None and os.path.isfile(location.source.place)
        self._suspects: list[tuple[ValueFile, list[Entry]]] = []
        self._damage: list[str] = []

    def _is_untouched(self, index: Index, name: str, size: int, whole: bool) -> bool:
        if self._every_byte or self._packed:
            return False
        if self._sizes is not None:
            found = self._sizes.get(index.folder + name, -1)
        else:
            try:
                stat = os.stat(f"{index.place}/{index.folder}{name}")
            except (OSError, ValueError):
                return False
            found = stat.st_size if stat.st_mtime <= index.sealed else -1
        return found == size if whole else found >= size

    def take(self, index: Index, lines: Iterable[dict[str, Any]]) -> None:
        packs: dict[str, list[Any]] = {}
        for line in lines:
            if "file" in line:
                if not self._is_untouched(index, line["file"], line["size"], True):
                    self._suspect(Record(line, index), line["leaves"])
            elif "level" not in line:
                for entry in line["leaves"]:
                    if "file" in entry:
                        packs.setdefault(entry["file"], [line]).append(entry)
            elif self._every_byte:
                self._check_sketches(index, line)
        for name, (line, *entries) in packs.items():
            last = max(entries, key=lambda entry: entry["offset"])
            if not self._is_untouched(index, name, last["offset"] + stored_size(last), False):
                self._suspect(Record(line, index), entries)

    def _suspect(self, record: Record, entries: list[Entry]) -> None:
        if file := record.value_file(entries[0] if entries else None):
            self._suspects.append((file, entries))

    def _check_sketches(self, index: Index, line: dict[str, Any]) -> None:
        try:
            for entry in line["leaves"]:
                if "sketch" in entry:
                    fingerprint.decode_sketch(entry)
        except DamagedError as error:
            self._damage.append(f"{index.name} is damaged: {error}")

    def settle(self, outcome: Outcome, run_tasks: Mapper) -> set[str]:
        """Verify the files that may have changed. Return the paths of those that are damaged."""
        suspects, self._suspects = self._suspects, []
        damaged = {work[0].path: found for work, found in zip(suspects, run_tasks(_verify, suspects)) if found}
        for message in [*self._damage, *damaged.values()]:
            outcome.cannot_judge(message)
        self._damage = []
        return set(damaged)


def report_index_damage(run: Run, outcome: Outcome) -> None:
    for message in run.unreadable.values():
        outcome.cannot_judge(message)
    for index in run.indexes:
        for message in index.damage:
            outcome.cannot_judge(message)
        if index.lost_lines:
            outcome.cannot_judge(f"{index.name} is damaged: it lacks {index.lost_lines:,} of its lines")
        for event in index.events:
            if event["event"] == "note":
                outcome.warn(event["text"])


def is_damaged(index: Index) -> bool:
    return bool(index.damage or index.lost_lines)


def expected_ranks(run: Run, ranks: Selection | None) -> set[int]:
    """Return the ranks that should have recorded, as far as the run's own filters tell."""
    index = run.indexes[0]
    filters = [
        ranks,
        index.filter("ranks"),
        *(Selection.of(e.get("ranks")) for e in index.events if e["event"] == "watch"),
    ]
    return {rank for rank in range(run.world_size) if all(selects(its, rank) for its in filters)}


def stopped_at(run: Run) -> dict[int, int]:
    """Return the last step of each rank that is still running, was killed, or ended on an exception."""
    return {
        rank: int(index.spans[:, 0].max()) if len(index.spans) else -(2**63)
        for rank, index in run.newest().items()
        if not index.ended or "exception" in (index.end or ())
    }


def last_act(index: Index) -> str:
    line = index.last_record()
    if line is None:
        return "nothing"
    source = f", {line['source']}" if line.get("source") else ""
    return f"{place(line['phase'], line['name'])} at step {line['step']}{source}"


def unclean_ends(run: Run, ranks: Selection | None = None) -> list[str]:
    """Return a line for each group of ranks that did not end cleanly in the same way, the first failure first."""
    groups: dict[str, list[int]] = {}
    indexes = [index for rank, index in run.newest().items() if selects(ranks, rank)]
    for index in sorted(indexes, key=lambda index: (index.end or {}).get("time", float("inf"))):
        end = index.end or {}
        if "exception" in end:
            how = f"ended on {end['exception']} at {end.get('source')}; last recorded: {last_act(index)}"
        elif not index.ended:
            how = f"did not end cleanly (still running, or killed); last recorded: {last_act(index)}"
        else:
            continue
        groups.setdefault(how, []).append(index.rank)
    return [f"{name_ranks(its)} {how}" for how, its in groups.items()]


def describe_choice(run: Run, role: str = "run") -> list[str]:
    """Say which run an experiment's folder stood for."""
    same = os.path.normpath(run.given) == os.path.normpath(run.path)
    return [] if same else [f"{role}: {run.path}, the newest there"]


def describe_attempts(run: Run, repeated: list[int]) -> list[str]:
    if not repeated:
        return []
    steps = name_numbers("step", repeated)
    return [
        f"{run.path} was restarted, and recorded {steps} again; the newest attempt is compared (--attempt picks one)"
    ]


def code_at(index: Index, source: str | None) -> str | None:
    """Return the text of a source line, as the job saw it."""
    return next(
        (event["code"] for event in index.events if event["event"] == "source" and event["source"] == source), None
    )
