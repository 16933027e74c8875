"""A run, read from a folder, an archive or a URL, while its job goes on or after."""

from __future__ import annotations

import copy
import html
import itertools
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from easy_debug.base.errors import DamagedError, EasyDebugError
from easy_debug.base.selection import Selection, name_numbers, name_ranks, selects
from easy_debug.base.text import count
from easy_debug.schema.collectives import Call
from easy_debug.schema.events import RunJoined
from easy_debug.schema.file_names import MERGING_PREFIX, SIDE_FILE
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role, known_phases
from easy_debug.store.runs import collective_log, lost_files
from easy_debug.store.runs.attempts import Attempt, find_attempts
from easy_debug.store.runs.index import COUNT, STEP, Index
from easy_debug.store.runs.listing import describe_run
from easy_debug.store.runs.locate import Location, index_names, local_index_names, local_names, locate
from easy_debug.store.runs.loose_files import loose_folder, loose_indexes
from easy_debug.store.runs.record_view import RecordList, RecordView
from easy_debug.store.runs.table import table
from easy_debug.store.sources import is_safe_name


class Run:
    """One job's folder. Safe to use from several threads."""

    def __init__(self, given: str, location: Location | None, allow_pickle: bool = False):
        self.given, self.location = given, location
        self.path = location.path if location else loose_folder(given)
        self.indexes: list[Index] = []
        self.attempts: list[Attempt] = []
        # What is wrong with each index that cannot be read or is not there.
        self.unreadable: dict[str, str] = {}
        if location is None:
            self._read_as_files(allow_pickle)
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
            raise DamagedError(next(iter(self.unreadable.values())))
        ids = self._ids()
        if len(ids) > 1:
            raise EasyDebugError(
                f"{self.path} mixes the runs {ids[0]} and {ids[1]}. If they are one job, use merge --run-id NAME."
            )

    def _read_as_files(self, allow_pickle: bool) -> None:
        names = local_names(self.path)
        self.unreadable = lost_files.losses(self.path, names, index_names(names))
        if MERGING_PREFIX in self.unreadable:
            raise DamagedError(self.unreadable[MERGING_PREFIX])
        self.indexes = loose_indexes(self.path, allow_pickle)

    def _fetch_indexes(self, location: Location) -> list[str]:
        """Return the names of all of the run's files."""
        sizes = location.files()
        logs = [name for name in sizes if SIDE_FILE.fullmatch(name)]
        wanted = [
            location.prefix + name
            for name in index_names(sizes) + logs
            if is_safe_name(name) and _size(f"{self.local}/{name}") != sizes[name]
        ]
        for name, file in location.source.stream(wanted):
            path = f"{self.local}/{name[len(location.prefix) :]}"
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path + ".new", "wb") as fetched:
                while piece := file.read(8 << 20):
                    fetched.write(piece)
            os.replace(path + ".new", path)
        return list(sizes)

    def update(self) -> int:
        """Take in what a live job has added, and return the number of new records."""
        with self._lock:
            if self.location:
                self._find_indexes(self.location)
            new, known = 0, len(self._arrivals)
            for index in self.indexes:
                index.scan()
                taken = self._taken.get(id(index), 0)
                if len(index.spans) > taken:
                    self._arrivals.append((index, taken, len(index.spans)))
                    self._taken[id(index)] = len(index.spans)
                    new += int(index.spans[taken:, COUNT].sum())
            if len(self._arrivals) > known:
                self._batches.append(len(self._arrivals))
            self.attempts = find_attempts(self.indexes)
            return new

    def _find_indexes(self, location: Location) -> None:
        names = self._fetch_indexes(location) if self._copy else local_names(self.local)
        found = local_index_names(self.local) if self._copy else index_names(names)
        unreadable = {}
        for name in found:
            if name not in self._known:
                folder = location.prefix + name[: name.rfind("/") + 1]
                try:
                    self._known[name] = Index(f"{self.local}/{name}", location.source.place, folder)
                    # Records may outlive their run, and the fetched index must stay as long as they do.
                    weakref.finalize(self._known[name], id, self._copy)
                except DamagedError as error:
                    unreadable[name] = f"{error}. Copy or merge the run again."
        self.unreadable = unreadable | lost_files.losses(self.path, names, found)
        self.indexes = sorted(self._known.values(), key=lambda index: (index.rank, index.header.started))

    def only(self, attempt: int | None) -> Run:
        """Return the run as if it had only this attempt, for judging it as it is now. Without that attempt, itself."""
        chosen = [each for each in self.attempts if each.number == attempt]
        if not chosen:
            return self
        part = copy.copy(self)
        part.attempts, part.indexes = chosen, [index for index in self.indexes if index in chosen[0].indexes]
        return part

    def attempt_at(self, step: int) -> Attempt:
        """Return the attempt that a step is read from: the newest that has it."""
        if len(self.attempts) == 1:
            return self.attempts[0]
        return next((each for each in reversed(self.attempts) if step in each.steps), self.attempts[-1])

    def _ids(self) -> list[str]:
        joined = {event.former: event.run_id for index in self.indexes for event in index.events(RunJoined)}
        return sorted({joined.get(index.header.run_id, index.header.run_id) for index in self.indexes})

    @property
    def id(self) -> str:
        return self._ids()[0]

    @property
    def ranks(self) -> list[int]:
        return sorted({index.rank for index in self.indexes})

    @property
    def world_size(self) -> int:
        """That of the newest attempt: an elastic job may come back with other ranks."""
        return self.attempts[-1].world_size

    @property
    def largest_world_size(self) -> int:
        return max(attempt.world_size for attempt in self.attempts)

    @property
    def hosts(self) -> list[str]:
        return sorted({index.header.host for index in self.indexes if index.header.host is not None})

    def _steps(self, with_extras: bool) -> list[int]:
        steps = np.empty(0, np.int64)
        for index in self.indexes:
            own = index.spans[:, STEP] if with_extras else index.spans[index.spans[:, COUNT] > 0, STEP]
            if not np.array_equal(steps, own):
                steps = np.union1d(steps, own)
        return steps.tolist()

    @property
    def steps(self) -> list[int]:
        """A metric that is summed after the last step does not make another."""
        return self._steps(with_extras=False) or self.steps_with_extras

    @property
    def steps_with_extras(self) -> list[int]:
        return self._steps(with_extras=True)

    @property
    def absent_ranks(self) -> list[int]:
        return self.attempts[-1].absent_ranks

    def newest(self, attempt: int | None = None) -> dict[int, Index]:
        """Return the index of each rank's own process, in the newest attempt or in the one that is given."""
        chosen = [each for each in self.attempts if attempt in (None, each.number)]
        return dict(sorted(chosen[-1].processes.items())) if chosen else {}

    def select(self, steps: Selection | None = None, ranks: Selection | None = None) -> RecordList:
        with self._lock:
            spans: list[tuple[Index, np.ndarray]] = []
            for begin, end in itertools.pairwise([0, *self._batches]):
                batch = [
                    (index, index.spans[row : row + 1])
                    for index, first, last in self._arrivals[begin:end]
                    if selects(ranks, index.rank)
                    for row, step in enumerate(index.spans[first:last, STEP].tolist(), first)
                    if selects(steps, step)
                ]
                spans += sorted(batch, key=lambda span: span[1][0, STEP])
        return RecordList(spans)

    def _logged_calls(self, steps: Selection | None, ranks: Selection | None) -> Iterator[RecordView]:
        payloads: dict[Hashable, list[Leaf]] = {}
        for record, index in self.select(steps, ranks).stored():
            if record.role is Role.COLLECTIVE and record.extra:
                key = index, record.name, record.group, record.number, record.peer, record.tag
                payloads.setdefault(key, []).extend(record.leaves)
        for index in self.indexes:
            for line in collective_log.read_log(index) if selects(ranks, index.rank) else ():
                if isinstance(line, Call) and selects(steps, line.step):
                    leaves = payloads.get((index, line.op, line.group, line.number, line.peer, line.tag), [])
                    yield RecordView.of_call(line, index, leaves)

    def records(
        self, name: Any = None, step: Any = None, rank: Any = None, phase: Any = None
    ) -> Sequence[RecordView]:
        """Return records by step, rank and order of recording. `update` only ever adds to the end."""
        steps, ranks = Selection.of(step), Selection.of(rank)
        selected = self.select(steps, ranks)
        if name is None and phase is None:
            return selected
        phases = [phase] if isinstance(phase, str) else phase
        calls = self._logged_calls(steps, ranks) if phases and Role.COLLECTIVE in phases else ()

        # The extra records of other phases would change what programs of earlier releases find there.
        everything = (
            RecordView(*stored)
            for stored in selected.stored()
            if stored.record.role.traits.extra or not stored.record.extra
        )
        listed = everything if phases else selected
        return [each for each in itertools.chain(listed, calls) if _is_wanted(each.phase, each.name, phases, name)]

    def _by_step(self, steps: Selection | None, ranks: Selection | None) -> Iterator[tuple[Index, list[Record]]]:
        by_step: dict[int, dict[Index, list[np.ndarray]]] = {}
        with self._lock:
            for index in (index for index in self.indexes if selects(ranks, index.rank)):
                for step, span in zip(index.spans[:, STEP].tolist(), index.spans):
                    by_step.setdefault(step, {}).setdefault(index, []).append(span)
        for step in sorted(by_step):
            for index, spans in by_step[step].items() if selects(steps, step) else ():
                yield index, list(index.read_spans(np.array(spans)))

    def to_table(
        self, name: Any = None, step: Any = None, rank: Any = None, phase: Any = None
    ) -> dict[str, np.ndarray]:
        """Return the statistics of each leaf as columns, which `pandas.DataFrame` takes as they are."""
        phases = known_phases([phase] if isinstance(phase, str) else phase)
        writers = self._by_step(Selection.of(step), Selection.of(rank))
        columns = table(writers, lambda record: _is_wanted(record.role.phase, record.name, phases, name))
        # A table with rows missing would pass for whole.
        damage = (message for index in self.indexes for message in index.flaws)
        if message := next(itertools.chain(self.unreadable.values(), damage), None):
            raise DamagedError(message)
        return columns

    def __str__(self) -> str:
        steps = name_numbers("step", self.steps) if self.steps else "no steps"
        return f"{self.path}: {name_ranks(self.ranks)} of {self.largest_world_size}, {steps}, {count(len(self.records()), 'record')}"

    def __repr__(self) -> str:
        return f"<Run {self}>"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(describe_run(self))}</pre>"


def _is_wanted(phase: str, name: str, phases: Collection[str] | None, wanted: Any) -> bool:
    if phases and phase not in phases:
        return False
    return bool(wanted.search(name)) if isinstance(wanted, re.Pattern) else wanted in (None, name)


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
