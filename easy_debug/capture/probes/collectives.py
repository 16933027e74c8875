"""`watch_collectives`: a line before each call of c10d, through which all of torch's collectives go."""

from __future__ import annotations

import functools
import sys
import weakref
import zlib
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from msgspec import structs

from easy_debug import config
from easy_debug.adapters import registry
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import pack_numbers, selects
from easy_debug.capture.probes import watched_models
from easy_debug.capture.probes.c10d_ops import C10dOp, available_ops
from easy_debug.capture.probes.collective_watchdog import Watchdog
from easy_debug.capture.probes.watcher import Watcher
from easy_debug.capture.recording import environment, failures, lifetime
from easy_debug.capture.recording.recorder import Value
from easy_debug.capture.recording.session import Session, wants
from easy_debug.capture.runtime import autograd
from easy_debug.capture.runtime.attachments import Attachments, OpObserver
from easy_debug.capture.runtime.clock import Clock
from easy_debug.capture.runtime.updates import callers
from easy_debug.device import accelerator
from easy_debug.ranks.job import job
from easy_debug.schema.collectives import Call
from easy_debug.schema.levels import Level, parse_level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.tensors.torch_tensors import dtype_name, is_ordinary

_BACKWARD = "the backward pass"
_FRAMES, _MOST_SHAPES = 3, 16
# A call that sends and receives no more than this has its values recorded unasked.
_MOST_ELEMENTS = 256
_active: CollectiveWatcher | None = None


class _Group(NamedTuple):
    name: str
    ranks: list[int]
    members: str


class _Launch(NamedTuple):
    watchdog: Watchdog
    id: int
    tensor: torch.Tensor | None
    is_blocking: bool
    record_result: Callable[[], None] | None


class _Observer(OpObserver):
    def __init__(self, watcher: CollectiveWatcher, op: C10dOp):
        self.what = op.name
        self.before = functools.partial(watcher.before, op)  # type: ignore[method-assign]

    def after(self, token: _Launch, result: Any) -> None:
        work = result[-1] if type(result) is tuple else result
        token.watchdog.launched(token.id, work, token.tensor, token.is_blocking, token.record_result)

    def failed(self, token: _Launch) -> None:
        token.watchdog.failed(token.id)


class CollectiveWatcher(Watcher):
    def __init__(self) -> None:
        super().__init__()
        # Where values are recorded too.
        self.level: Level | None = None
        self._clock = Clock()
        self._groups: weakref.WeakKeyDictionary[Any, _Group] = weakref.WeakKeyDictionary()
        self._numbers: Counter[Any] = Counter()
        self._watchdog: Watchdog | None = None
        # The step in which the settings were last looked at.
        self._settled_in: int | None = None
        self._attachments = Attachments()
        self._attachments.observe_ops("c10d", {name: _Observer(self, op) for name, op in available_ops().items()})
        # Gloo's sends and receives show as complete only to the one who waits for them.
        self._attachments.observe(dist.Work, "wait", after=self._waited, failed=self._wait_failed)
        self._attachments.listen(lifetime.exiting, "the log of collectives", self._at_exit)

    def close(self) -> None:
        global _active
        if _active is self:
            _active = None
            self._attachments.close()
            self._clock.close()
            if self._watchdog:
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

    def _wait_failed(self, work: Any, *args: Any, **kwargs: Any) -> None:
        if self._watchdog and self._watchdog.session is lifetime.existing():
            self._watchdog.waited(work, failed=True)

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

    def _group(self, boxed: Any) -> _Group:
        group = dist.ProcessGroup.unbox(boxed)
        known = self._groups.get(group)
        if known is None:
            ranks = dist.get_process_group_ranks(group)
            known = self._groups[group] = _Group(group.group_name, ranks, pack_numbers(ranks))
        return known

    def before(self, op: C10dOp, args: tuple[Any, ...]) -> _Launch | None:
        tensors = op.tensors(args, op.shared or 0)
        if tensors and tensors[0].is_meta:
            return None
        group = self._group(op.argument(args, "process_group"))
        call = Call(op=op.name, group=group.name, members=group.members, number=0, step=self._clock.now())
        op.describe(call, args, group.ranks)
        # Counted while paused too, or the ranks' numbers would part.
        channel = group.name, group.members, (op.name, call.peer, call.tag) if call.is_point_to_point else None
        call.number = self._numbers[channel]
        self._numbers[channel] += 1
        watchdog = None if self._paused else self.open_log()
        if watchdog is None:
            return None
        is_users = _add_caller(call, watchdog.session)
        record_result = None
        if self.level or (is_users and _is_small(op, args)):
            record_result = _record_values(watchdog.session, self.level, op, call, args)
        if op.shared is not None:
            call.shapes = tuple([tuple(tensor.shape) for tensor in tensors[:_MOST_SHAPES]])
            call.dtypes = tuple([dtype_name(tensor.dtype) for tensor in tensors[:_MOST_SHAPES]])
        return _Launch(
            watchdog, watchdog.begin(call), next(iter(tensors), None), op.is_blocking(args), record_result
        )


