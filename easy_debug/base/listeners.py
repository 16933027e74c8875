"""Callbacks that may come and go at any moment, even while they are being called."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


class Listeners:
    def __init__(self) -> None:
        self._callbacks: dict[object, Callable[..., object]] = {}

    def add(self, callback: Callable[..., object]) -> Callable[[], object]:
        """Return what removes it again."""
        key = object()
        self._callbacks[key] = callback
        return functools.partial(self._callbacks.pop, key, None)

    def call(self, *arguments: Any) -> None:
        for callback in list(self._callbacks.values()):
            callback(*arguments)

    def __len__(self) -> int:
        return len(self._callbacks)

    def clear(self) -> None:
        self._callbacks.clear()
