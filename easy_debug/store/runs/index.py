"""One writer's index: scanned once for where each step lies, and parsed only where asked."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TypeVar

import numpy as np

from easy_debug.base.errors import DamagedError, EasyDebugError
from easy_debug.schema import checksum, codec
from easy_debug.schema.events import (
    Column,
    Columns,
    End,
    Event,
    ModelFacts,
    SettingsInForce,
    SourceText,
    Thinned,
    ValuesDropped,
    WorldSize,
)
from easy_debug.schema.header import VERSION, Header, NumericSettings
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role

SomeEvent = TypeVar("SomeEvent", bound=Event)
_PREFIX = np.frombuffer(codec.RECORD_PREFIX, np.uint64)[0]
_EXTRA = np.frombuffer(codec.EXTRA_MARK, np.uint64)[0]
_SCAN_BYTES = 4 << 20
_DIGITS = 19
# The columns of a span, which is a stretch of lines that are all records of one step.
# COUNT leaves out the extra ones.
STEP, START, STOP, COUNT = range(4)


def parse_header(data: bytes, where: str) -> Header:
    try:
        return codec.decode_header(data)
    except ValueError:
        raise DamagedError(f"{where} is damaged: its first line is no sound index header") from None
    except codec.NewerFormatError as error:
        raise EasyDebugError(
            f"{where} is in format version {error.version}, newer than version {VERSION}, which this release reads. "
            "Upgrade: pip install -U torch-easy-debug"
        ) from None


def _steps_of_lines(data: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return which lines are records, which are extra ones, and their steps, without a Python call a line."""
    heads = np.lib.stride_tricks.sliding_window_view(data, 8 + _DIGITS + 1)[starts]
    is_record = np.ascontiguousarray(heads[:, :8]).view(np.uint64)[:, 0] == _PREFIX
    negative = heads[:, 8] == ord("-")
    steps = np.zeros(len(starts), np.int64)
    in_number, ends = is_record.copy(), starts + 8
    for column in range(8, heads.shape[1]):
        digit = heads[:, column].astype(np.int64) - ord("0")
        is_digit = (digit >= 0) & (digit <= 9)
        in_number &= is_digit | (negative & (column == 8))
        if not in_number.any():
            break
        steps = np.where(in_number & is_digit, steps * 10 + digit, steps)
        ends += in_number
    is_extra = np.lib.stride_tricks.sliding_window_view(data, 8)[ends].view(np.uint64)[:, 0] == _EXTRA
    return is_record, is_extra, np.where(negative, -steps, steps)


