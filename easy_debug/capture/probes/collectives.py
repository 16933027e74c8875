"""`watch_collectives`: a line before each call of c10d, through which all of torch's collectives go."""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from easy_debug import config
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import pack_numbers, selects
from easy_debug.capture.probes.watchdog import Watchdog
from easy_debug.capture.probes.watcher import Watcher
from easy_debug.capture.recording import environment, session
from easy_debug.capture.recording.recorder import Item, Recorder
from easy_debug.capture.runtime.clock import Clock
from easy_debug.ranks.job import job
from easy_debug.tensors import torch_tensors as bridge


class _Kind(NamedTuple):
    """`sent`, `received` and `shared` number the arguments. The shapes of `shared` must be equal on all ranks."""

    name: str
    sent: int | None = None
    received: int | None = None
    shared: int | None = None


_KINDS = {
    "allreduce_": _Kind("all_reduce", 0, 0, 0),
    "allreduce_coalesced_": _Kind("all_reduce_coalesced", 0, 0, 0),
    "broadcast_": _Kind("broadcast", 0, 0, 0),
    "reduce_": _Kind("reduce", 0, 0, 0),
    "allgather_": _Kind("all_gather", 1, 0, 0),
    "_allgather_base_": _Kind("all_gather_into_tensor", 1, 0, 1),
    "allgather_coalesced_": _Kind("all_gather_coalesced", 1, 0, 1),
    "allgather_into_tensor_coalesced_": _Kind("all_gather_into_tensor_coalesced", 1, 0, 1),
    "reduce_scatter_": _Kind("reduce_scatter", 1, 0, 1),
    "_reduce_scatter_base_": _Kind("reduce_scatter_tensor", 1, 0, 1),
    "reduce_scatter_tensor_coalesced_": _Kind("reduce_scatter_tensor_coalesced", 1, 0, 1),
    "gather_": _Kind("gather", 1, 0, 1),
    "gather_into_tensor_": _Kind("gather_into_tensor", 1, 0, 1),
    "scatter_": _Kind("scatter", 1, 0, 0),
    "alltoall_": _Kind("all_to_all", 1, 0),
    "alltoall_base_": _Kind("all_to_all_single", 1, 0),
    "barrier": _Kind("barrier"),
    "monitored_barrier_": _Kind("monitored_barrier"),
    "send": _Kind("send", 0, None, 0),
    "recv_": _Kind("recv", None, 0, 0),
    "recv_any_source_": _Kind("recv", None, 0, 0),
}
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_LIBRARIES = {
    "nn/parallel": "DDP",
    "fsdp": "FSDP",
    "distributed/tensor": "DTensor",
    "pipelining": "a pipeline",
    "autograd": "the backward pass",
}
_FRAMES = 3
_active: CollectiveWatcher | None = None


def _flat(argument: Any) -> list[torch.Tensor]:
    return (
        [argument]
        if isinstance(argument, torch.Tensor)
        else [tensor for part in argument for tensor in _flat(part)]
    )


@functools.cache
def _library(path: str) -> str | None:
    return next((name for part, name in _LIBRARIES.items() if f"/{part}/" in path), None)


