"""Writes the log of collectives, sees them complete, and saves the stacks of a rank that stands still."""

from __future__ import annotations

import contextlib
import faulthandler
import itertools
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from easy_debug.capture.recording import environment, session
from easy_debug.store.runs.collective_log import CollectiveLog, stacks_name

_BUSY, _IDLE = 0.01, 0.2
_FIRST_WORD = 0.5


@dataclass(slots=True)
class _Call:
    group: Any
    start: float
    work: Any = None
    # On an accelerator, the event that passes once a call without a work has run.
    event: Any = None
    on_cpu: bool = True
    # Gloo's reduce-scatter never says that it is complete.
    is_mute: bool = False
    next_word: float = _FIRST_WORD


class Watchdog:
    def __init__(self, owner: session.Session):
        self.session = owner
        self._log = CollectiveLog(owner.writer)
        self._ids = itertools.count()
        self._lock = threading.RLock()
        self._calls: dict[int, _Call] = {}
        # Calls whose results are to be recorded when the job has waited for them.
        self._results: dict[int, tuple[Any, Callable[[], None]]] = {}
        self._begun = 0
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        owner.writer.event("collectives")
        self._start()

    def _start(self) -> None:
        self._stopping.clear()
        self._thread = threading.Thread(target=self._watch, name="easy-debug-watchdog", daemon=True)
        self._thread.start()

    def _write(self, line: dict[str, Any]) -> None:
        try:
            self._log.append(line)
        except OSError as error:
            session.warn_once(
                "storage", f"cannot write the log of collectives: {error.strerror}. The job goes on."
            )

    def begin(self, line: dict[str, Any]) -> int:
        with self._lock:
            if self._thread is None:
                self._start()
            if self._calls:
                self._poll()
            number = line["id"] = next(self._ids)
            line["time"] = time.time_ns() // 1_000_000 / 1000
            self._write(line)
            self._calls[number] = _Call(
                line["group"], time.monotonic(), is_mute=line["op"].startswith("reduce_scatter")
            )
            self._begun = number + 1
        return number

    def launched(self, number: int, boxed: Any, tensors: list[Any], waits: bool, after: Any) -> None:
        """`waits` says that the call is not asynchronous, so the current stream is behind it."""
        with self._lock:
            call = self._calls.get(number)
            if call is None:
                return
            call.on_cpu = not tensors or tensors[0].is_cpu
            is_cuda = bool(tensors) and tensors[0].is_cuda
            if is_cuda and torch.cuda.is_current_stream_capturing():
                return self._end(number, "unseen")
            try:
                call.work = None if boxed is None else dist.Work.unbox(boxed)
            except (RuntimeError, TypeError):  # A backend may return an empty one.
                call.work = None
            if call.work is not None:
                if after:
                    self._results[id(call.work)] = (call.work, after)
                    while len(self._results) > 64:  # DDP and FSDP wait in C++, where we do not see it.
                        del self._results[next(iter(self._results))]
                return
            if is_cuda and waits:
                call.event = torch.cuda.Event()
                call.event.record()
            else:
                self._end(number, "done" if call.on_cpu else "unseen")
        if after and waits:
            after()

    def failed(self, number: int) -> None:
        with self._lock:
            self._end(number, "failed")

    def waited(self, work: Any, failed: bool = False) -> None:
        with self._lock:
            for number, call in self._calls.items():
                if call.work is work:
                    # On an accelerator, wait() only orders the streams.
                    if failed or call.on_cpu or work.is_completed():
                        self._end(number, "failed" if failed else "done")
                    break
            result = self._results.pop(id(work), None)
        if result and not failed:
            result[1]()

    def _end(self, number: int, how: str) -> None:
        if call := self._calls.pop(number, None):
            self._write({how: number, "waited": (time.monotonic() - call.start) // 1e-4 / 10_000})
            for earlier, other in list(self._calls.items()) if how == "done" else ():
                if earlier < number and other.is_mute and other.on_cpu and other.group == call.group:
                    self._end(earlier, "unseen")

    def _poll(self) -> None:
        for number, call in list(self._calls.items()):
            if how := _state(call):
                self._end(number, how)

    def _watch(self) -> None:
        writer, progress, since, pause = self.session.writer, None, time.monotonic(), _IDLE
        while not self._stopping.wait(pause):
            now = time.monotonic()
            with self._lock:
                self._poll()
                for number, call in itertools.islice(self._calls.items(), 1):
                    if (waited := now - call.start) >= call.next_word:
                        call.next_word = 2 * waited
                        self._write({"waiting": number, "waited": round(waited, 2), "time": round(time.time(), 3)})
            if progress != (progress := (self._begun, writer.lines_written)):
                since = now
            elif now - since >= self.session.settings.stall_seconds:
                since = float("inf")
                self._save_stacks(None)
            pause = _BUSY if self._begun and 0 <= now - since < 2 else _IDLE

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
            self._write({"stalled": f"{frame.f_code.co_filename.rpartition('/')[2]}:{frame.f_lineno}"})

    def stop(self) -> None:
        """A thread inside torch when the interpreter ends would abort the process."""
        thread, self._thread = self._thread, None
        self._stopping.set()
        if thread is not None:
            thread.join(2)
        with self._lock:
            self._poll()
            self._calls, self._results = {}, {}

    def flush(self) -> None:
        return

    def finish(self, error: BaseException | None) -> None:
        self.stop()
        if error:
            self._save_stacks(error)


def _state(call: _Call) -> str | None:
    try:
        if call.event is not None:
            return "done" if call.event.query() else None
        if call.work is None or not call.work.is_completed():
            return None
    except RuntimeError:
        return "failed"
    try:
        future = call.work.get_future()
    except RuntimeError:  # Not every work has one.
        return "done"
    try:
        if future.done() and call.on_cpu:
            future.value()
    except Exception:
        return "failed"
    return "done"