def _is_small(op: C10dOp, args: tuple[Any, ...]) -> bool:
    tensors = [*op.tensors(args, op.sent), *op.tensors(args, op.received)]
    # Bytes are a pickle, or a random generator's state.
    is_readable = all(is_ordinary(each) and each.dtype is not torch.uint8 for each in tensors)
    return (
        is_readable
        and 0 < sum(each.numel() for each in tensors) <= 2 * _MOST_ELEMENTS
        and not (tensors and accelerator.is_capturing(tensors[0]))
    )


def _record_values(
    session: Session, level: Level | None, op: C10dOp, call: Call, args: tuple[Any, ...]
) -> Callable[[], None] | None:
    """Record what goes in, and return what records what comes out. Without a level, the user did not ask for it."""
    if not (wants(session.settings, session.me, call.step) and session.settings.wants_name(op.name)):
        return None
    if level and op.reduces and call.reduce is None:
        failures.warn_once(
            "reduce", "this torch does not say how a collective reduces; checking sums needs a newer one"
        )
    sent, received = op.tensors(args, op.sent), op.tensors(args, op.received)
    template = Record(
        step=call.step,
        role=Role.COLLECTIVE,
        name=op.name,
        source=call.source,
        level=level or Level.TENSOR,
        extra=level is None,
        incidental=level is None,
        number=call.number,
        group=call.group,
        members=call.members,
        root=call.root,
        peer=call.peer,
        tag=call.tag,
        reduce=call.reduce,
        by=call.by,
        strided=not all(tensor.is_sparse or tensor.is_contiguous() for tensor in (*sent, *received)),
        leaves=[],
    )

    if level is None:
        template.source, template.source_variant = session.source(environment.model_frame(sys._getframe()))
        template.callers = f"{zlib.crc32(' '.join(frame.f_code.co_name for frame in callers()).encode()):08x}"

    def record(side: str, tensors: list[torch.Tensor]) -> None:
        if tensors:
            values = [Value(f"{side}.{number}", tensor) for number, tensor in enumerate(tensors)]
            session.recorder.put(session.recorder.capture(structs.replace(template, leaves=[]), values))

    is_root = call.root == session.me.rank
    if is_root or not op.only_root_sends:
        record("in", sent)
    return functools.partial(record, "out", received) if is_root or not op.only_root_receives else None


@functools.cache
def _caller_label(path: str) -> str | None:
    return registry.caller_label(path) or (_BACKWARD if "/autograd/" in path else None)


def _add_caller(call: Call, session: Session) -> bool:
    """Add the user's innermost frames, and the part of torch that made the call for them.

    Return whether the tensors are the user's own, and not those in which torch sends an object.
    """
    frame: FrameType | None = sys._getframe(3)
    user, sends_object = environment.user_frame(frame), False
    while frame is not None and frame is not user and call.module is None:
        if label := _caller_label(frame.f_code.co_filename):
            call.by = call.by or label
            module = registry.calling_module(frame)
            call.module = None if module is None else watched_models.name_of(module)
        sends_object = sends_object or "_object" in frame.f_code.co_name
        frame = frame.f_back
    stack: list[str] = []
    while user is not None and len(stack) < _FRAMES:
        stack.append(session.source(user).label or "")
        user = environment.user_frame(user.f_back)
    if stack:
        call.stack, call.source = tuple(stack), stack[0]
    else:  # Autograd's own thread has no frames.
        call.by = call.by or _BACKWARD
    return call.by is None and not sends_object and not autograd.is_recomputing()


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
    if chosen not in (None, Level.STATS):
        watcher.level = chosen
    # So that a rank which never makes a call has a log that says so.
    if job.who().world_size != 1:
        watcher.open_log()
    return watcher
