"""This process's part of one run: its writer, its recorder and its mirrors."""

from __future__ import annotations

import itertools
import linecache
import os
import socket
import weakref
from collections import Counter
from collections.abc import Hashable
from types import FrameType
from typing import TYPE_CHECKING

from msgspec import structs

from easy_debug.base.interruptions import tolerate
from easy_debug.base.listeners import Listeners
from easy_debug.base.selection import selects
from easy_debug.capture.recording import environment, launch
from easy_debug.capture.recording.recorder import Recorder
from easy_debug.capture.recording.schedule import Schedule
from easy_debug.config import Settings
from easy_debug.ranks.identity import Identity
from easy_debug.ranks.job import job
from easy_debug.schema.events import Environment, Event, FiltersChanged, SettingsInForce, SourceText, WorldSize
from easy_debug.schema.file_names import rank_folder
from easy_debug.schema.header import Header, NumericSettings, RecordingFilters
from easy_debug.schema.record import Record, SourceLine
from easy_debug.store.runs.writer import Writer
from easy_debug.store.transfer.mirror import Mirror

if TYPE_CHECKING:
    from easy_debug.capture.recording.step_norms import StepNorms

_LONGEST_SOURCE_TEXT, _MOST_SAID_ONCE = 200, 10_000


def wants(settings: Settings, me: Identity, step: int) -> bool:
    return selects(settings.ranks, me.rank) and selects(settings.steps, step)


def _filters(settings: Settings) -> RecordingFilters:
    ranks, steps = (chosen.text if chosen else None for chosen in (settings.ranks, settings.steps))
    include, exclude = (pattern.pattern if pattern else None for pattern in (settings.include, settings.exclude))
    return RecordingFilters(ranks, steps, include, exclude)


def _destination(settings: Settings, me: Identity, run_id: str) -> Hashable:
    """Return what decides the folder and the writer."""
    return run_id, me.rank, me.worker, me.world_size == 1, settings.root, settings.path, settings.mirror


def line_text(path: str, line: int) -> str:
    return linecache.getline(path, line).strip()[:_LONGEST_SOURCE_TEXT]


class Session:
    def __init__(self, settings: Settings, me: Identity, run_id: str):
        self.settings, self.me, self.run_id = settings, me, run_id
        self.run_folder = job.run_folder(settings, run_id)
        inner = "" if me.world_size == 1 else f"/{rank_folder(me.rank)}"
        header = Header(
            run_id=run_id,
            rank=me.rank,
            world_size=me.world_size,
            worker=me.worker,
            host=socket.gethostname(),
            pid=os.getpid(),
            versions=environment.versions(),
            settings=environment.numeric_settings(),
            filters=_filters(settings),
        )
        self.writer = Writer(self.run_folder + inner, header)
        self.writer.max_bytes, self.writer.keep_steps = settings.max_bytes, settings.keep_steps
        self.recorder = Recorder(self.writer, settings)
        urls = [f"{url.rstrip('/')}/{settings.path}/{run_id}{inner}" for url in settings.mirror]
        self.mirrors = [Mirror(url, self.writer) for url in urls]
        self.schedule = Schedule()
        self._norms: StepNorms | None = None
        # Whether a step has gone wrong, and was written whole.
        self.has_kept_step = False
        # Called before the end is marked, with the exception that ends the job, if any.
        self.finishing = Listeners()
        self._sources: dict[tuple[str, int], SourceLine] = {}
        self._labels: Counter[str] = Counter()
        self._said: set[Hashable] = set()
        self._settings_numbers: dict[NumericSettings, int] = {}
        self._packages: dict[str, str] | None = None
        # Each optimizer's number, in the order in which they first stepped.
        self.optimizers: weakref.WeakKeyDictionary[object, int] = weakref.WeakKeyDictionary()
        self.optimizer_numbers = itertools.count()

    def continues(self, settings: Settings, me: Identity, run_id: str) -> bool:
        """Take on new settings or a world size, unless they call for another writer."""
        if _destination(settings, me, run_id) != _destination(self.settings, self.me, self.run_id):
            return False
        if me.world_size != self.me.world_size:
            self.writer.event(WorldSize(me.world_size))
        if _filters(settings) != _filters(self.settings):
            self.writer.event(FiltersChanged(*structs.astuple(_filters(settings))))
        self.settings = self.recorder.settings = settings
        self.me = me
        self.writer.max_bytes, self.writer.keep_steps = settings.max_bytes, settings.keep_steps
        return True

    @property
    def norms(self) -> StepNorms:
        if self._norms is None:
            from easy_debug.capture.recording.step_norms import StepNorms

            self._norms = StepNorms(self.recorder)
        return self._norms

    def hand_in_norms(self) -> None:
        if self._norms is not None:
            self._norms.hand_in()

    def source(self, frame: FrameType | None) -> SourceLine:
        return SourceLine() if frame is None else self.source_at(frame.f_code.co_filename, frame.f_lineno)

    def source_at(self, path: str, line: int) -> SourceLine:
        """The first time that a line is named, the run also gets its whole path and its text."""
        source = self._sources.get((path, line))
        if source is None:
            label = f"{os.path.basename(path)}:{line}"
            source = SourceLine(label, self._labels[label])
            self.recorder.event(SourceText(label, path, line_text(path, line), source.variant))
            self._sources[path, line] = source
            self._labels[label] += 1
        return source

    def stamp(self, record: Record, autocast: str | None = None) -> None:
        """Give a record the settings of torch as they are now. A compiled graph has its autocast built in."""
        settings = environment.numeric_settings()
        if autocast:
            settings = structs.replace(settings, autocast=autocast)
        if settings not in self._settings_numbers:
            self.tell_launch()
            self._settings_numbers[settings] = len(self._settings_numbers) + 1
            self.recorder.event(SettingsInForce(len(self._settings_numbers), settings))
        record.settings, record.arithmetic = self._settings_numbers[settings], settings.autocast

    def tell_launch(self) -> None:
        """Not in the header, which is written before the script has imported all that it uses."""
        packages = launch.packages()
        if self._packages is None:
            self.recorder.event(Environment(packages, launch.command(), launch.variables()))
        elif new := {name: version for name, version in packages.items() if name not in self._packages}:
            self.recorder.event(Environment(new))
        self._packages = packages

    def say_once(self, event: Event, key: str | None = None) -> None:
        key = key or repr(event)
        if key not in self._said and len(self._said) < _MOST_SAID_ONCE:
            self._said.add(key)
            self.recorder.event(event)

    def finish(self, error: BaseException | None) -> None:
        """Write what is held back, and end our threads. Recording may still go on afterwards."""
        try:
            self.hand_in_norms()
            self.recorder.queue.stop()
        finally:
            self.finishing.call(error)

    def close(self) -> None:
        with tolerate(OSError):
            self.finish(None)
        with tolerate(OSError):
            self.writer.close()
        for mirror in self.mirrors:
            mirror.stop()
