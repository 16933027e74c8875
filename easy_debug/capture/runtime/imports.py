"""Calls back when the job imports a module, so that we never have to import it first."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from easy_debug.base.listeners import Listeners

_awaited: dict[str, Listeners] = {}
# Modules that have run, though Python has not yet marked them as done.
_arriving: set[str] = set()


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec):
        self._spec, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader is not None
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        _arrived(self._spec.name)


class _RunningSpec(ModuleSpec):
    """The spec of a module that was already running when we asked for it. Python marks here when it is done."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value:
            self.__class__ = ModuleSpec  # type: ignore[assignment]
            if self.name in sys.modules:
                _arrived(self.name)


def _arrived(name: str) -> None:
    if listeners := _awaited.pop(name, None):
        _tidy()
        _arriving.add(name)
        try:
            listeners.call()
        finally:
            _arriving.discard(name)


class _Finder:
    def __init__(self) -> None:
        self._asking: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # Another library's finder may ask all others in turn, as this one does.
        if name not in _awaited or name in self._asking:
            return None
        self._asking.add(name)
        try:
            specs = (
                finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec")
            )
            spec = next(filter(None, specs), None)
        finally:
            self._asking.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


_finder = _Finder()


def _tidy() -> None:
    if not any(_awaited.values()):
        _awaited.clear()
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(_finder)


def when_imported(name: str, callback: Callable[[], object]) -> Callable[[], None]:
    """Call back now if the module is there, or else right after it has run. Return what cancels that."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if getattr(spec, "_initializing", False) and name not in _arriving and isinstance(spec, ModuleSpec):
        spec.__class__ = _RunningSpec
    elif name in sys.modules:
        callback()
        return lambda: None
    remove = _awaited.setdefault(name, Listeners()).add(callback)
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)

    def cancel() -> None:
        remove()
        _tidy()

    return cancel
