"""Records what goes into a collective, and what comes out once the job has waited for it."""

from __future__ import annotations

import functools
import threading
import weakref
import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from msgspec import structs

from easy_debug.capture.probes.c10d_ops import C10dOp
from easy_debug.capture.recording import environment, failures
from easy_debug.capture.recording.drafts import Value
from easy_debug.capture.recording.session import Session, wants
from easy_debug.device import accelerator
from easy_debug.schema.collectives import Call
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.tensors.torch_tensors import is_ordinary

# A call that sends and receives no more than this has its values recorded unasked.
_MOST_ELEMENTS = 256
# Every digest of callers begins with these, so that runs of all releases pair.
_FIRST_CALLERS = ("<genexpr>", "_record_values", "before", "guarded", "_kernel")

RecordResult = Callable[[], None]


def is_small(op: C10dOp, args: tuple[Any, ...], shared: list[torch.Tensor]) -> bool:
    """`shared` are the tensors of the argument that is logged. One of them mostly tells."""
    if op.shared is not None and shared and shared[0].numel() > 2 * _MOST_ELEMENTS:
        return False
    tensors = [*op.tensors(args, op.sent), *op.tensors(args, op.received)]
    return (
        0 < sum([each.numel() for each in tensors]) <= 2 * _MOST_ELEMENTS
        # Bytes are a pickle, or a random generator's state.
        and all([is_ordinary(each) and each.dtype is not torch.uint8 for each in tensors])
        and not accelerator.is_capturing(tensors[0])
    )


def wants_values(session: Session, step: int) -> bool:
    """At level auto, values that nobody asked for are left out of most steps, each of which would get a file."""
    return not session.schedule.is_in_use or session.schedule.is_rich(step)


def _callers_digest(kernel: FrameType) -> str:
    names, frame = [*_FIRST_CALLERS], kernel.f_back
    while frame is not None:
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    return f"{zlib.crc32(' '.join(names).encode()):08x}"


def record_values(
    session: Session, level: Level | None, op: C10dOp, call: Call, args: tuple[Any, ...], frame: FrameType
) -> RecordResult | None:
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
        template.source, template.source_variant = session.source(environment.model_frame(frame))
        template.callers = _callers_digest(frame)

    def record(side: str, tensors: list[torch.Tensor]) -> None:
        if tensors:
            values = [Value(f"{side}.{number}", tensor) for number, tensor in enumerate(tensors)]
            session.recorder.put(session.recorder.capture(structs.replace(template, leaves=[]), values))

    is_root = call.root == session.me.rank
    if is_root or not op.only_root_sends:
        record("in", sent)
    return functools.partial(record, "out", received) if is_root or not op.only_root_receives else None


class AwaitedResults:
    """What records results, kept for as long as the job holds a work that it could wait for, and no longer."""

    def __init__(self) -> None:
        self._by_work: weakref.WeakKeyDictionary[Any, list[RecordResult]] = weakref.WeakKeyDictionary()
        # Each thread's last work. The job is handed the same object only if it is still alive when the call returns.
        self._newest: dict[int, Any] = {}

    def add(self, work: Any, records: list[RecordResult], is_functional: bool = False) -> None:
        self._by_work[work] = records
        if not is_functional:
            self._newest[threading.get_ident()] = work

    def take(self, work: Any) -> list[RecordResult]:
        self.forget_newest()
        return self._by_work.pop(work, [])

    def forget_newest(self) -> None:
        """Call this once the thread's last call has returned."""
        if self._newest:
            self._newest.pop(threading.get_ident(), None)

    def clear(self) -> None:
        self._by_work.clear()
        self._newest.clear()
