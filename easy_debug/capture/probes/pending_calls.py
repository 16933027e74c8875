"""Calls that a backend works on as soon as they are launched, as gloo does, until they are seen to end."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from easy_debug.base.interruptions import pass_on_interruption
from easy_debug.device import accelerator
from easy_debug.device.graph_capture import captures
from easy_debug.schema.collectives import Call, Ended, Ending, LogLine, Waiting

# Seconds after which a wait is first written down. It is again each time that it has doubled.
FIRST_REPORT = 0.5


def seconds_since(start: float) -> float:
    return (time.monotonic() - start) // 1e-4 / 10_000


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
    next_report: float = FIRST_REPORT

    def ending(self) -> Ending | None:
        if self.on_cpu:
            return self._ask()
        with captures as may_ask:
            return self._ask() if may_ask else None

    def _ask(self) -> Ending | None:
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


class PendingCalls:
    def __init__(self, write: Callable[[LogLine], None]):
        self._write = write
        self._pending: dict[int, _Pending] = {}

    def begin(self, call: Call) -> None:
        self._pending[call.id] = _Pending(call.group, time.monotonic(), call.op.startswith("reduce_scatter"))

    def launched(self, number: int, work: Any, on_device: Any, is_blocking: bool) -> None:
        """`on_device` is any of the call's tensors, unless they are on the CPU."""
        call = self._pending.get(number)
        if call is None:
            return
        call.on_cpu = on_device is None
        if not call.on_cpu and accelerator.is_capturing(on_device):
            self.end(number, Ending.UNSEEN)
        elif work is not None:
            call.work = work
        elif not call.on_cpu and is_blocking and accelerator.has_streams(on_device):
            call.marker = accelerator.mark(accelerator.stream_of(on_device))
        else:
            self.end(number, Ending.DONE if call.on_cpu else Ending.UNSEEN)

    def waited(self, work: Any, failed: bool) -> None:
        for number, call in self._pending.items():
            if call.work is work:
                # On an accelerator, wait() may only order the streams.
                if how := Ending.FAILED if failed else Ending.DONE if call.on_cpu else call.ending():
                    self.end(number, how)
                return

    def end(self, number: int, how: Ending) -> None:
        call = self._pending.pop(number, None)
        if call is None:
            return
        self._write(Ended(number, how, seconds_since(call.start)))
        if self._pending and how is Ending.DONE:
            for earlier, other in list(self._pending.items()):
                if earlier < number and other.is_mute and other.on_cpu and other.group == call.group:
                    self.end(earlier, Ending.UNSEEN)

    def poll(self) -> None:
        for number, call in list(self._pending.items()) if self._pending else ():
            if how := call.ending():
                self.end(number, how)

    def report_longest_wait(self) -> None:
        number, call = next(iter(self._pending.items()), (0, None))
        if call is None or (captures.is_under_way and not call.on_cpu):
            return
        waited = time.monotonic() - call.start
        if waited >= call.next_report:
            call.next_report = 2 * waited
            self._write(Waiting(number, round(waited, 2), round(time.time(), 3)))

    def clear(self) -> None:
        self._pending = {}