class CollectiveWatcher(Watcher):
    def __init__(self) -> None:
        super().__init__()
        self.level: str | None = None
        self._clock = Clock()
        self._groups: weakref.WeakKeyDictionary[Any, tuple[str, list[int], str]] = weakref.WeakKeyDictionary()
        self._known: tuple[int, Watchdog] | None = None
        self._numbers: dict[Any, int] = {}
        self._library = torch.library.Library("c10d", "IMPL")
        # Every call passes this key on its way to any device's kernel, and no other op is touched.
        below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
        for name, kind in _KINDS.items():
            if op := getattr(getattr(torch.ops.c10d, name, None), "default", None):
                places = {argument.name: at for at, argument in enumerate(op._schema.arguments)}
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    self._library.impl(
                        name,
                        functools.partial(self._call, op, kind, places, below),
                        "BackendSelect",
                        with_keyset=True,
                    )
        self._wait = dist.Work.wait
        dist.Work.wait = _noting_completion(self._wait)

    def close(self) -> None:
        global _active
        if _active is self:
            _active = None
            self._library._destroy()
            dist.Work.wait = self._wait
            self._clock.close()
            if (now := session.existing()) and Watchdog in now.parts:
                now.part(Watchdog).stop()
        super().close()

    def _watchdog(self) -> Watchdog | None:
        step, known = self._clock.now(), self._known
        # Settings are looked at once a step.
        if known and known[0] == step and known[1].session is session.existing():
            return known[1]
        settings, me = config.settings(), job.who()
        if not selects(settings.ranks, me.rank):
            return None
        try:
            watchdog = session.current(settings, me).part(Watchdog)
            self._known = (step, watchdog) if me.told_by == "group" else None
            return watchdog
        except OSError as error:
            session.failed(settings, "the log of collectives", error)
            return None

    def _call(
        self, op: Any, kind: _Kind, places: dict[str, int], below: Any, keys: Any, *args: Any, **kwargs: Any
    ) -> Any:
        launch = None
        try:
            launch = self._before(kind, places, args)
        except Exception as error:
            session.failed(config.settings(), kind.name, error)
        try:
            result = op.redispatch(keys & below, *args, **kwargs)
        except BaseException:
            if launch:
                launch[0].failed(launch[1])
            raise
        if launch:
            watchdog, number, tensors, after = launch
            waits = "async_op" in places and len(args) > places["async_op"] and not args[places["async_op"]]
            watchdog.launched(number, result[-1] if type(result) is tuple else result, tensors, waits, after)
        return result

    def _group(self, boxed: Any) -> tuple[str, list[int], str]:
        group = dist.ProcessGroup.unbox(boxed)
        facts = self._groups.get(group)
        if facts is None:
            ranks = dist.get_process_group_ranks(group)
            facts = self._groups[group] = (group.group_name, ranks, pack_numbers(ranks))
        return facts

    def _before(self, kind: _Kind, places: dict[str, int], args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        tensors = _flat(args[kind.shared or 0])
        if tensors and tensors[0].is_meta:
            return None
        group, ranks, members = self._group(args[places["process_group"]])
        line: dict[str, Any] = {"op": kind.name, "group": group, "members": members}
        channel: Any = None
        if "tag" in places:
            peer = places.get("dst", places.get("src"))
            line |= {"peer": None if peer is None else ranks[args[peer]], "tag": args[places["tag"]]}
            channel = (kind.name, line["peer"], line["tag"])
        # Counted while paused too, or the ranks' numbers would part.
        line["number"] = self._numbers[group, members, channel] = (
            self._numbers.get((group, members, channel), -1) + 1
        )
        if self._paused or (watchdog := self._watchdog()) is None:
            return None
        if "root_rank" in places:
            line["root"] = ranks[args[places["root_rank"]]]
        if "reduce_op" in places:
            line["reduce"] = _reduction(args[places["reduce_op"]])
        _add_caller(line, watchdog.session)
        step = self._clock.now()
        after = self._values(watchdog.session, step, kind, dict(line), args) if self.level else None
        if kind.shared is not None:
            line["shapes"] = [list(tensor.shape) for tensor in tensors[:16]]
            line["dtypes"] = [bridge.dtype_name(tensor.dtype) for tensor in tensors[:16]]
        line["step"] = step
        return watchdog, watchdog.begin(line), tensors, after

    def _values(
        self, now: session.Session, step: int, kind: _Kind, fields: dict[str, Any], args: tuple[Any, ...]
    ) -> Any:
        """Record what goes in, and return what records what comes out."""
        if not (session.wants(now.settings, now.me, step) and now.settings.wants_name(kind.name)):
            return None
        if fields.get("reduce", "") is None:
            session.warn_once(
                "reduce", "this torch does not say how a collective reduces; checking sums needs a newer one"
            )
        del fields["op"], fields["stack"]
        if not all(
            tensor.is_contiguous()
            for at in (kind.sent, kind.received)
            if at is not None
            for tensor in _flat(args[at])
            if not tensor.is_sparse
        ):
            fields["strided"] = True

        def record(side: str, at: int | None) -> None:
            if at is not None and (tensors := _flat(args[at])):
                recorder, item = (
                    now.part(Recorder),
                    Item(step, "collective", kind.name, dict(fields), self.level or ""),
                )
                recorder.put(
                    recorder.capture(item, [(f"{side}.{n}", tensor, None) for n, tensor in enumerate(tensors)])
                )

        if kind.name != "broadcast" or fields["root"] == now.me.rank:
            record("in", kind.sent)
        if kind.name == "reduce" and fields["root"] != now.me.rank:
            return None
        return functools.partial(record, "out", kind.received)


def _reduction(boxed: Any) -> str | None:
    try:
        return _REDUCTIONS[boxed._get_method("op")()]
    except (AttributeError, IndexError, RuntimeError):  # An older torch does not tell.
        return None


def _add_caller(line: dict[str, Any], now: session.Session) -> None:
    """Add the user's innermost frames, and the part of torch that made the call for them."""
    frame: Any = sys._getframe(3)
    theirs = environment.user_frame(frame)
    while frame is not theirs:
        if library := _library(frame.f_code.co_filename):
            line.setdefault("by", library)
        frame = frame.f_back
    stack = line["stack"] = []
    while theirs is not None and len(stack) < _FRAMES:
        stack.append(now.source(theirs))
        theirs = environment.user_frame(theirs.f_back)
    line["source"] = stack[0] if stack else None
    if not stack:  # Autograd's own thread has no frames.
        line.setdefault("by", _LIBRARIES["autograd"])


def _noting_completion(wait: Any) -> Any:
    """Gloo's sends and receives show as complete only to the one who waits for them."""

    def wait_and_note(work: Any, *args: Any, **kwargs: Any) -> Any:
        now = session.existing()
        watchdog = now.parts.get(Watchdog) if now else None
        try:
            result = wait(work, *args, **kwargs)
        except BaseException:
            if watchdog:
                watchdog.waited(work, failed=True)
            raise
        if watchdog:
            watchdog.waited(work)
        return result

    return wait_and_note


def start_watching() -> CollectiveWatcher:
    """Put the hooks in place, and leave the log to the first call."""
    global _active
    _active = _active or CollectiveWatcher()
    return _active


def watch_collectives(*, level: str | None = None) -> Watcher:
    """Log each collective and point-to-point call, if ENABLE_EASY_DUMP is on. All ranks call this at the same point.

    At the level "tensor" or "fingerprint", what goes into and comes out of each call is recorded too.
    """
    values = None if level is None or config.parse_level(level) == "stats" else level
    if not config.enabled():
        return Watcher()
    if not dist.is_available():
        raise EasyDebugError("this build of torch has no torch.distributed, so there are no collectives to watch")
    watcher = start_watching()
    watcher.level = values or watcher.level
    # So that a rank which never makes a call has a log that says so.
    if job.who().world_size != 1:
        watcher._watchdog()
    return watcher
