"""The one write path. Values become records at once on the CPU, and once a step from an accelerator."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from easy_debug.adapters.registry import local_part
from easy_debug.capture.recording import dump_file_types, gaps
from easy_debug.capture.recording.background import Background
from easy_debug.capture.recording.drafts import Draft, Drafter, Recent, Value
from easy_debug.capture.recording.failures import failed
from easy_debug.capture.recording.unseen_values import mark_unseen
from easy_debug.config import Settings
from easy_debug.device import transfer
from easy_debug.device.graph_capture import captures
from easy_debug.schema.events import Event
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import place
from easy_debug.store.runs.budget import NoRoomError
from easy_debug.store.runs.writer import Writer
from easy_debug.tensors import torch_tensors
from easy_debug.tensors.trees import flatten, normalise

# What waits for its step's end is handed on sooner if it is so much.
_MOST_BYTES, _MOST_WAITING = 256 << 20, 5000


def stored_bytes(values: Iterable[Value]) -> int:
    """Return what the dense tensors among them take whole."""
    tensors = (local_part(value.content)[0] for value in values if torch_tensors.is_tensor(value.content))
    return sum([each.numel() * each.element_size() for each in tensors if torch_tensors.is_ordinary(each)])


class Recorder:
    def __init__(self, writer: Writer, settings: Settings):
        self.writer, self.settings = writer, settings
        # Whether the job goes on while a step's records are written.
        self.works_behind = False
        self._lock = threading.RLock()
        self._drafter, self._stored, self._background = Drafter(), Recent(), Background()
        self._waiting: list[Draft] = []
        self._deferred: list[Callable[[], object]] = []
        # Of the values that wait, and of all that were copied from a device and have been dealt with.
        self._waiting_bytes = self._copied_bytes = self._settled_bytes = 0
        self.patience = transfer.Patience()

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

    def put(self, draft: Draft, now: bool = False, later: bool = False) -> None:
        """With `now` it is on disk afterwards. With `later` it waits for the step's end, even if it is complete."""
        with self._lock:
            if not (later or draft.pending or self._waiting) and self._background.is_idle:
                draft.complete()
                self._write(draft)
                return
            draft.own_memory()
            self._waiting.append(draft)
            self._waiting_bytes += draft.pinned_bytes + sum([dense.raw.nbytes for _, dense in draft.tensors])
            if now:
                self.flush()
            elif self._waiting_bytes > _MOST_BYTES or len(self._waiting) > _MOST_WAITING:
                self._hand_over()

    def when_idle(self, action: Callable[[], object]) -> None:
        """Act now, unless this thread is in the middle of a write, as a finaliser may find it. Then act at the next flush."""
        is_busy = self._lock._is_owned() or self.writer.is_busy  # type: ignore[attr-defined]
        if is_busy or self._background.is_this_thread or captures.is_under_way:
            self._deferred.append(action)
        else:
            action()

    def _take_waiting(self) -> tuple[list[Draft], transfer.Transfer] | None:
        drafts, self._waiting, self._waiting_bytes = self._waiting, [], 0
        try:
            return (
                (drafts, transfer.Transfer([each for draft in drafts for each in draft.pending]))
                if drafts
                else None
            )
        except Exception as error:
            self._mark_lost(drafts, error)
            return drafts, transfer.Transfer([])

    def _hand_over(self) -> None:
        if not captures.is_under_way and (batch := self._take_waiting()):
            self._background.submit(functools.partial(self._write_on_arrival, *batch))

    def _write_on_arrival(self, drafts: list[Draft], coming: transfer.Transfer) -> None:
        """This thread only ever asks, so that it never holds up a graph's capture or the end of the job."""
        while True:
            with captures as may_ask:
                if self._write_all(drafts, functools.partial(self._take_if_arrived, coming, may_ask)):
                    return
            time.sleep(transfer.PAUSE)

    def _take_if_arrived(self, coming: transfer.Transfer, may_ask: bool) -> bool:
        if not (may_ask and coming.has_arrived()):
            self.patience.spend()
            return False
        return coming.finish()

    def end_step(self) -> None:
        if not self.works_behind or self._deferred:
            self.flush()
            return
        with self._lock:
            self._hand_over()

    def flush(self) -> None:
        """Write all that waits. While a CUDA graph is captured, it has to wait on."""
        if captures.is_under_way or self._background.is_this_thread:
            return
        with self._lock:
            while self._deferred:
                self._deferred.pop()()
            self._background.drain()
            if batch := self._take_waiting():
                drafts, coming = batch
                self._write_all(drafts, functools.partial(coming.receive, self.patience))

    def stop(self) -> None:
        try:
            self.flush()
        finally:
            if not captures.is_under_way:
                self._background.stop()

    def _mark_lost(self, drafts: list[Draft], error: Exception) -> None:
        cause = failed(self.settings, f"step {drafts[0].record.step}", error)
        for draft in drafts:
            if draft.pending or draft.afterwards:
                draft.record.gap, draft.record.leaves = cause, []
                draft.tensors, draft.pending, draft.afterwards = [], [], []

    def _write_all(self, drafts: list[Draft], receive: Callable[[], bool]) -> bool:
        """Return False, with nothing done, if `receive` says that their numbers are not there yet."""
        try:
            if not receive():
                return False
            for draft in drafts:
                draft.complete()
        except Exception as error:
            self._mark_lost(drafts, error)
        for draft in drafts:
            self._write(draft)
            self._settled_bytes += draft.pinned_bytes
            draft.tensors = []
        try:
            self.writer.write_detail()
        except OSError as error:
            what, step = "some records of a step", drafts[-1].record.step
            gaps.owe(what, failed(self.settings, what, error), (step, step))
        return True

    def _write(self, draft: Draft) -> bool:
        record = draft.record
        try:
            if draft.tensors:
                self._store(draft)
            self.writer.record(record, draft.is_passing)
        except OSError as error:
            failed(self.settings, place(record.role, record.name), error)
            return False
        return True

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
            with self._lock:
                is_written = self._write(Draft(record))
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
