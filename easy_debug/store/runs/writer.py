"""Appends one process's records to a run. A value is written first, and its index line second."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import threading
import time
from collections.abc import Sequence
from typing import Any

from easy_debug.base.errors import EasyDebugError
from easy_debug.schema import codec as lines
from easy_debug.store.runs.budget import Budget
from easy_debug.store.transfer.mirror import Mirror

_UNSAFE = re.compile(r"[^\w.-]+|\.{2,}")
_LONGEST_NAME = 150
_WRITE_PIECE = 1 << 30


class NoRoomError(EasyDebugError):
    """The budget or the disk has no room for a value."""


def write_all(descriptor: int, parts: Sequence[Any]) -> None:
    for part in parts:
        done = os.write(descriptor, part) if len(part) < _WRITE_PIECE else 0
        while done < len(part):
            done += os.write(descriptor, memoryview(part)[done : done + _WRITE_PIECE])


class Writer:
    def __init__(self, folder: str, header: dict[str, Any], mirrors: Sequence[str] = ()):
        """`header` holds at least `run_id`, `rank` and `world_size`. `mirrors` are URLs of this folder."""
        os.makedirs(folder, exist_ok=True)
        self.folder = folder
        self.id = os.urandom(6).hex()
        self.budget = Budget(folder)
        self.max_bytes: int | None = None
        self.keep_steps: int | None = None
        self._lock = threading.RLock()
        self._uuids = itertools.count(int.from_bytes(os.urandom(3), "little"))
        self._seq = 0
        self._calls: dict[Any, int] = {}
        self._call_step: int | None = None
        self._kept: dict[int, dict[str, int]] = {}
        self._pack: tuple[str, int] | None = None
        self._pack_size = 0
        self.ended = False
        self.mirrors: list[Mirror] = []

        name = lines.index_name(self.id)
        first = {
            "format": lines.FORMAT,
            "version": lines.VERSION,
            "writer": self.id,
            "started": self._start_time(),
        }
        data = lines.encode_line(first | header)
        self.put(name, [data])
        self._index = os.open(os.path.join(folder, name), os.O_WRONLY | os.O_APPEND)
        self._index_size = len(data)
        self.mirrors = [Mirror(url, folder, name, lambda: self._index_size) for url in mirrors]

    def _start_time(self) -> float:
        """Return now, or later than the attempts that are already here, whatever the clock did since."""
        latest = 0.0
        for name in os.listdir(self.folder):
            if name.startswith("index-") and name.endswith(".jsonl"):
                with (
                    contextlib.suppress(OSError, ValueError, KeyError),
                    open(f"{self.folder}/{name}", "rb") as file,
                ):
                    latest = max(latest, lines.decode_line(file.readline())["started"])
        return max(time.time(), latest + 0.001)

    def put(self, name: str, parts: Sequence[Any]) -> None:
        """Write a whole file, or nothing."""
        path = f"{self.folder}/{name}"
        temporary = f"{self.folder}/.{name}{lines.TEMPORARY}"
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
        for mirror in self.mirrors:
            mirror.add(name)

    def _claim(self, step: int, name: str, size: int) -> None:
        with self._lock:
            self._reach(step)
            if refusal := self.budget.refusal(size, self.max_bytes):
                raise NoRoomError(refusal)
            if self.keep_steps:
                files = self._kept[step]
                files[name] = files.get(name, 0) + size

    def _reach(self, step: int) -> None:
        """Drop the values of the steps that `keep_steps` no longer covers."""
        if not self.keep_steps or step in self._kept:
            return
        self._kept[step] = {}
        while len(self._kept) > self.keep_steps:
            oldest = next(iter(self._kept))
            if files := self._kept.pop(oldest):
                # Said before it is done, so that a kill in between does not look like damage.
                self.event("dropped", step=oldest)
            for name, size in files.items():
                if self._pack and self._pack[0] == name:
                    self._close_pack()
                with contextlib.suppress(OSError):
                    os.unlink(f"{self.folder}/{name}")
                self.budget.give_back(size)

    def write_value(self, step: int, label: str, suffix: str, parts: Sequence[Any]) -> tuple[str, int]:
        """Write one dumped value as a file of its own. Return its name and size."""
        label = _UNSAFE.sub("_", label)
        if len(label) > _LONGEST_NAME // 4:
            label = label.encode()[:_LONGEST_NAME].decode(errors="ignore")
        name = f"step_{step:06d}_func_{label}_uuid_{next(self._uuids) * 0x9E3779 % 0x1000000:06x}{suffix}"
        size = sum(map(len, parts))
        self._claim(step, name, size)
        self.put(name, [b"".join(parts)] if size < 1 << 16 else parts)
        return name, size

    def pack_value(self, step: int, data: Any) -> tuple[str, int]:
        """Append raw bytes to the step's file. Return its name and their offset."""
        name = f"step_{step:06d}_{self.id}.bin"
        with self._lock:
            padding = -len(data) % 16
            self._claim(step, name, len(data) + padding)
            if self._pack is None or self._pack[0] != name:
                self._close_pack()
                self._pack = (
                    name,
                    os.open(f"{self.folder}/{name}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666),
                )
                self._pack_size = os.fstat(self._pack[1]).st_size
            offset = self._pack_size
            try:
                write_all(self._pack[1], [data, bytes(padding)] if padding else [data])
            except BaseException:
                os.ftruncate(self._pack[1], offset)
                raise
            self._pack_size += len(data) + padding
        self.changed(name)
        return name, offset

    def _close_pack(self) -> None:
        if self._pack:
            os.close(self._pack[1])
            self._pack = None

    def record(self, step: int, phase: str, name: str, fields: dict[str, Any]) -> int:
        """Append a record's index line, and return its sequence number."""
        with self._lock:
            self._reach(step)
            # Readers find steps by the start of the line, so the step comes first.
            line = {"step": step, "seq": self._seq, "phase": phase, "name": name, "time": round(time.time(), 3)}
            if "call" not in fields:
                if step != self._call_step:
                    self._calls, self._call_step = {}, step
                line["call"] = self._calls[phase, name] = self._calls.get((phase, name), -1) + 1
            self._append(line | fields)
            return self._seq - 1

    def event(self, kind: str, **fields: Any) -> None:
        with self._lock:
            self._append({"event": kind, "seq": self._seq, "time": round(time.time(), 3), **fields})

    def _append(self, line: dict[str, Any]) -> None:
        data = lines.encode_line(line)
        # A line that is lost still uses its number, which is how readers know.
        self._seq += 1
        try:
            write_all(self._index, [data])
        except BaseException:
            with contextlib.suppress(OSError):
                os.ftruncate(self._index, self._index_size)
            raise
        self._index_size += len(data)
        self.ended = line.get("event") == "end"

    @property
    def lines_written(self) -> int:
        return self._seq

    def end(self, **fields: Any) -> None:
        if not self.ended:
            self.event("end", **fields)

    def close(self) -> None:
        with self._lock:
            try:
                self.end()
            finally:
                self._close_pack()
                os.close(self._index)
                self._index = -1
