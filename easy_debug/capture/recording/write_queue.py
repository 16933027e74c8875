"""Keeps drafts in order until their numbers have arrived, and decides which thread writes them."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Protocol

from easy_debug.capture.recording import gaps
from easy_debug.capture.recording.background import Background
from easy_debug.capture.recording.drafts import Draft
from easy_debug.device import transfer
from easy_debug.device.graph_capture import captures

# What waits for its step's end is handed on sooner if it is so much.
_MOST_BYTES, _MOST_WAITING = 256 << 20, 5000


class Sink(Protocol):
    def write(self, draft: Draft) -> bool: ...

    def write_batch(self, drafts: list[Draft]) -> None: ...

    def mark_lost(self, drafts: list[Draft], error: Exception) -> None: ...


class WriteQueue:
    """Nobody waits for the writing thread while holding the lock, as a finaliser may record on that thread."""

    def __init__(self, sink: Sink):
        self._sink, self._lock, self._background = sink, threading.RLock(), Background()
        self._waiting: list[Draft] = []
        self._waiting_bytes = 0
        self._deferred: list[Callable[[], object]] = []
        self.patience = transfer.Patience()

    @property
    def is_own_thread(self) -> bool:
        return self._background.is_this_thread

    def put(self, draft: Draft, now: bool = False, later: bool = False) -> bool:
        """With `now` it is on disk afterwards. With `later` it waits for the step's end, even if it is complete.

        Return False if it is already known that it could not be written.
        """
        with self._lock:
            if not (later or draft.pending or self._waiting) and self._background.is_idle:
                draft.complete()
                return self._sink.write(draft)
            draft.own_memory()
            self._waiting.append(draft)
            self._waiting_bytes += draft.pinned_bytes + sum([dense.raw.nbytes for _, dense in draft.tensors])
        if now:
            self.flush()
        elif self._waiting_bytes > _MOST_BYTES or len(self._waiting) > _MOST_WAITING:
            self._hand_over()
        return True

    def when_idle(self, action: Callable[[], object], is_busy: bool) -> None:
        """Act now, unless this thread is in the middle of a write, as a finaliser may find it. Then act at the next flush."""
        if is_busy or self._lock._is_owned() or self.is_own_thread or captures.is_under_way:  # type: ignore[attr-defined]
            self._deferred.append(action)
        else:
            action()

    def _pass_on(self, take: Callable[[list[Draft], transfer.Transfer], object]) -> None:
        drafts, self._waiting, self._waiting_bytes = self._waiting, [], 0
        if not drafts:
            return
        try:
            take(drafts, self._start_transfer(drafts))
        except BaseException:
            steps = [draft.record.step for draft in drafts]
            gaps.owe("some records of a step", "their writing was broken off", (min(steps), max(steps)))
            raise

    def _start_transfer(self, drafts: list[Draft]) -> transfer.Transfer:
        try:
            return transfer.Transfer([each for draft in drafts for each in draft.pending])
        except Exception as error:
            self._sink.mark_lost(drafts, error)
            return transfer.Transfer([])

    def _hand_over(self) -> None:
        if captures.is_under_way or self.is_own_thread:
            return
        self._background.wait_for_room()
        with self._lock:
            self._pass_on(
                lambda *batch: self._background.submit(functools.partial(self._write_on_arrival, *batch))
            )

    def _write_on_arrival(self, drafts: list[Draft], coming: transfer.Transfer) -> None:
        """This thread only ever asks the device, so that it cannot hang the job.

        A graph's capture does wait for a batch that is being written: freeing pinned memory records events.
        """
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

    def _write_here(self, drafts: list[Draft], coming: transfer.Transfer) -> None:
        self._write_all(drafts, functools.partial(coming.receive, self.patience))

    def _write_all(self, drafts: list[Draft], receive: Callable[[], bool]) -> bool:
        """Return False, with nothing done, if `receive` says that their numbers are not there yet."""
        try:
            if not receive():
                return False
            for draft in drafts:
                draft.complete()
        except Exception as error:
            self._sink.mark_lost(drafts, error)
        self._sink.write_batch(drafts)
        return True

    def write_behind(self) -> None:
        """Have all that waits written while the job goes on."""
        if self._deferred:
            self.flush()
        else:
            self._hand_over()

    def flush(self, ends_thread: bool = False) -> None:
        """Write all that waits. While a CUDA graph is captured, it has to wait on."""
        if captures.is_under_way or self.is_own_thread:
            return
        while self._deferred:
            with self._lock:
                action = self._deferred.pop() if self._deferred else None
            if action:
                action()
        while True:
            self._background.drain()
            with self._lock:
                # Another of the job's threads may have handed something over meanwhile.
                if self._background.is_idle:
                    if ends_thread:
                        self._background.stop()
                    self._pass_on(self._write_here)
                    return

    def stop(self) -> None:
        """The first flush may pass on an error of the thread, which must end all the same."""
        try:
            self.flush()
        finally:
            self.flush(ends_thread=True)
