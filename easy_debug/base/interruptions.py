"""Tells our own failures from exceptions that the job's signal handlers raise while our code runs."""

from __future__ import annotations

import functools
import inspect
import signal
import traceback
from types import CodeType, FrameType
from typing import Any


def _code_of(handler: Any) -> CodeType | None:
    while isinstance(handler, functools.partial):
        handler = handler.func
    if callable(handler) and not inspect.isroutine(handler):
        handler = type(handler).__call__
    return getattr(handler, "__code__", None)


def _was_handed(frame: FrameType, interrupted: FrameType) -> bool:
    """Python calls a handler with the signal's number and the frame that it interrupted."""
    arguments = inspect.getargvalues(frame)
    values = [arguments.locals.get(name) for name in arguments.args]
    rest = arguments.locals.get(arguments.varargs or "")
    values += rest if type(rest) is tuple else ()
    return any(isinstance(number, int) and value is interrupted for number, value in zip(values, values[1:]))


def is_interruption(error: BaseException) -> bool:
    """Whether a signal handler raised it. Either test alone misses some: a handler may unset itself."""
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(frame.f_code in handlers or _was_handed(frame, caller) for caller, frame in zip(frames, frames[1:]))


def pass_on_interruption(error: BaseException) -> None:
    """Call this first in any `except` that runs in the job. A time-out is an OSError, for one."""
    if is_interruption(error):
        raise error


class tolerate:
    """Like `contextlib.suppress`, for code that runs in the job."""

    def __init__(self, *kinds: type[BaseException]):
        self._kinds = kinds

    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        return isinstance(error, self._kinds) and not is_interruption(error)
