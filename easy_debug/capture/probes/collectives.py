"""`watch_collectives`: a line before each call of c10d, through which all of torch's collectives go."""

from __future__ import annotations

import functools
import sys
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from easy_debug import config
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import selects
from easy_debug.capture.probes.c10d_groups import Group
from easy_debug.capture.probes.c10d_ops import C10dOp, available_ops, work_of
from easy_debug.capture.probes.collective_callers import Callers
from easy_debug.capture.probes.collective_values import (
    AwaitedResults,
    RecordResult,
    is_small,
    record_values,
    wants_values,
)
from easy_debug.capture.probes.collective_watchdog import Watchdog
from easy_debug.capture.probes.queued_calls import Kernel
from easy_debug.capture.probes.watcher import Watcher
from easy_debug.capture.recording import failures, lifetime
from easy_debug.capture.runtime import autograd
from easy_debug.capture.runtime.attachments import Attachments, OpObserver
from easy_debug.capture.runtime.clock import Clock
from easy_debug.device import accelerator
from easy_debug.ranks.job import job
from easy_debug.schema.collectives import Call, Ending
from easy_debug.schema.levels import Level, parse_level

_active: CollectiveWatcher | None = None


@dataclass(slots=True)
class _Launch:
    watchdog: Watchdog
    call: Call
    group: Group
    kernel: Kernel | None
    # Any of its tensors, unless they are on the CPU.
    on_device: torch.Tensor | None
    is_blocking: bool
    is_functional: bool
    record_result: RecordResult | None


@dataclass
class _Batch:
    watchdog: Watchdog
    kernel: Kernel
    results: list[RecordResult] = field(default_factory=list)


class _Observer(OpObserver):
    def __init__(self, watcher: CollectiveWatcher, op: C10dOp):
        self.what = op.name
        self.before = functools.partial(watcher.before, op)  # type: ignore[method-assign]
        self.after = watcher.after  # type: ignore[method-assign,assignment]

    def failed(self, token: _Launch) -> None:
        token.watchdog.end(token.kernel or token.call.id, Ending.FAILED)


