"""Writes the log of collectives, sees them complete, and saves the stacks of a rank that stands still."""

from __future__ import annotations

import contextlib
import faulthandler
import itertools
import math
import os
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from easy_debug.base.interruptions import pass_on_interruption
from easy_debug.capture.recording import environment, failures
from easy_debug.capture.recording.session import Session
from easy_debug.device import accelerator
from easy_debug.schema.collectives import Call, Ended, Ending, LogLine, Stalled, Waiting
from easy_debug.schema.file_names import stacks_name
from easy_debug.store.runs.collective_log import CollectiveLog

# Seconds between two looks, while calls are being made and otherwise.
_BUSY, _IDLE = 0.01, 0.2
_BUSY_FOR = 2.0
_FIRST_REPORT = 0.5
_MOST_RESULTS = 64
_SETTLING = 0.05


@dataclass(slots=True)
class _Pending:
    group: str
    start: float
    # Gloo's reduce-scatter never says that it is complete.
    is_mute: bool
    work: Any = None
    # On an accelerator, what passes once a call without a work has run.
    marker: accelerator.Marker | None = None
    on_cpu: bool = True
    next_report: float = _FIRST_REPORT

    def ending(self) -> Ending | None:
        try:
            if self.marker is not None:
                return Ending.DONE if self.marker.query() else None
            if self.work is None or not self.work.is_completed():
                return None
        except RuntimeError as error:
            pass_on_interruption(error)
            return Ending.FAILED
        return Ending.FAILED if self.on_cpu and _has_failed(self.work) else Ending.DONE


def _has_failed(work: Any) -> bool:
    future = None
    try:
        future = work.get_future()
        if future.done():
            future.value()
    except Exception as error:
        pass_on_interruption(error)
        return future is not None  # Not every work has one.
    return False


def _unboxed(work: Any) -> Any:
    try:
        return None if work is None else dist.Work.unbox(work)
    except (RuntimeError, TypeError) as error:  # A backend may return an empty one.
        pass_on_interruption(error)
        return None


