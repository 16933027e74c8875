"""Who makes a collective: the user's lines, and the part of torch that calls for them."""

from __future__ import annotations

import functools
import sys
import threading
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from easy_debug.adapters import registry
from easy_debug.capture.probes import watched_models
from easy_debug.capture.recording import environment
from easy_debug.capture.recording.session import Session
from easy_debug.capture.runtime import autograd
from easy_debug.schema.collectives import Call

_BACKWARD = "the backward pass"
_FRAMES = 3


class Origin(NamedTuple):
    # Whether the tensors are the user's own, and not those in which torch sends an object.
    is_users: bool
    # Whether C++ keeps the work and waits for it, as for a functional collective.
    is_functional: bool


@functools.cache
def _caller_label(path: str) -> str | None:
    return registry.caller_label(path) or (_BACKWARD if "/autograd/" in path else None)


class Callers:
    def __init__(self) -> None:
        # The threads that are in a backward pass, each with the user's frame that began it.
        self._in_backward: dict[int, FrameType | None] = {}
        self._ops_file, self._c10d_file = torch._ops.__file__, dist.distributed_c10d.__file__

    def backward_begins(self, *args: Any, **kwargs: Any) -> None:
        # Reentrant checkpointing calls `backward()` again from within.
        if not autograd.is_recomputing():
            self._in_backward[threading.get_ident()] = environment.user_frame(sys._getframe())

    def backward_ends(self, *args: Any, **kwargs: Any) -> None:
        if not autograd.is_recomputing():
            self._in_backward.pop(threading.get_ident(), None)

    def describe(self, call: Call, session: Session, frame: FrameType | None) -> Origin:
        """Fill in a call's lines, its part of torch and its module, from `frame` outwards."""
        user, sends_object, paths = environment.user_frame(frame), False, []
        while frame is not None and frame is not user:
            code = frame.f_code
            paths.append(code.co_filename)
            if call.module is None and (label := _caller_label(code.co_filename)):
                call.by = call.by or label
                module = registry.calling_module(frame)
                call.module = None if module is None else watched_models.name_of(module)
            sends_object = sends_object or "_object" in code.co_name
            frame = frame.f_back
        if user is None:  # For a device, autograd has a thread of its own, while the job's waits in `backward()`.
            call.by = call.by or _BACKWARD
            user = next(iter(self._in_backward.copy().values()), None)
        stack: list[str] = []
        while user is not None:
            stack.append(session.source_at(user.f_code.co_filename, user.f_lineno).label or "")
            user = environment.user_frame(user.f_back) if len(stack) < _FRAMES else None
        if stack:
            call.stack, call.source = tuple(stack), stack[0]
        return Origin(
            call.by is None and not sends_object and not autograd.is_recomputing(),
            self._ops_file in paths and self._c10d_file not in paths,
        )
