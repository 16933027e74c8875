"""The one write path. Values become records at once on the CPU, and once a step from an accelerator."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from easy_debug.adapters.registry import local_part
from easy_debug.capture.recording import dump_file_types, gaps
from easy_debug.capture.recording.drafts import Draft, Drafter, Recent, Value
from easy_debug.capture.recording.failures import failed
from easy_debug.capture.recording.unseen_values import mark_unseen
from easy_debug.capture.recording.write_queue import WriteQueue
from easy_debug.config import Settings
from easy_debug.device import transfer
from easy_debug.schema.events import Event
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import place
from easy_debug.store.runs.budget import NoRoomError
from easy_debug.store.runs.writer import Writer
from easy_debug.tensors import torch_tensors
from easy_debug.tensors.trees import flatten, normalise


def stored_bytes(values: Iterable[Value]) -> int:
    """Return what the dense tensors among them take whole."""
    tensors = (local_part(value.content)[0] for value in values if torch_tensors.is_tensor(value.content))
    return sum([each.numel() * each.element_size() for each in tensors if torch_tensors.is_ordinary(each)])


class Recorder:
    def __init__(self, writer: Writer, settings: Settings):
        self.writer, self.settings = writer, settings
        self._drafter, self._stored = Drafter(), Recent()
        self.queue = WriteQueue(self)
        self.put, self.flush, self.patience = self.queue.put, self.queue.flush, self.queue.patience
        # Of all values that were copied from a device, and of those that have been dealt with.
        self._copied_bytes = self._settled_bytes = 0
        self._alarmed_step: int | None = None

    def capture(self, record: Record, values: Iterable[Value], exact: bool = True) -> Draft:
        """Take what is needed of the values before the job changes them. `exact` asks a fingerprint for a digest."""
        if record.level is Level.TENSOR:
            values = list(values)
            self._look_for_room(record, stored_bytes(values))
        draft = self._drafter.draft(record, values, exact, self.settings)
        self._copied_bytes += draft.pinned_bytes
        return draft

    def _look_for_room(self, record: Record, size: int) -> None:
        """A value that could not be stored becomes a fingerprint, and never leaves its device."""
        try:
            if size:
                self.writer.look_for_room(record.step, size + self._copied_bytes - self._settled_bytes)
        except (NoRoomError, OSError) as error:
            self._fall_back(record, error)

    def _fall_back(self, record: Record, error: Exception) -> None:
        record.dropped = failed(self.settings, place(record.role, record.name), error)
        record.level = Level.FINGERPRINT

    def detach(self, draft: Draft) -> None:
        """Make a draft complete, and independent of the job's memory, so that it can be held back."""
        draft.own_memory()
        transfer.Transfer(draft.pending).receive(self.patience)
        draft.complete()
        self._copied_bytes, draft.pinned_bytes = self._copied_bytes - draft.pinned_bytes, 0

    def when_idle(self, action: Callable[[], object]) -> None:
        self.queue.when_idle(action, self.writer.is_busy)

    def mark_lost(self, drafts: list[Draft], error: Exception) -> None:
        cause = failed(self.settings, f"step {drafts[0].record.step}", error)
        for draft in drafts:
            if draft.pending or draft.afterwards:
                draft.record.gap, draft.record.leaves = cause, []
                draft.tensors, draft.pending, draft.afterwards = [], [], []

    def write_batch(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            self.write(draft)
            self._settled_bytes += draft.pinned_bytes
            draft.tensors = []
        self._write_detail()

    def _write_detail(self) -> None:
        if (step := self.writer.detail_step) is None:
            return
        try:
            self.writer.write_detail()
        except OSError as error:
            what = "some records of a step"
            gaps.owe(what, failed(self.settings, what, error), (step, step))

    def write(self, draft: Draft) -> bool:
        record = draft.record
        if self.writer.detail_step not in (None, record.step):
            self._write_detail()
        try:
            if draft.tensors:
                self._store(draft)
            self.writer.record(record, draft.is_passing and not self._is_first_alarm(record))
        except OSError as error:
            failed(self.settings, place(record.role, record.name), error)
            return False
        return True

    def _is_first_alarm(self, record: Record) -> bool:
        is_first = record.step != self._alarmed_step and record.is_alarm
        self._alarmed_step = record.step if is_first else self._alarmed_step
        return is_first

    def _store(self, draft: Draft) -> None:
        record = draft.record
        # A value may not lie in the file of another step if steps' files are deleted.
        self._stored.begin(record.step, forget=bool(self.writer.keep_steps))
        for leaf, dense in draft.tensors:
            first = self._stored.twin(leaf)
            try:
                if first.file is None:
                    first.file, first.offset = self.writer.pack_value(
                        record.step, dense.raw.reshape(-1).view(np.uint8)
                    )
                leaf.file, leaf.offset = first.file, first.offset
            except (NoRoomError, OSError) as error:
                record.dropped = failed(self.settings, place(record.role, record.name), error)

    def dump(self, record: Record, value: Any, label: str, tell: Callable[[Leaf], None]) -> str | None:
        """Record any value now. At level tensor it gets a file of its own, whose path is returned."""
        self.flush()
        if record.level is Level.TENSOR and self._dump_whole(record, value, label):
            self._finish_dump(record, tell)
            is_written = self.put(Draft(record), now=True)
            return f"{self.writer.folder}/{record.file}" if is_written and record.file else None
        leaves = flatten(normalise(value, on_tensor=lambda tensor: tensor))
        draft = self.capture(record, (Value(*leaf) for leaf in leaves.items()))
        self._finish_dump(record, tell)
        self.put(draft, now=True)
        return None

    def _dump_whole(self, record: Record, value: Any, label: str) -> bool:
        """Return False if there is no room for it."""
        try:
            self.writer.look_for_room(record.step, max(stored_bytes([Value("", value)]), 1))
            encoded = dump_file_types.encode(value)
            record.file, record.size = self.writer.write_value(record.step, label, encoded.suffix, encoded.parts)
        except (NoRoomError, OSError) as error:
            self._fall_back(record, error)
            return False
        record.leaves, record.frame = encoded.leaves, encoded.frame
        return True

    def _finish_dump(self, record: Record, tell: Callable[[Leaf], None]) -> None:
        for leaf in record.leaves:
            tell(leaf)
        for gap in mark_unseen(record, self.settings):
            self.put(Draft(gap))

    def event(self, event: Event) -> None:
        try:
            self.writer.event(event)
        except OSError as error:
            failed(self.settings, "the index", error)
