"""The log of a process's collectives, kept beside its index and bounded in size."""

from __future__ import annotations

import contextlib
import glob
import os
import threading
from collections.abc import Iterator

from easy_debug.base.errors import DamagedError
from easy_debug.base.interruptions import tolerate
from easy_debug.schema import codec
from easy_debug.schema.collectives import LogLine
from easy_debug.schema.events import CollectivesLogged
from easy_debug.schema.file_names import log_name, stacks_name
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.writer import Writer

SEGMENT_BYTES = 4 << 20


class CollectiveLog:
    """Keeps the first segment, where wrong programs usually show, and the last two, where hangs do."""

    def __init__(self, writer: Writer):
        self._writer = writer
        self._lock = threading.Lock()
        self._segment = -1
        self._size = 0
        self._descriptor = -1
        # At once, so that a log which was lost is not taken for that of a process which made no call.
        self._rotate()
        writer.changed(log_name(writer.id, self._segment))
        writer.event(CollectivesLogged(created=True))

    def _path(self, segment: int) -> str:
        return f"{self._writer.folder}/{log_name(self._writer.id, segment)}"

    def append(self, line: LogLine) -> None:
        data = codec.encode_log_line(line)
        with self._lock:
            if self._size >= SEGMENT_BYTES:
                self._rotate()
            self._size += os.write(self._descriptor, data)
            self._writer.log_position = self._segment, self._size
        if self._writer.listeners:
            self._writer.changed(log_name(self._writer.id, self._segment))

    def _rotate(self) -> None:
        descriptor = os.open(self._path(self._segment + 1), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self._segment, self._size = descriptor, self._segment + 1, 0
        if self._segment > 2:
            with tolerate(OSError):
                os.unlink(self._path(self._segment - 2))

    def close(self) -> None:
        with self._lock:
            if self._descriptor >= 0:
                os.close(self._descriptor)
            self._descriptor, self._size = -1, 0


def has_log(index: Index) -> bool:
    return bool(index.events(CollectivesLogged))


def _beside(index: Index, name: str) -> str:
    return os.path.join(os.path.dirname(index.path), name)


def _segments(index: Index) -> list[str]:
    if not has_log(index):
        return []
    stem, suffix = _beside(index, log_name(index.header.writer, "\0")).split("\0")
    numbers = [path[len(stem) : -len(suffix)] for path in glob.glob(f"{glob.escape(stem)}*{suffix}")]
    return [f"{stem}{number}{suffix}" for number in sorted(filter(str.isdigit, numbers), key=int)]


def loss(index: Index) -> str | None:
    """Say which part of a log is gone, if any is. The middle of a long log goes on purpose."""
    least_sizes = {0: 0} if any(event.created for event in index.events(CollectivesLogged)) else {}
    if index.end and index.end.log:
        last, size = index.end.log
        # A process that logs on after its end may have dropped what was then its last two segments.
        if not os.path.exists(_beside(index, log_name(index.header.writer, last + 1))):
            least_sizes |= {max(last - 1, 0): 0, last: size}
    for segment, size in least_sizes.items():
        name = log_name(index.header.writer, segment)
        path = _beside(index, name)
        if not os.path.exists(path) or os.path.getsize(path) < size:
            how = "has lost lines" if os.path.exists(path) else "is missing"
            shown = f"{index.name.rpartition('/')[0]}/{name}"
            return f"{shown}, the log of rank {index.rank}'s collectives, {how}. Copy or merge the run again."
    return None


def side_files(index: Index) -> list[str]:
    stacks = _beside(index, stacks_name(index.header.writer))
    return [*_segments(index), stacks] if os.path.exists(stacks) else _segments(index)


def read_log(index: Index) -> Iterator[LogLine | DamagedError]:
    """Yield the lines that are left, in order, and an error in the place of each that cannot be read."""
    for path in _segments(index):
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            for data in file:
                try:
                    if data.endswith(b"\n") and (line := codec.decode_log_line(data)):
                        yield line
                except ValueError:
                    yield DamagedError(f"{path} is damaged: a line cannot be read")


def read_stacks(index: Index) -> str:
    try:
        with open(_beside(index, stacks_name(index.header.writer)), "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""
