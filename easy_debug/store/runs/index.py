"""One writer's index: scanned once for where each step lies, and parsed only where asked."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from easy_debug.base.errors import DamagedError, EasyDebugError
from easy_debug.base.selection import Selection
from easy_debug.schema import codec as lines

_PREFIX = np.frombuffer(b'{"step":', np.uint64)[0]
_SCAN_BYTES = 4 << 20
_DIGITS = 19
STEP, START, STOP, COUNT = range(4)


def parse_header(data: bytes, where: str) -> dict[str, Any]:
    try:
        header = lines.decode_line(data)
        version = header["version"]
        newer = version > lines.VERSION
        if not newer:
            _ = header["run_id"] + header["writer"], header["rank"] + header["started"], header["world_size"]
    except (ValueError, KeyError, TypeError):
        raise DamagedError(f"{where} is damaged: its first line is no index header") from None
    if newer:
        raise EasyDebugError(
            f"{where} is in format version {version}, newer than version {lines.VERSION}, which this release reads. "
            "Upgrade: pip install -U torch-easy-debug"
        )
    return header


def _steps_of_lines(data: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return which lines are records, and their steps, without a Python call a line."""
    heads = np.lib.stride_tricks.sliding_window_view(data, 8 + _DIGITS + 1)[starts]
    is_record = np.ascontiguousarray(heads[:, :8]).view(np.uint64)[:, 0] == _PREFIX
    negative = heads[:, 8] == ord("-")
    steps, going = np.zeros(len(starts), np.int64), is_record.copy()
    for column in range(8, heads.shape[1]):
        digit = heads[:, column].astype(np.int64) - ord("0")
        is_digit = (digit >= 0) & (digit <= 9)
        going &= is_digit | (negative & (column == 8))
        if not going.any():
            break
        steps = np.where(going & is_digit, steps * 10 + digit, steps)
    return is_record, np.where(negative, -steps, steps)


class Index:
    """`place` and `folder` say where its values are; `path` is the index on this machine."""

    def __init__(self, path: str, place: str, folder: str):
        self.path, self.place, self.folder = path, place, folder
        self.name = f"{place.rstrip('/')}/{folder}{os.path.basename(path)}"
        with open(path, "rb") as file:
            first = file.readline(1 << 24)
        self.header = parse_header(first, self.name)
        self.rank: int = self.header["rank"]
        self.world_size: int | None = self.header["world_size"]
        # Set for a DataLoader worker or another child of the rank's own process.
        self.worker: str | None = self.header.get("worker")
        self.attempt = 0
        self._body = len(first)
        self._restart()

    def _restart(self) -> None:
        self.spans = np.empty((0, 4), np.int64)
        self.events: list[dict[str, Any]] = []
        self.damage: list[str] = []
        self.dropped: dict[int, int] = {}
        self.end: dict[str, Any] | None = None
        self.last: dict[str, Any] = {}
        self.sealed = 0.0
        self._lines = 0
        self._scanned = self._body
        self._last_line = b""

    def scan(self) -> None:
        """Take in the lines added since the last scan. A torn last line is not yet written."""
        with open(self.path, "rb", buffering=0) as file:
            stat = os.fstat(file.fileno())
            known = len(self._last_line)
            if os.pread(file.fileno(), known, self._scanned - known) != self._last_line:
                self._restart()  # A merge has put lines in between.
            found, size = [self.spans], _SCAN_BYTES
            while self._scanned < stat.st_size:
                data = os.pread(file.fileno(), min(size, stat.st_size - self._scanned), self._scanned)
                if whole := data.rfind(b"\n") + 1:
                    found.append(self._scan_lines(data, whole))
                    self._scanned += whole
                elif len(data) < size:
                    break
                else:
                    size *= 4
        if len(found) > 1:
            self.spans = np.concatenate(found)
            self.last = self._parse(self._last_line) or self.last
        # A value file that is younger than this was copied or changed after it was written.
        self.sealed = min(stat.st_mtime, self.last.get("time", 0.0) + 1)

    def _scan_lines(self, data: bytes, size: int) -> np.ndarray:
        array = np.frombuffer(data + bytes(32), np.uint8)
        stops = np.flatnonzero(array[:size] == 10) + 1
        starts = np.concatenate([[0], stops[:-1]])
        is_record, steps = _steps_of_lines(array, starts)
        self._lines += len(starts)
        self._last_line = data[starts[-1] : size]
        for line in np.flatnonzero(~is_record):
            self._take_event(data[starts[line] : stops[line]])
        records = np.flatnonzero(is_record)
        if not len(records):
            return np.empty((0, 4), np.int64)
        first = np.flatnonzero(np.concatenate([[True], (np.diff(records) != 1) | (np.diff(steps[records]) != 0)]))
        counts = np.diff(np.append(first, len(records)))
        begins, ends = records[first], records[first + counts - 1]
        return np.stack(
            [steps[begins], starts[begins] + self._scanned, stops[ends] + self._scanned, counts], axis=1
        )

    def _parse(self, data: bytes) -> dict[str, Any] | None:
        try:
            line = lines.decode_line(data)
            if type(line["seq"]) is int and ("event" in line or _is_whole(line)):
                return line
        except (ValueError, KeyError, TypeError):
            pass
        message = f"{self.name} is damaged: a line cannot be read"
        if message not in self.damage:
            self.damage.append(message)
        return None

    def _take_event(self, data: bytes) -> None:
        event = self._parse(data) or {}
        kind = event.get("event")
        if kind == "dropped":
            self.dropped[event["step"]] = event["seq"]
        elif kind == "end":
            self.end = event
        elif kind == "world":
            self.world_size = event["world_size"]
        elif kind:
            self.events.append(event)
        elif event:
            self.damage.append(f"{self.name} is damaged: a record does not start with its step")

    @property
    def lost_lines(self) -> int:
        return 0 if self.header.get("partial") else max(self.last.get("seq", -1) + 1 - self._lines, 0)

    @property
    def ended(self) -> bool:
        return self.end is not None and self.end["seq"] == self.last.get("seq")

    def filter(self, name: str) -> Selection | None:
        return Selection.of(self.header.get("filters", {}).get(name))

    def read_bytes(self, start: int, stop: int) -> bytes:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            return os.pread(descriptor, stop - start, start)
        finally:
            os.close(descriptor)

    def body(self) -> bytes:
        """Return the scanned lines after the header."""
        with open(self.path, "rb") as file:
            file.seek(self._body)
            return file.read(self._scanned - self._body)

    def parse_records(self, data: bytes) -> list[dict[str, Any]]:
        try:
            # One call for all lines is much faster than one a line.
            records = lines.decode_line(b"[" + data[:-1].replace(b"\n", b",") + b"]")
            if all(map(_is_whole, records)):
                return records
        except (ValueError, TypeError):
            pass
        return [record for line in data.split(b"\n")[:-1] if (record := self._parse(line))]

    def read_spans(self, spans: np.ndarray) -> Iterator[dict[str, Any]]:
        for _, start, stop, _ in spans.tolist():
            yield from self.parse_records(self.read_bytes(start, stop))

    def last_record(self) -> dict[str, Any] | None:
        records = list(self.read_spans(self.spans[-1:]))
        return records[-1] if records else None


def _is_whole(record: dict[str, Any]) -> bool:
    return "leaves" in record and "name" in record and "phase" in record and "seq" in record
