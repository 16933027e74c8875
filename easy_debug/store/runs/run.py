"""A run, read from a folder, an archive or a URL, while its job goes on or after."""

from __future__ import annotations

import html
import os
import re
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any, overload

import numpy as np

from easy_debug.base.errors import DamagedError, EasyDebugError
from easy_debug.base.selection import Selection, name_numbers, name_ranks, selects
from easy_debug.base.text import count
from easy_debug.store.runs import collective_log
from easy_debug.store.runs.index import COUNT, START, STEP, STOP, Index
from easy_debug.store.runs.locate import Location, index_names, local_index_names, locate
from easy_debug.store.runs.loose_files import LooseIndex, loose_folder, loose_indexes
from easy_debug.store.runs.recorded import Record
from easy_debug.store.sources import is_safe_name

# Index bytes held at once. Reading many steps at a time keeps file opens rare.
_WINDOW = 48 << 20
Lines = list[dict[str, Any]]


class RecordList(Sequence[Record]):
    """Records that are parsed when they are asked for."""

    def __init__(self, spans: list[tuple[Index, np.ndarray]]):
        self._spans = spans
        self._stops = np.cumsum([span[0, COUNT] for _, span in spans], dtype=np.int64)

    def __len__(self) -> int:
        return int(self._stops[-1]) if self._spans else 0

    def __iter__(self) -> Iterator[Record]:
        return (Record(line, index) for index, span in self._spans for line in index.read_spans(span))

    @overload
    def __getitem__(self, which: int) -> Record: ...
    @overload
    def __getitem__(self, which: slice) -> list[Record]: ...
    def __getitem__(self, which: int | slice) -> Record | list[Record]:
        if not isinstance(which, slice):
            position = range(len(self))[which]
            return self[position : position + 1][0]
        positions = range(len(self))[which]
        if not positions:
            return []
        first, last = np.searchsorted(self._stops, sorted((positions[0], positions[-1])), side="right")
        records, start = list(RecordList(self._spans[first : last + 1])), self._stops[first - 1] if first else 0
        if len(records) != self._stops[last] - start:
            raise DamagedError(next(message for index, _ in self._spans for message in index.damage))
        return [records[position - start] for position in positions]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and [r.line for r in self] == [getattr(r, "line", r) for r in other]

    def __repr__(self) -> str:
        return f"<{count(len(self), 'record')}>"


