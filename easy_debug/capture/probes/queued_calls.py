"""Calls that wait in a device's streams, as NCCL's do: when the device comes to each, and how it ends.

The CPU may be many calls ahead. A kernel starts once its stream has passed an event that we put before it, and
the kernel before it on its communicator has ended.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from easy_debug.base.interruptions import pass_on_interruption
from easy_debug.capture.probes.c10d_groups import Nccl
from easy_debug.capture.probes.pending_calls import FIRST_REPORT, seconds_since
from easy_debug.device import accelerator
from easy_debug.device.graph_capture import captures
from easy_debug.schema.collectives import Call, Ended, Ending, LogLine, Started, Waiting


@dataclass(slots=True, eq=False)
class Kernel:
    """One call, or all of a batch."""

    ids: list[int]
    nccl: Nccl
    communicator: Hashable
    stream: Any
    before: accelerator.Marker
    launched: float
    start: float | None = None
    # A blocking call has no work, so an event behind it tells its end.
    after: accelerator.Marker | None = None
    work: Any = None
    # The future in which torch's watchdog says how the work ended. That looks only every tenth of a second.
    outcome: Any = None
    is_timed: bool = True
    next_report: float = FIRST_REPORT

    def ending(self) -> Ending | None:
        has_ended = self.after is not None and self.after.query()
        has_ended = has_ended or (self.work is not None and self.work.is_completed())
        # Asked second, since an error completes a work too, and an abort lets every event pass.
        if self.outcome is not None and self.outcome.done():
            # Torch takes a kernel that the job itself has aborted for a success.
            return Ending.ABORTED if self.outcome.value() or self.nccl.was_aborted else Ending.DONE
        if self.nccl.is_broken(time.monotonic() - self.launched):
            return Ending.ABORTED
        return Ending.DONE if has_ended else None

    def let_work_go(self) -> None:
        """A work holds its outputs. The job would free them now, which may be long before the device gets here."""
        if self.outcome is not None and self.nccl.has_watchdog:
            self.work, self.is_timed = None, False


def _outcome_of(work: Any) -> Any:
    try:
        return work.get_future_result()
    except (AttributeError, RuntimeError) as error:  # An older torch has none.
        pass_on_interruption(error)
        return None


class QueuedCalls:
    def __init__(self, write: Callable[[LogLine], None]):
        self._write = write
        self._queues: dict[Hashable, deque[Kernel]] = {}
        self._batches: dict[Nccl, Kernel] = {}
        # By the id of the work, while we hold it.
        self._by_work: dict[int, Kernel] = {}
        self.ended = 0

    def __bool__(self) -> bool:
        return bool(self._queues)

    def begin(self, call: Call, nccl: Nccl, tensor: Any) -> Kernel:
        kernel = self._batches.get(nccl) if call.batched else None
        if kernel is not None:
            kernel.ids.append(call.id)
            if kernel.start is not None:
                self._write(Started(call.id))
            return kernel
        stream, communicator = (
            accelerator.stream_of(tensor),
            nccl.communicator(None if call.batched else call.peer),
        )
        kernel = Kernel([call.id], nccl, communicator, stream, accelerator.mark(stream), time.monotonic())
        self._queues.setdefault(communicator, deque()).append(kernel)
        if call.batched:
            self._batches[nccl] = kernel
        return kernel

    def launched(self, kernel: Kernel, work: Any, is_functional: bool = False) -> None:
        """For a batch, this comes at its end. The works of its single calls are complete from the start."""
        if self._batches.get(kernel.nccl) is kernel:
            del self._batches[kernel.nccl]
        if not kernel.ids:
            return
        if work is None:
            kernel.after = accelerator.mark(kernel.stream)
            return
        kernel.work, kernel.outcome = work, _outcome_of(work)
        if is_functional:
            kernel.let_work_go()
        if kernel.work is not None:
            self._by_work[id(work)] = kernel

    def waited(self, work: Any, failed: bool) -> None:
        if id(work) in self._by_work:
            self.poll()
        kernel = self._by_work.get(id(work))
        if kernel is None:
            return
        if failed:
            self.end(kernel, Ending.ABORTED)
            return
        kernel.let_work_go()
        if kernel.work is None:
            del self._by_work[id(work)]

    def end(self, kernel: Kernel, how: Ending) -> None:
        ids, kernel.ids = kernel.ids, []
        if not ids:
            return
        queue = self._queues[kernel.communicator]
        queue.remove(kernel)
        if not queue:
            del self._queues[kernel.communicator]
        if self._batches.get(kernel.nccl) is kernel:
            del self._batches[kernel.nccl]
        self._by_work.pop(id(kernel.work), None)
        self.ended += 1
        waited = 0.0 if kernel.start is None else seconds_since(kernel.start)
        for number in ids:
            self._write(Ended(number, how, waited if kernel.is_timed else None))

    def poll(self) -> None:
        if not self._queues:
            return
        with captures as may_ask:
            # The oldest first, so that an abort is written before the starts that it let happen.
            for queue in sorted(self._queues.values(), key=lambda queue: queue[0].ids[0]) if may_ask else ():
                self._advance(queue)

    def _advance(self, queue: deque[Kernel]) -> None:
        is_late = False
        while queue:
            kernel = queue[0]
            try:
                how = kernel.ending()
                has_started = kernel.start is not None or kernel.before.query()
            except RuntimeError as error:  # After a fault of the device, every query raises.
                pass_on_interruption(error)
                how, has_started = Ending.ABORTED, False
            # Behind a kernel whose end we learnt late, it may have started long ago.
            kernel.is_timed &= not (is_late and has_started)
            if how is None:
                if has_started and kernel.start is None:
                    self._start(kernel)
                return
            is_late = not kernel.is_timed
            self.end(kernel, how)

    def _start(self, kernel: Kernel) -> None:
        kernel.start = time.monotonic()
        for number in kernel.ids:
            self._write(Started(number))

    def report_waits(self) -> None:
        if captures.is_under_way:
            return
        for kernel in [queue[0] for queue in self._queues.values()]:
            if kernel.start is not None and (waited := time.monotonic() - kernel.start) >= kernel.next_report:
                kernel.next_report = 2 * waited
                self._write(Waiting(kernel.ids[0], round(waited, 2), round(time.time(), 3)))

    def clear(self) -> None:
        for queue in self._queues.values():
            for kernel in queue:
                kernel.ids = []
        self._queues, self._batches, self._by_work = {}, {}, {}
