"""What all watchers have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, TypeVar

from easy_debug.analysis.findings.finding import place
from easy_debug.capture.recording import session
from easy_debug.tensors.leaves import Entry, is_harmful

W = TypeVar("W", bound="Watcher")


class Watcher:
    """Starts when it is made. With recording off, this one stands in and does nothing."""

    def __init__(self, parts: Iterable[Watcher] = ()):
        self._parts = list(parts)
        self._paused = False

    def pause(self) -> contextlib.ExitStack:
        """Record nothing until `resume`, or until the end of a `with` block on the result."""
        self._paused = True
        for part in self._parts:
            part.pause()
        block = contextlib.ExitStack()
        block.callback(self.resume)
        return block

    def resume(self) -> None:
        self._paused = False
        for part in self._parts:
            part.resume()

    def close(self) -> None:
        """Write what is held back, and remove every hook."""
        for part in self._parts:
            part.close()
        if now := session.existing():
            now.flush()

    def __enter__(self: W) -> W:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        self.close()


class NonfiniteError(FloatingPointError):
    """What `on_nonfinite="raise"` raises."""


def raise_if_harmful(leaves: Iterable[Entry], phase: str, name: str, step: int, rank: int, source: Any) -> None:
    for entry in filter(is_harmful, leaves):
        what = "a NaN" if entry["stats"].get("nan") else "an infinity"
        where = place(phase, name, entry["path"])
        raise NonfiniteError(f"{what} (non-finite value) in {where} on rank {rank} at step {step}, {source}")