class Run:
    """One job's folder. Safe to use from several threads."""

    def __init__(self, given: str, location: Location | None, allow_pickle: bool = False):
        self.given, self.location = given, location
        self.path = location.path if location else loose_folder(given)
        self.indexes: list[Index] = [] if location else loose_indexes(self.path, allow_pickle)
        self.unreadable: dict[str, str] = {}
        self._known: dict[str, Index] = {}
        self._arrivals: list[tuple[Index, int, int]] = []
        self._batches: list[int] = []
        self._taken: dict[int, int] = {}
        self._lock = threading.RLock()
        self._copy = tempfile.TemporaryDirectory() if location and not location.is_local else None
        # Where the indexes and logs are on this machine.
        self.local = self._copy.name if self._copy else self.path
        self.update()
        if not self.indexes:
            raise DamagedError(f"{next(iter(self.unreadable.values()))}. Copy it again.")
        ids = sorted({index.header["run_id"] for index in self.indexes})
        if len(ids) > 1:
            raise EasyDebugError(
                f"{self.path} mixes the runs {ids[0]} and {ids[1]}. If they are one job, use merge --run-id NAME."
            )

    def _fetch_indexes(self, location: Location) -> None:
        sizes = location.files()
        logs = [name for name in sizes if collective_log.SIDE_FILE.fullmatch(name)]
        wanted = [
            location.prefix + name
            for name in index_names(sizes) + logs
            if is_safe_name(name) and _size(f"{self.local}/{name}") != sizes[name]
        ]
        for name, file in location.source.stream(wanted):
            path = f"{self.local}/{name[len(location.prefix) :]}"
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path + ".new", "wb") as copy:
                while piece := file.read(8 << 20):
                    copy.write(piece)
            os.replace(path + ".new", path)

    def update(self) -> int:
        """Take in what a live job has added, and return the number of new records."""
        with self._lock:
            if self.location:
                self._find_indexes(self.location)
            new = 0
            for index in self.indexes:
                index.scan()
                taken = self._taken.get(id(index), 0)
                if len(index.spans) > taken:
                    self._arrivals.append((index, taken, len(index.spans)))
                    self._taken[id(index)] = len(index.spans)
                    new += int(index.spans[taken:, COUNT].sum())
            if new:
                self._batches.append(len(self._arrivals))
            return new

    def _find_indexes(self, location: Location) -> None:
        if self._copy:
            self._fetch_indexes(location)
        for name in local_index_names(self.local):
            if name not in self._known:
                folder = location.prefix + name[: name.rfind("/") + 1]
                try:
                    self._known[name] = Index(f"{self.local}/{name}", location.source.place, folder)
                    self.unreadable.pop(name, None)
                except DamagedError as error:
                    self.unreadable[name] = str(error)
        indexes = sorted(self._known.values(), key=lambda index: (index.rank, index.header["started"]))
        attempts: dict[int, int] = {}
        for index in indexes:
            if index.worker is None:
                attempts[index.rank] = attempts.get(index.rank, -1) + 1
            index.attempt = attempts.get(index.rank, 0)
        self.indexes = indexes

    @property
    def id(self) -> str:
        return self.indexes[0].header["run_id"]

    @property
    def ranks(self) -> list[int]:
        return sorted({index.rank for index in self.indexes})

    @property
    def world_size(self) -> int:
        """That of the newest attempt: an elastic job may come back with other ranks."""
        sized = [index for index in self.indexes if index.world_size]
        if not sized:
            return self.ranks[-1] + 1
        return max(sized, key=lambda index: (index.attempt, index.header["started"])).world_size or 1

    @property
    def hosts(self) -> list[str]:
        return sorted({index.header["host"] for index in self.indexes if "host" in index.header})

    @property
    def steps(self) -> list[int]:
        steps = np.empty(0, np.int64)
        for index in self.indexes:
            if not np.array_equal(steps, index.spans[:, STEP]):
                steps = np.union1d(steps, index.spans[:, STEP])
        return steps.tolist()

    @property
    def absent_ranks(self) -> list[int]:
        return sorted(set(range(self.world_size)) - set(self.ranks))

    def newest(self) -> dict[int, Index]:
        """Return the index of each rank's own process, in its newest attempt."""
        return {index.rank: index for index in self.indexes if index.worker is None}

    def records(self, name: Any = None, step: Any = None, rank: Any = None, phase: Any = None) -> Sequence[Record]:
        """Return records by step, rank and order of recording. `update` only ever adds to the end."""
        steps, ranks = Selection.of(step), Selection.of(rank)
        with self._lock:
            spans: list[tuple[Index, np.ndarray]] = []
            for begin, end in zip([0, *self._batches], self._batches):
                batch = [
                    (index, index.spans[row : row + 1])
                    for index, first, last in self._arrivals[begin:end]
                    if selects(ranks, index.rank)
                    for row, at in enumerate(index.spans[first:last, STEP].tolist(), first)
                    if selects(steps, at)
                ]
                spans += sorted(batch, key=lambda span: span[1][0, STEP])
        records: Any = RecordList(spans)
        if name is None and phase is None:
            return records
        phases = [phase] if isinstance(phase, str) else phase
        if phases and "collective" in phases:
            logged = (Record(line, index) for index in self.indexes for line in collective_log.as_lines(index))
            records = [*records, *(r for r in logged if selects(steps, r.step) and selects(ranks, r.rank))]
        wanted = name.search if isinstance(name, re.Pattern) else lambda text: name is None or text == name
        return [record for record in records if wanted(record.name) and (not phases or record.phase in phases)]

    def __str__(self) -> str:
        steps = name_numbers("step", self.steps) if self.steps else "no steps"
        return f"{self.path}: {name_ranks(self.ranks)} of {self.world_size}, {steps}, {count(len(self.records()), 'record')}"

    def __repr__(self) -> str:
        return f"<Run {self}>"

    def _repr_html_(self) -> str:
        from easy_debug.store.runs.listing import describe_run

        return f"<pre>{html.escape(describe_run(self))}</pre>"