class CollectiveWatcher(Watcher):
    def __init__(self) -> None:
        super().__init__()
        # Where values are recorded too.
        self.level: Level | None = None
        self._clock = Clock()
        self._groups: weakref.WeakKeyDictionary[Any, Group] = weakref.WeakKeyDictionary()
        self._batches: dict[Group, _Batch] = {}
        self._callers, self._results = Callers(), AwaitedResults()
        self._numbers: Counter[Any] = Counter()
        self._watchdog: Watchdog | None = None
        # The step in which the settings were last looked at.
        self._settled_in: int | None = None
        self._attachments = Attachments()
        self._attachments.observe_ops("c10d", {name: _Observer(self, op) for name, op in available_ops().items()})
        # Gloo's sends and receives show as complete only to the one who waits for them.
        self._attachments.observe(dist.Work, "wait", after=self._waited, failed=self._wait_failed)
        self._observe_groups()
        begins, ends = self._callers.backward_begins, self._callers.backward_ends
        self._attachments.observe(torch.autograd, autograd.RUN_BACKWARD, begins, ends, ends)
        self._attachments.listen(lifetime.exiting, "the log of collectives", self._at_exit)

    def _observe_groups(self) -> None:
        observe = functools.partial(self._attachments.observe, dist.ProcessGroup)
        observe("_start_coalescing", after=self._batch_begins)
        observe("_end_coalescing", after=self._batch_ends, failed=self._batch_failed)
        if hasattr(dist.ProcessGroup, "abort"):
            observe("abort", before=self._aborting)

    def close(self) -> None:
        global _active
        if _active is self:
            _active = None
            try:
                # First, while we are still told of graph captures.
                if self._watchdog:
                    self._watchdog.stop()
            finally:
                self._attachments.close()
                self._clock.close()
                self._results.clear()
                self._batches.clear()
            if self._watchdog:  # Another thread's call may have started it again.
                self._watchdog.stop()
        super().close()

    def _at_exit(self) -> None:
        """From here on no collective enters our code, so none can start our thread again."""
        self.close()
        if self._watchdog:
            self._watchdog.let_backend_settle()

    def _waited(self, result: Any, work: Any, *args: Any, **kwargs: Any) -> None:
        if self._watchdog and self._watchdog.session is lifetime.existing():
            self._watchdog.waited(work)
            for record in self._results.take(work):
                record()

    def _wait_failed(self, work: Any, *args: Any, **kwargs: Any) -> None:
        if self._watchdog and self._watchdog.session is lifetime.existing():
            self._watchdog.waited(work, failed=True)
            self._results.take(work)

    def _aborting(self, group: Any, *args: Any, **kwargs: Any) -> None:
        if self._watchdog and self._watchdog.session is lifetime.existing():
            self._watchdog.poll()
        if known := self._groups.get(group):
            known.note_abort()

    def _batch_begins(self, result: Any, group: Any, *args: Any, **kwargs: Any) -> None:
        self._group(group).is_coalescing = True

    def _close_batch(self, group: Any) -> _Batch | None:
        known = self._group(group)
        known.is_coalescing = False
        return self._batches.pop(known, None)

    def _batch_ends(self, work: Any, group: Any, *args: Any, **kwargs: Any) -> None:
        if batch := self._close_batch(group):
            batch.watchdog.queued(batch.kernel, work)
            self._await_results(work, batch.results)

    def _batch_failed(self, group: Any, *args: Any, **kwargs: Any) -> None:
        if batch := self._close_batch(group):
            batch.watchdog.end(batch.kernel, Ending.FAILED)

    def open_log(self) -> Watchdog | None:
        step, watchdog = self._clock.now(), self._watchdog
        if watchdog and step == self._settled_in and watchdog.session is lifetime.existing():
            return watchdog
        settings, me = config.settings(), job.who()
        if not selects(settings.ranks, me.rank):
            return None
        try:
            self._watchdog = Watchdog.of(lifetime.current(settings, me))
        except OSError as error:
            failures.failed(settings, "the log of collectives", error)
            return None
        self._settled_in = step if me.told_by == "group" else None
        return self._watchdog

    def _group(self, group: Any) -> Group:
        return self._groups.get(group) or self._groups.setdefault(group, Group(group))

    def before(self, op: C10dOp, args: tuple[Any, ...]) -> _Launch | None:
        tensors = op.tensors(args, op.shared or 0)
        if tensors and tensors[0].is_meta:
            return None
        process_group = op.group(args)
        group = self._group(process_group)
        on_device = tensors[0] if tensors and accelerator.holds(tensors[0]) else None
        nccl = None
        if on_device is not None and accelerator.has_streams(on_device):
            nccl = group.nccl(process_group, on_device.device)
        call = Call(op=op.name, group=group.name, members=group.members, number=0, step=self._clock.now())
        op.describe(call, args, group.ranks, tensors, has_tags=nccl is None)
        # Counted while paused too, or the ranks' numbers would part.
        channel = group.name, group.members, None if call.tag is None else (op.name, call.peer, call.tag)
        call.number = self._numbers[channel]
        self._numbers[channel] += 1
        watchdog = None if self._paused else self.open_log()
        if watchdog is None:
            return None
        self._results.forget_newest()
        frame = sys._getframe(2)
        origin = self._callers.describe(call, watchdog.session, frame)
        record_result = None
        if self.level or (
            origin.is_users and is_small(op, args, tensors) and wants_values(watchdog.session, call.step)
        ):
            record_result = record_values(watchdog.session, self.level, op, call, args, frame)
        # A call that goes into a CUDA graph does not run now.
        if nccl is not None and not accelerator.is_capturing(on_device):
            call.queued, call.batched = True, group.is_coalescing
        kernel = watchdog.begin(call, nccl if call.queued else None, on_device)
        return _Launch(
            watchdog, call, group, kernel, on_device, op.is_blocking(args), origin.is_functional, record_result
        )

    def after(self, launch: _Launch, result: Any) -> None:
        watchdog, kernel, work = launch.watchdog, launch.kernel, work_of(result)
        results = [launch.record_result] if launch.record_result else []
        if kernel is None:
            watchdog.launched(launch.call.id, work, launch.on_device, launch.is_blocking)
        elif launch.call.batched:
            batch = self._batches.setdefault(launch.group, _Batch(watchdog, kernel))
            # A call that failed has ended the kernel of those before it.
            batch.kernel = kernel
            batch.results += results
            return
        elif work is None and not launch.is_blocking:
            watchdog.end(kernel, Ending.UNSEEN)
        else:
            watchdog.queued(kernel, work, launch.is_functional)
        if results and (work is not None or launch.is_blocking):
            self._await_results(work, results, launch.is_functional)

    def _await_results(self, work: Any, results: list[RecordResult], is_functional: bool = False) -> None:
        """Without a work, the current stream is already behind the call."""
        if work is None:
            for record in results:
                record()
        elif results:
            self._results.add(work, results, is_functional)


def start_watching() -> CollectiveWatcher:
    """Put the hooks in place, and leave the log to the first call."""
    global _active
    _active = _active or CollectiveWatcher()
    return _active


def watch_collectives(*, level: str | None = None) -> Watcher:
    """Log each collective and point-to-point call, if ENABLE_EASY_DUMP is on. All ranks call this at the same point.

    What goes into and comes out of a small call is recorded too, and at "tensor" or "fingerprint" that of each.
    """
    chosen = None if level is None else parse_level(level)
    if not config.enabled():
        return Watcher()
    if not dist.is_available():
        raise EasyDebugError("this build of torch has no torch.distributed, so there are no collectives to watch")
    watcher = start_watching()
    if chosen not in (None, Level.STATS, Level.AUTO):
        watcher.level = chosen
    # So that a rank which never makes a call has a log that says so.
    if job.who().world_size != 1:
        watcher.open_log()
    return watcher