class Watchdog:
    _of_session: weakref.WeakValueDictionary[int, Watchdog] = weakref.WeakValueDictionary()

    @classmethod
    def of(cls, session: Session) -> Watchdog:
        """A session has one log, however often watching is stopped and started."""
        return cls._of_session.get(id(session)) or cls._of_session.setdefault(id(session), cls(session))

    def __init__(self, session: Session):
        self.session = session
        self._log = CollectiveLog(session.writer)
        self._lock = threading.RLock()
        self._begun = 0
        self._pending: dict[int, _Pending] = {}
        # What records a call's result once the job has waited for it, with the work, by the work's id.
        self._results: dict[int, tuple[Any, Callable[[], None]]] = {}
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        session.finishing.add(self._finish)
        self._start()

    def _start(self) -> None:
        self._stopping = threading.Event()
        thread = threading.Thread(
            target=self._watch, args=[self._stopping], name="easy-debug-watchdog", daemon=True
        )
        try:
            thread.start()
        except RuntimeError as error:  # None starts while the interpreter ends. The log goes on without it.
            pass_on_interruption(error)
        else:
            self._thread = thread

    def _write(self, line: LogLine) -> None:
        try:
            self._log.append(line)
        except OSError as error:
            pass_on_interruption(error)
            failures.warn_once(
                failures.STORAGE, f"cannot write the log of collectives: {error.strerror}. The job goes on."
            )

    def begin(self, call: Call) -> int:
        with self._lock:
            if self._thread is None:
                self._start()
            if self._pending:
                self._poll()
            call.id, call.time = self._begun, time.time_ns() // 1_000_000 / 1000
            self._begun += 1
            self._write(call)
            self._pending[call.id] = _Pending(call.group, time.monotonic(), call.op.startswith("reduce_scatter"))
        return call.id

    def launched(
        self, number: int, work: Any, tensor: Any, is_blocking: bool, record_result: Callable[[], None] | None
    ) -> None:
        """`tensor` is any of the call's. After a blocking call, the current stream is behind it."""
        with self._lock:
            call = self._pending.get(number)
            if call is None:
                return
            call.on_cpu = tensor is None or tensor.is_cpu
            if not call.on_cpu and accelerator.is_capturing(tensor):
                self._end(number, Ending.UNSEEN)
                return
            call.work = _unboxed(work)
            if call.work is not None:
                self._await_result(call.work, record_result)
                return
            if not call.on_cpu and is_blocking and accelerator.has_streams(tensor):
                call.marker = accelerator.mark(accelerator.stream_of(tensor))
            else:
                self._end(number, Ending.DONE if call.on_cpu else Ending.UNSEEN)
        if record_result and is_blocking:
            record_result()

    def _await_result(self, work: Any, record_result: Callable[[], None] | None) -> None:
        if record_result:
            self._results[id(work)] = (work, record_result)
        # DDP and FSDP wait in C++, where we do not see it.
        while len(self._results) > _MOST_RESULTS:
            del self._results[next(iter(self._results))]

    def failed(self, number: int) -> None:
        with self._lock:
            self._end(number, Ending.FAILED)

    def waited(self, work: Any, failed: bool = False) -> None:
        with self._lock:
            for number, call in self._pending.items():
                if call.work is work:
                    # On an accelerator, wait() only orders the streams.
                    if failed or call.on_cpu or work.is_completed():
                        self._end(number, Ending.FAILED if failed else Ending.DONE)
                    break
            result = self._results.pop(id(work), None)
        if result and not failed:
            result[1]()

    def _end(self, number: int, how: Ending) -> None:
        call = self._pending.pop(number, None)
        if call is None:
            return
        self._write(Ended(number, how, (time.monotonic() - call.start) // 1e-4 / 10_000))
        if how is Ending.DONE and self._pending:
            for earlier, other in list(self._pending.items()):
                if earlier < number and other.is_mute and other.on_cpu and other.group == call.group:
                    self._end(earlier, Ending.UNSEEN)

    def _poll(self) -> None:
        for number, call in list(self._pending.items()):
            if how := call.ending():
                self._end(number, how)

    def _report_longest_wait(self, now: float) -> None:
        for number, call in itertools.islice(self._pending.items(), 1):
            waited = now - call.start
            if waited >= call.next_report:
                call.next_report = 2 * waited
                self._write(Waiting(number, round(waited, 2), round(time.time(), 3)))

    def _watch(self, stopping: threading.Event) -> None:
        progress, since, pause = None, time.monotonic(), _IDLE
        while not stopping.wait(pause):
            now = time.monotonic()
            with self._lock:
                if stopping.is_set():
                    return
                self._poll()
                self._report_longest_wait(now)
            earlier, progress = progress, (self._begun, self.session.writer.lines_written)
            if progress != earlier:
                since = now
            elif now - since >= self.session.settings.stall_seconds:
                since = math.inf  # Once for each standstill.
                self._save_stacks(None)
            pause = _BUSY if self._begun and 0 <= now - since < _BUSY_FOR else _IDLE

    def _save_stacks(self, error: BaseException | None) -> None:
        writer, name = self.session.writer, stacks_name(self.session.writer.id)
        with contextlib.suppress(OSError), open(f"{writer.folder}/{name}", "w", errors="backslashreplace") as file:
            if error:
                file.write("".join(traceback.format_exception(error)) + "\n")
                file.flush()
            faulthandler.dump_traceback(file, all_threads=True)
        writer.changed(name)
        frame = environment.user_frame(sys._current_frames().get(threading.main_thread().ident or 0))
        if frame and not error:
            self._write(Stalled(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"))

    def stop(self) -> None:
        """End the thread, until the next call. One that is inside torch when the interpreter ends aborts the process."""
        thread, self._thread = self._thread, None
        self._stopping.set()
        if thread is not None:
            thread.join(2)
        # The thread enters torch only under this lock, so even one that is slow to end never does again.
        with self._lock:
            self._poll()
            self._pending, self._results = {}, {}

    def let_backend_settle(self) -> None:
        """Give gloo's threads the interpreter once more.

        They drop a call's tensors just after it completes. A tensor that we have looked at has a Python object, so
        dropping it takes the GIL, and a thread that asks for that while the interpreter ends aborts the process.
        """
        if self._begun:
            time.sleep(_SETTLING)

    def _finish(self, error: BaseException | None) -> None:
        self.stop()
        if error:
            self._save_stacks(error)
