"""Appends one process's records to a run. A value is written first, and its index line second."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from easy_debug.base.interruptions import is_interruption, tolerate
from easy_debug.schema import codec, file_names
from easy_debug.schema.events import End, Event, Thinned, ValuesDropped
from easy_debug.schema.header import FORMAT, VERSION, Header
from easy_debug.schema.record import Record
from easy_debug.schema.roles import PASS_ROLES, Role
from easy_debug.store.runs import detail
from easy_debug.store.runs.budget import Budget, NoRoomError
from easy_debug.store.runs.keep_steps import KeptSteps

_UNSAFE = re.compile(r"[^\w.-]+|\.{2,}")
_LONGEST_NAME = 150
_WRITE_PIECE = 1 << 30


def write_all(descriptor: int, parts: Sequence[Any]) -> None:
    for part in parts:
        done = os.write(descriptor, part) if len(part) < _WRITE_PIECE else 0
        while done < len(part):
            done += os.write(descriptor, memoryview(part)[done : done + _WRITE_PIECE])


class Writer:
    def __init__(self, folder: str, header: Header):
        os.makedirs(folder, exist_ok=True)
        self.folder = folder
        self.id = os.urandom(6).hex()
        self.index_name = file_names.index_name(self.id)
        self.budget = Budget(folder)
        self.max_bytes: int | None = None
        self.keep_steps: int | None = None
        # Each is called with the name of a file that has been written or has grown.
        self.listeners: list[Callable[[str], None]] = []
        self.ended = False
        self.lines_written = 0
        # The step of the last record.
        self.step: int | None = None
        # The number and the size of the last segment of the log of collectives.
        self.log_position: tuple[int, int] | None = None
        self._lock = threading.RLock()
        self._uuids = itertools.count(int.from_bytes(os.urandom(3), "little"))
        self._calls: dict[tuple[Role, str], int] = {}
        self._kept, self._detail = KeptSteps(), detail.DetailFiles(self.id)
        # The name and descriptor of the file that watchers' tensors go to.
        self._pack: tuple[str, int] | None = None

        header.format, header.version, header.writer, header.started = FORMAT, VERSION, self.id, self._start_time()
        data = codec.encode_index_line(header)
        self.put(self.index_name, [data])
        self._index_path = os.path.join(folder, self.index_name)
        self._index = os.open(self._index_path, os.O_WRONLY | os.O_APPEND)
        self.index_size = len(data)

    @property
    def is_busy(self) -> bool:
        return self._lock._is_owned()  # type: ignore[attr-defined]

    def has_vanished(self) -> bool:
        """Whether the index was deleted or moved. Writing to it would go on succeeding."""
        return not os.access(self._index_path, os.F_OK)

    def moved_to(self, folder: str) -> None:
        self.folder = self.budget.folder = folder
        self._index_path = os.path.join(folder, self.index_name)

    def _start_time(self) -> float:
        """Return now, or later than the attempts that are already here, whatever the clock did since."""
        latest = 0.0
        for name in filter(file_names.INDEX_NAME.fullmatch, os.listdir(self.folder)):
            with (
                tolerate(OSError, ValueError, codec.NewerFormatError),
                open(f"{self.folder}/{name}", "rb") as file,
            ):
                latest = max(latest, codec.decode_header(file.readline()).started)
        return max(time.time(), latest + 0.001)

    def put(self, name: str, parts: Sequence[Any]) -> None:
        """Write a whole file, or nothing."""
        path = f"{self.folder}/{name}"
        temporary = f"{self.folder}/.{name}{file_names.TEMPORARY}"
        descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            try:
                write_all(descriptor, parts)
            finally:
                os.close(descriptor)
            os.rename(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(temporary)
            raise
        self.changed(name)

    def changed(self, name: str) -> None:
        for listener in self.listeners:
            listener(name)

    def look_for_room(self, step: int, size: int) -> None:
        """Raise NoRoomError unless values of this size could be written."""
        try:
            self.budget.look_for(size, self.max_bytes)
        except NoRoomError:
            if not self.keep_steps:
                raise
            with self._lock:
                self._reach(step)
            self.budget.look_for(size, self.max_bytes)

    def _claim(self, step: int, name: str, size: int) -> None:
        with self._lock:
            self._reach(step)
            self.budget.take(size, self.max_bytes)
            if self.keep_steps:
                self._kept.add(step, name, size)

    def _reach(self, step: int) -> None:
        """Drop the values of the steps that `keep_steps` no longer covers."""
        if not self.keep_steps:
            return
        for oldest, files in self._kept.reach(step, self.keep_steps):
            # Said before it is done, so that a kill in between does not look like damage.
            self.event(ValuesDropped(oldest))
            for name, size in files.items():
                self._delete(name)
                self.budget.give_back(size)

    def write_value(self, step: int, label: str, suffix: str, parts: Sequence[Any]) -> tuple[str, int]:
        """Write one dumped value as a file of its own. Return its name and size."""
        label = _UNSAFE.sub("_", label)
        if len(label) > _LONGEST_NAME // 4:
            label = label.encode()[:_LONGEST_NAME].decode(errors="ignore")
        name = file_names.dump_name(step, label, next(self._uuids) * 0x9E3779 % 0x1000000, suffix)
        size = sum(map(len, parts))
        self._claim(step, name, size)
        self.put(name, [b"".join(parts)] if size < 1 << 16 else parts)
        return name, size

    def pack_value(self, step: int, data: Any) -> tuple[str, int]:
        """Append raw bytes to the step's file. Return its name and their offset."""
        name = file_names.pack_name(self.id, step)
        with self._lock:
            padding = -len(data) % 16
            self._claim(step, name, len(data) + padding)
            return name, self._extend(name, [data, bytes(padding)] if padding else [data])

    def _extend(self, name: str, parts: Sequence[Any]) -> int:
        """Append all of the parts or none. Return where they begin."""
        if self._pack is None or self._pack[0] != name:
            self._close_pack()
            self._pack = name, os.open(f"{self.folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        offset = os.lseek(self._pack[1], 0, os.SEEK_END)
        try:
            write_all(self._pack[1], parts)
        except BaseException:
            os.ftruncate(self._pack[1], offset)
            raise
        self.changed(name)
        return offset

    def _delete(self, name: str) -> None:
        if self._pack and self._pack[0] == name:
            self._close_pack()
        with tolerate(OSError):
            os.unlink(f"{self.folder}/{name}")

    @property
    def detail_step(self) -> int | None:
        """That of the records that wait for `write_detail`."""
        return self._detail.step if self._detail.lines else None

    def write_detail(self) -> None:
        """Write the records that were given as passing, and a line that points to them."""
        with self._lock:
            if not self._detail.lines:
                return
            name, data, too_old = self._detail.next_part()
            self.record(detail.pointer(self._detail.step, data, name, self._extend(name, [data])))
            if too_old:
                self.event(Thinned(too_old))
                self._delete(too_old)

    def spare(self, step: int) -> None:
        """Never delete this step's values, nor the records of the steps that led to it."""
        with self._lock:
            self._kept.spared.add(step)
            self._detail.spare()
            self.budget.discount_others()

    def _close_pack(self) -> None:
        pack, self._pack = self._pack, None
        if pack:
            os.close(pack[1])

    def record(self, record: Record, is_passing: bool = False) -> None:
        """Append a record's line. The calls of a name are numbered here, unless they belong to a module's call.

        A passing one waits for `write_detail`, which must come before a record of another step. It is deleted once
        its step is no longer recent.
        """
        with self._lock:
            self._reach(record.step)
            if record.step != self.step:
                self._calls, self.step = {}, record.step
            if record.role not in PASS_ROLES:
                key = record.role, record.name
                record.call = self._calls[key] = self._calls.get(key, -1) + 1
            record.extra |= record.role.traits.extra
            if is_passing:
                record.seq, self._detail.step = self.lines_written, record.step
                self._detail.lines.append(codec.encode(record))
            else:
                self._append(record)

    def event(self, event: Event) -> None:
        with self._lock:
            self._append(event)

    def _append(self, line: Record | Event) -> None:
        seq, size = self.lines_written, self.index_size
        line.seq, line.time = seq, time.time_ns() // 1_000_000 / 1000
        data = codec.encode_index_line(line)
        try:
            write_all(self._index, [data])
            self.lines_written, self.index_size, self.ended = seq + 1, size + len(data), isinstance(line, End)
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.ftruncate(self._index, size)
            # A line that is lost still uses its number, which is how readers know. One that the job broke off is not.
            self.lines_written, self.index_size = seq if is_interruption(error) else seq + 1, size
            raise

    def end(self, event: End) -> None:
        if not self.ended:
            event.log = self.log_position
            self.event(event)

    def close(self) -> None:
        with self._lock:
            try:
                self.end(End())
            finally:
                self._close_pack()
                os.close(self._index)
                self._index = -1