def _size(path: str) -> int | None:
    return os.path.getsize(path) if os.path.exists(path) else None


def open_run(path: str | os.PathLike[str] | Run, *, allow_pickle: bool = False) -> Run:
    """Open a run. An experiment's folder stands for its newest run."""
    if isinstance(path, Run):
        return path
    given = os.fspath(path)
    try:
        return Run(given, locate(given), allow_pickle)
    except PermissionError as error:
        raise EasyDebugError(f"{error.filename}: permission denied. Ask for read access.") from None


class StepReader:
    """Gives the records of one step at a time, for steps asked for in rising order."""

    def __init__(self, run: Run, steps: Sequence[int], ranks: Selection | None = None, attempt: int | None = None):
        self._indexes = [
            index for index in run.indexes if selects(ranks, index.rank) and attempt in (None, index.attempt)
        ]
        self._steps = np.array(steps, np.int64)
        sizes = np.zeros(len(steps))
        for index in self._indexes:
            spans = index.spans[np.isin(index.spans[:, STEP], self._steps)]
            np.add.at(sizes, np.searchsorted(self._steps, spans[:, STEP]), spans[:, STOP] - spans[:, START] + 200)
        self._ends = np.cumsum(sizes)
        self._window: dict[int, list[tuple[Index, Any]]] = {}
        self._until: int | None = None
        last = {index.rank: index.attempt for index in self._indexes}
        self._restarted = any(last.values())
        self._in_lockstep = len(set(last.values())) == 1
        # Steps that an older attempt recorded too.
        self.repeated: list[int] = []

    def _fill(self, step: int) -> None:
        first = int(np.searchsorted(self._steps, step))
        budget = (self._ends[first - 1] if first else 0) + _WINDOW
        steps = self._steps[first : max(int(np.searchsorted(self._ends, budget)), first + 1)]
        self._until = int(steps[-1])
        self._window = {at: [] for at in steps.tolist()}
        for index in self._indexes:
            spans = index.spans[np.isin(index.spans[:, STEP], steps)]
            if not len(spans):
                continue
            start, stop = int(spans[0, START]), int(spans[-1, STOP])
            by_step: dict[int, Any] = {}
            if len(steps) == 1 or isinstance(index, LooseIndex) or stop - start > 2 * _WINDOW:
                by_step = {at: spans[spans[:, STEP] == at] for at in set(spans[:, STEP].tolist())}
            else:
                data = index.read_bytes(start, stop)
                for at, begin, end, _ in spans.tolist():
                    by_step.setdefault(at, []).append(data[begin - start : end - start])
            for at, parts in by_step.items():
                self._window[at].append((index, parts))

    def read(self, step: int) -> Iterator[tuple[Index, Lines]]:
        """Yield each writer's lines, of the newest attempt that has the step."""
        if self._until is None or step > self._until:
            self._fill(step)
        found = self._window.pop(step, [])
        if self._restarted and found:
            newest = {index.rank: index.attempt for index, _ in found}
            if self._in_lockstep:
                # Or a rank that died early in the last attempt would be compared from the one before.
                newest = dict.fromkeys(newest, max(newest.values()))
            current = [(index, parts) for index, parts in found if index.attempt == newest[index.rank]]
            if len(current) < len(found):
                self.repeated.append(step)
            found = current
        for index, parts in found:
            yield (
                index,
                index.parse_records(b"".join(parts)) if type(parts) is list else list(index.read_spans(parts)),
            )