class Index:
    """`place` and `folder` say where its values are; `path` is the index on this machine."""

    def __init__(self, path: str, place: str, folder: str):
        self.path, self.place, self.folder = path, place, folder
        self.name = f"{place.rstrip('/')}/{folder}{os.path.basename(path)}"
        with open(path, "rb") as file:
            first_line = file.readline(1 << 24)
        self._begin(parse_header(first_line, self.name), first_line)

    def _begin(self, header: Header, header_line: bytes) -> None:
        self.header, self.header_line = header, header_line
        self.rank, self.world_size, self.worker = header.rank, header.world_size, header.worker
        self.attempt = 0
        self._restart()

    def _restart(self) -> None:
        self.spans = np.empty((0, 4), np.int64)
        self.damage: list[str] = []
        self.end: End | None = None
        # The number of the last line, and a time after which nothing of ours touched the value files.
        self.last_seq = -1
        self.sealed = 0.0
        self._events: dict[type, list[Event]] = {}
        self._dropped_before: dict[int, int] = {}
        self._thinned: set[str | None] = set()
        self.columns: list[Column] = []
        self._facts = ModelFacts()
        self._lines = 0
        self._has_checksums = checksum.is_in(self.header_line)
        self._scanned = len(self.header_line)
        self._last_line = b""
        self.last_time = 0.0

    def scan(self) -> None:
        """Take in the lines added since the last scan. A torn last line is not yet written."""
        with open(self.path, "rb", buffering=0) as file:
            stat = os.fstat(file.fileno())
            known = len(self._last_line)
            if os.pread(file.fileno(), known, self._scanned - known) != self._last_line:
                self._restart()  # A merge has put lines in between.
            new_spans = list(self._scan_to(file.fileno(), stat.st_size))
        if new_spans:
            self.spans = np.concatenate([self.spans, *new_spans])
            if self._is_sound(self._last_line) and (last := self._parse(self._last_line)):
                self.last_seq, self.last_time = last.seq, last.time
        self.sealed = min(stat.st_mtime, self.last_time + 1)

    def _scan_to(self, descriptor: int, end: int) -> Iterator[np.ndarray]:
        size = _SCAN_BYTES
        while self._scanned < end:
            data = os.pread(descriptor, min(size, end - self._scanned), self._scanned)
            if whole := data.rfind(b"\n") + 1:
                yield self._scan_lines(data, whole)
                self._scanned += whole
            elif len(data) < size:
                return
            else:
                size *= 4

    def _scan_lines(self, data: bytes, size: int) -> np.ndarray:
        array = np.frombuffer(data + bytes(40), np.uint8)
        stops = np.flatnonzero(array[:size] == ord("\n")) + 1
        starts = np.concatenate([[0], stops[:-1]])
        is_record, is_extra, steps = _steps_of_lines(array, starts)
        self._lines += len(starts)
        self._last_line = data[starts[-1] : size]
        is_sound = self._verify(data, starts, stops)
        for line in np.flatnonzero(is_sound & ~is_record):
            self._take_event(self._parse(data[starts[line] : stops[line]]))
        records = np.flatnonzero(is_sound & is_record)
        if not len(records):
            return np.empty((0, 4), np.int64)
        begins_span = (np.diff(records) != 1) | (np.diff(steps[records]) != 0)
        firsts = np.flatnonzero(np.concatenate([[True], begins_span]))
        counts = np.diff(np.append(firsts, len(records)))
        first_lines, last_lines = records[firsts], records[firsts + counts - 1]
        columns = [
            steps[first_lines],
            starts[first_lines] + self._scanned,
            stops[last_lines] + self._scanned,
            np.add.reduceat((~is_extra[records]).astype(np.int64), firsts),
        ]
        return np.stack(columns, axis=1)

    def _verify(self, data: bytes, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """Return which lines match their checksums. All are looked at, since a changed line may claim any step."""
        self._has_checksums |= checksum.is_in(data[: stops[0]])
        if not self._has_checksums or checksum.all_hold(data, stops.tolist()):
            return np.ones(len(starts), bool)
        self._note_damage("a line does not match its checksum")
        return np.array([checksum.holds(data[start:stop]) for start, stop in zip(starts.tolist(), stops.tolist())])

    def _is_sound(self, line: bytes) -> bool:
        return not self._has_checksums or checksum.holds(line)

    def number_of(self, line: bytes) -> int | None:
        """Return a line's `seq`, or None if it is damaged."""
        parsed = self._parse(line) if self._is_sound(line) else None
        return None if parsed is None else parsed.seq

    def _note_damage(self, what: str) -> None:
        self.note_loss(f"{self.name} is damaged: {what}. Copy or merge the run again.")

    def note_loss(self, message: str) -> None:
        if message not in self.damage:
            self.damage.append(message)

    def _parse(self, data: bytes) -> Record | Event | None:
        try:
            return codec.decode_line(data)
        except ValueError:
            self._note_damage("a line cannot be read")
            return None

    def _take_event(self, event: Record | Event | None) -> None:
        if isinstance(event, Record):
            self._note_damage("a record does not start with its step")
        elif isinstance(event, ValuesDropped):
            self._dropped_before[event.step] = event.seq
        elif isinstance(event, Thinned):
            self._thinned.add(event.file)
        elif isinstance(event, Columns):
            self.columns = [*self.columns, *event.columns]
        elif isinstance(event, End):
            self.end = event
        elif isinstance(event, WorldSize):
            self.world_size = event.world_size
        elif event is not None:
            self._events.setdefault(type(event), []).append(event)
        if isinstance(event, ModelFacts):
            self._facts = self._facts.updated(event)

    def events(self, kind: type[SomeEvent]) -> list[SomeEvent]:
        return self._events.get(kind, [])  # type: ignore[return-value]

    @property
    def facts(self) -> ModelFacts:
        """All that the process's watchers found out."""
        return self._facts

    def source_text(self, label: str | None, variant: int | None = None) -> str | None:
        """Return a source line as the job saw it, unless the label fits several."""
        texts = {
            event.code
            for event in self.events(SourceText)
            if event.source == label and variant in (None, event.variant)
        }
        return texts.pop() if len(texts) == 1 else None

    def was_dropped(self, record: Record) -> bool:
        if record.role is Role.DETAIL:
            return all(leaf.file in self._thinned for leaf in record.leaves)
        return self._dropped_before.get(record.step, -1) > record.seq

    def has_thinned_since(self, pointer: Record) -> bool:
        """Whether a live job has deleted a file of records after the last scan."""
        lines = self.read_bytes(self._scanned, max(os.path.getsize(self.path), self._scanned)).split(b"\n")[:-1]
        events = (self._parse(line) for line in lines if not line.startswith(codec.RECORD_PREFIX))
        return any(isinstance(event, Thinned) and event.file == pointer.leaves[0].file for event in events)

    @property
    def lost_lines(self) -> int:
        expected = (self.header.lines or 0) if self.header.partial else self.last_seq + 1
        return max(expected - self._lines, 0)

    @property
    def flaws(self) -> list[str]:
        """Its damage, and the lines that it has lost."""
        lost = f"{self.name} is damaged: it lacks {self.lost_lines:,} of its lines. Copy or merge the run again."
        return [*self.damage, lost] if self.lost_lines else self.damage

    @property
    def is_damaged(self) -> bool:
        return bool(self.damage or self.lost_lines)

    @property
    def ended(self) -> bool:
        return self.end is not None and self.end.seq == self.last_seq

    @property
    def failure(self) -> End | None:
        """The end of a process that an exception or an exit status other than 0 ended."""
        return self.end if self.end and self.end.exception is not None else None

    def read_bytes(self, start: int, stop: int) -> bytes:
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            return os.pread(descriptor, stop - start, start)
        finally:
            os.close(descriptor)

    def body(self) -> bytes:
        """Return the scanned lines after the header."""
        with open(self.path, "rb") as file:
            file.seek(len(self.header_line))
            return file.read(self._scanned - len(self.header_line))

    def parse_records(self, data: bytes) -> list[Record]:
        try:
            return codec.decode_records(data)
        except ValueError:
            lines = map(self._parse, data.split(b"\n")[:-1])
            return [line for line in lines if isinstance(line, Record)]

    def read_spans(self, spans: np.ndarray) -> Iterator[Record]:
        for _, start, stop, _ in spans.tolist():
            yield from self.parse_records(self.read_bytes(start, stop))

    def last_record(self) -> Record | None:
        records = list(self.read_spans(self.spans[-1:]))
        return next((record for record in reversed(records) if not record.extra), records[-1]) if records else None

    def settings_of(self, record: Record) -> NumericSettings:
        # A process has a handful of these.
        told = (event.settings for event in self.events(SettingsInForce) if event.number == record.settings)
        return next(told, self.header.settings)
