"""Writes the log of collectives, sees them complete, and saves the stacks of a rank that stands still."""

from __future__ import annotations

import contextlib
import faulthandler
import math
import os
import sys
import threading
import time
import traceback
import weakref
from typing import Any

from easy_debug.base.interruptions import pass_on_interruption
from easy_debug.capture.probes.c10d_groups import Nccl
from easy_debug.capture.probes.pending_calls import PendingCalls
from easy_debug.capture.probes.queued_calls import Kernel, QueuedCalls
from easy_debug.capture.recording import environment, failures
from easy_debug.capture.recording.session import Session, line_text
from easy_debug.device.graph_capture import captures
from easy_debug.schema.collectives import Call, Ending, LogLine, Stalled
from easy_debug.schema.file_names import stacks_name
from easy_debug.store.runs.collective_log import CollectiveLog

# Seconds between two looks, while calls are being made and otherwise.
_BUSY, _IDLE = 0.01, 0.2
_BUSY_FOR = 2.0
_SETTLING = 0.05
# How long a device may take over its last calls, once the job has ended or stopped watching.
_LAST_CALLS = 3.0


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
        self._pending, self._queued = PendingCalls(self._write), QueuedCalls(self._write)
        # What the process had done at the last look, and since when.
        self._progress: tuple[int, ...] = ()
        self._since = time.monotonic()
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

    def begin(self, call: Call, nccl: Nccl | None, tensor: Any) -> Kernel | None:
        """Number and log a call. `nccl` is given if it is queued on the stream of `tensor`."""
        with self._lock:
            if self._thread is None:
                self._start()
            self._pending.poll()
            self._queued.poll()
            call.id, call.time = self._begun, time.time_ns() // 1_000_000 / 1000
            self._begun += 1
            self._write(call)
            if nccl is not None:
                return self._queued.begin(call, nccl, tensor)
            self._pending.begin(call)
            return None

    def launched(self, number: int, work: Any, on_device: Any, is_blocking: bool) -> None:
        with self._lock:
            self._pending.launched(number, work, on_device, is_blocking)

    def queued(self, kernel: Kernel, work: Any, is_functional: bool = False) -> None:
        with self._lock:
            self._queued.launched(kernel, work, is_functional)

    def end(self, launch: int | Kernel, how: Ending) -> None:
        with self._lock:
            if isinstance(launch, Kernel):
                self._queued.end(launch, how)
            else:
                self._pending.end(launch, how)

    def waited(self, work: Any, failed: bool = False) -> None:
        with self._lock:
            self._pending.waited(work, failed)
            self._queued.waited(work, failed)

    def poll(self) -> None:
        with self._lock:
            self._pending.poll()
            self._queued.poll()
            self._pending.report_longest_wait()
            self._queued.report_waits()

    def _watch(self, stopping: threading.Event) -> None:
        self._since, pause = time.monotonic(), _IDLE
        while not stopping.wait(pause):
            pause = self.look(stopping)

    def look(self, stopping: threading.Event) -> float:
        """One turn of the thread. Return the seconds until the next."""
        now = time.monotonic()
        with self._lock:
            if stopping.is_set():
                return 0.0
            self.poll()
        progress = self._begun, self._queued.ended, self.session.writer.lines_written
        if progress != self._progress:
            self._progress, self._since = progress, now
        elif now - self._since >= self.session.settings.stall_seconds:
            self._since = math.inf  # Once for each standstill.
            self._save_stacks(None)
        return _BUSY if self._begun and 0 <= now - self._since < _BUSY_FOR else _IDLE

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
            path, line = frame.f_code.co_filename, frame.f_lineno
            self._write(Stalled(f"{os.path.basename(path)}:{line}", line_text(path, line)))

    def stop(self) -> None:
        """End the thread, until the next call. One that is inside torch when the interpreter ends aborts the process."""
        thread, self._thread = self._thread, None
        self._stopping.set()
        if thread is not None:
            thread.join(2)
        # The thread enters torch only under this lock, so even one that is slow to end never does again.
        with self._lock:
            self._pending.poll()
            self._queued.poll()
        self._await_last_calls()
        with self._lock:
            self._pending.clear()
            self._queued.clear()

    def _await_last_calls(self) -> None:
        """The CPU can run through a deadlock to the end of the script, so reaching it proves nothing."""
        deadline = time.monotonic() + _LAST_CALLS
        while self._queued and not captures.is_under_way and time.monotonic() < deadline:
            time.sleep(_BUSY)
            self.poll()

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
