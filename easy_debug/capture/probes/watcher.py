"""What all watchers have in common."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, TypeVar

from easy_debug.base.errors import NonfiniteError
from easy_debug.capture.recording import lifetime
from easy_debug.schema.record import Record
from easy_debug.schema.roles import place

SomeWatcher = TypeVar("SomeWatcher", bound="Watcher")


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
        lifetime.flush_recorder()

    def __enter__(self: SomeWatcher) -> SomeWatcher:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        session = lifetime.existing()
        if error is None or session is None or session.recorder.patience.is_limited:
            self.close()
            return
        session.recorder.patience.is_limited = True
        try:
            self.close()
        finally:
            session.recorder.patience.is_limited = False


def nonfinite_error(is_nan: bool, where: str, rank: int, step: int, source: str | None) -> NonfiniteError:
    what = "a NaN" if is_nan else "an infinity"
    return NonfiniteError(f"{what} (non-finite value) in {where} on rank {rank} at step {step}, {source}")


def raise_if_harmful(record: Record, rank: int) -> None:
    for leaf in record.leaves:
        if leaf.is_harmful:
            where = place(record.role, record.name, leaf.path)
            raise nonfinite_error(bool(leaf.counts.nan), where, rank, record.step, record.source)
