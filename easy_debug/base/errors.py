"""Errors that a user can act on, and warnings that never stop the job."""

from __future__ import annotations

import contextlib
import importlib
import os
import sys
import warnings
from types import ModuleType

from easy_debug.base.text import suggestion


class EasyDebugError(ValueError):
    """Bad input. The message is one line: what, why, and what to do."""


class NotFoundError(EasyDebugError, FileNotFoundError):
    """A path that does not exist."""


class DamagedError(EasyDebugError):
    """A file that is cut short, or is not what its header or its run's index says."""


class NoValueError(EasyDebugError):
    """A record whose value was, by design, not kept."""


class NonfiniteError(FloatingPointError):
    """What `on_nonfinite="raise"` raises."""


def not_found(path: str) -> NotFoundError:
    folder = os.path.dirname(path) or "."
    hint = suggestion(os.path.basename(path), os.listdir(folder)) if os.access(folder + "/.", os.R_OK) else ""
    return NotFoundError(f"{path}: no such file or folder.{hint or ' Check the path.'}")


def warn(message: str) -> None:
    try:
        warnings.warn(f"easy_debug: {message}", RuntimeWarning, stacklevel=2)
    except Warning:  # The job runs with warnings as errors, and ours must not end it.
        with contextlib.suppress(OSError):
            print(f"easy_debug: {message}", file=sys.stderr)


def describe(error: BaseException) -> str:
    """Return an exception as one line."""
    lines = str(error).strip().splitlines()
    if isinstance(error, EasyDebugError):
        return lines[0]
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise EasyDebugError(f"{purpose} needs {module}: pip install 'torch-easy-debug[{extra}]'") from None
