"""The records that a long run keeps of its recent steps only. They lie in files that the index names as values."""

from __future__ import annotations

from collections import deque

import numpy as np

from easy_debug.base.errors import DamagedError, NoValueError
from easy_debug.schema import codec
from easy_debug.schema.file_names import detail_name
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors.digest import digest_bytes

STEPS_IN_A_FILE, MOST_FILES = 100, 4


class DetailFiles:
    """Which file a writer's lines go to, and which is then too old."""

    def __init__(self, writer: str):
        self._writer = writer
        # Those that wait to be written, and their step.
        self.lines: list[bytes] = []
        self.step = 0
        self._files: deque[str] = deque()
        self._steps = 0
        self._last_step: int | None = None

    def next_part(self) -> tuple[str, bytes, str | None]:
        """Return the file for the lines that wait, their bytes, and the file that is to go."""
        data, self.lines = b"".join(self.lines), []
        if self.step != self._last_step:
            number, place = divmod(self._steps, STEPS_IN_A_FILE)
            if not place:
                self._files.append(detail_name(self._writer, number))
            self._steps, self._last_step = self._steps + 1, self.step
        return self._files[-1], data, self._files.popleft() if len(self._files) > MOST_FILES else None

    def spare(self) -> None:
        """Never drop the files that there are now."""
        self._files.clear()
        self._steps, self._last_step = self._steps + -self._steps % STEPS_IN_A_FILE, None


def pointer(step: int, data: bytes, file: str, offset: int) -> Record:
    leaf = Leaf("", "uint8", (len(data),), digest=digest_bytes([data]), file=file, offset=offset)
    return Record(step=step, role=Role.DETAIL, name=Role.DETAIL.value, leaves=[leaf])


def _read(index: Index, record: Record) -> list[Record] | None:
    try:
        raw: np.ndarray = StoredRecord(record, index).stored(record.leaves[0]).load().raw
        return codec.decode_records(raw.tobytes())
    except NoValueError:
        return None
    except (DamagedError, ValueError) as error:
        # A live job may have dropped it since its index was read.
        if not index.has_thinned_since(record):
            index.note_loss(f"{error}. Copy or merge the run again.")
        return None


def was_thinned(index: Index, records: list[Record]) -> bool:
    return any(record.role is Role.DETAIL and index.was_dropped(record) for record in records)


def thinned(records: list[Record]) -> list[Record]:
    lasting = [
        record for record in records if (record.is_lasting or record.is_alarm) and record.role is not Role.DETAIL
    ]
    for record in lasting:
        record.partial = record.thinned = True
    return lasting


def with_detail(index: Index, records: list[Record]) -> list[Record]:
    """Take one process's records of a step, and put those that they point to among them, in the order of making."""
    pointers = [record for record in records if record.role is Role.DETAIL]
    if not pointers:
        return records
    parts = [_read(index, record) for record in pointers]
    if None in parts:
        return thinned(records)
    own = [record for record in records if record.role is not Role.DETAIL]
    # Each has the number of the index's line that was written next.
    every = sorted([*(record for part in parts for record in part or ()), *own], key=lambda record: record.seq)
    for number, record in enumerate(reversed(every)):
        record.seq = records[-1].seq - number
    return every
