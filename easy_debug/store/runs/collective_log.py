"""The log of a process's collectives, kept beside its index and bounded in size."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from easy_debug.schema import codec as lines

if TYPE_CHECKING:
    from easy_debug.store.runs.index import Index
    from easy_debug.store.runs.writer import Writer

SIDE_FILE = re.compile(r"(rank_\d+/)?(collectives-\w+-\d+\.jsonl|stacks-\w+\.txt)")
SEGMENT_BYTES = 4 << 20


def stacks_name(writer: str) -> str:
    return f"stacks-{writer}.txt"


class CollectiveLog:
    """Keeps the first segment, where wrong programs usually show, and the last two, where hangs do."""

    def __init__(self, writer: Writer):
        self._writer = writer
        self._lock = threading.Lock()
        self._segment = -1
        self._size = SEGMENT_BYTES
        self._descriptor = -1

    def _name(self, segment: int) -> str:
        return f"collectives-{self._writer.id}-{segment}.jsonl"

    def append(self, line: dict[str, Any]) -> None:
        data = lines.encode_line(line)
        with self._lock:
            if self._size >= SEGMENT_BYTES:
                self._rotate()
            self._size += os.write(self._descriptor, data)
        if self._writer.mirrors:
            self._writer.changed(self._name(self._segment))

    def _rotate(self) -> None:
        path = f"{self._writer.folder}/{self._name(self._segment + 1)}"
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor, self._segment, self._size = descriptor, self._segment + 1, 0
        if self._segment > 2:
            with contextlib.suppress(OSError):
                os.unlink(f"{self._writer.folder}/{self._name(self._segment - 2)}")

    def close(self) -> None:
        with self._lock:
            if self._descriptor >= 0:
                os.close(self._descriptor)
            self._descriptor, self._size = -1, 0


def _segments(index: Index) -> list[str]:
    if not any(event["event"] == "collectives" for event in index.events):
        return []
    stem = os.path.join(os.path.dirname(index.path), f"collectives-{index.header['writer']}-")
    paths = [path for path in glob.glob(glob.escape(stem) + "*.jsonl") if path[len(stem) : -6].isdigit()]
    return sorted(paths, key=lambda path: int(path[len(stem) : -6]))


def _stacks_path(index: Index) -> str:
    return os.path.join(os.path.dirname(index.path), stacks_name(index.header["writer"]))


def side_files(index: Index) -> list[str]:
    return _segments(index) + [path for path in [_stacks_path(index)] if os.path.exists(path)]


def read_log(index: Index) -> Iterator[dict[str, Any]]:
    """Yield the lines that are left, in order. A line that cannot be read comes as `{"damaged": path}`."""
    for path in _segments(index):
        with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
            for data in file:
                try:
                    if data.endswith(b"\n"):
                        yield dict(lines.decode_line(data))
                except (ValueError, TypeError):
                    yield {"damaged": path}


def as_lines(index: Index) -> Iterator[dict[str, Any]]:
    """Yield the logged calls as lines of records without leaves."""
    for line in read_log(index):
        if "op" in line:
            yield line | {
                "seq": -1,
                "phase": "collective",
                "name": line["op"],
                "call": line["number"],
                "leaves": [],
            }


def read_stacks(index: Index) -> str:
    try:
        with open(_stacks_path(index), "rb") as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""
