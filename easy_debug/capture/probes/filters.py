"""Which tensors a watcher records: those that match every include given, and no exclude."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from easy_debug import config
from easy_debug.adapters.registry import class_name
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import Selection, optional_pattern, parse_pattern, selects
from easy_debug.capture.recording import failures, gaps, lifetime
from easy_debug.capture.recording.drafts import Value
from easy_debug.capture.recording.session import Session, wants
from easy_debug.ranks.job import job
from easy_debug.schema.levels import parse_level
from easy_debug.tensors.torch_tensors import dtype_name

_DEEPEST = 16


def _several(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple, set, frozenset)) else [value]


def _types(value: Any) -> tuple[tuple[type, ...], re.Pattern[str]] | None:
    """Take classes, ops, and patterns for their names."""
    if value is None:
        return None
    classes = tuple(item for item in _several(value) if isinstance(item, type))
    others = [item for item in _several(value) if not isinstance(item, type)]
    return classes, parse_pattern([rf"^{re.escape(str(item))}\b" if callable(item) else item for item in others])


def _dtypes(value: Any) -> set[torch.dtype] | None:
    if value is None:
        return None
    found = {item: getattr(torch, dtype_name(item), None) for item in _several(value)}
    for item, dtype in found.items():
        if not isinstance(dtype, torch.dtype):
            raise EasyDebugError(f"{item!r} is not a dtype; give one such as torch.float32 or 'bfloat16'")
    return set(found.values())


class Filters:
    def __init__(
        self,
        level: str | None = None,
        steps: Any = None,
        ranks: Any = None,
        include: Any = None,
        exclude: Any = None,
        include_type: Any = None,
        exclude_type: Any = None,
        include_dtype: Any = None,
        exclude_dtype: Any = None,
        on_nonfinite: str = "record",
    ):
        if on_nonfinite not in ("record", "raise"):
            raise EasyDebugError(f"on_nonfinite={on_nonfinite!r} is not known; use 'record' or 'raise'")
        self.raises = on_nonfinite == "raise"
        self.level = None if level is None else parse_level(level)
        self.steps, self.ranks = Selection.of(steps), Selection.of(ranks)
        self._include, self._exclude = optional_pattern(include), optional_pattern(exclude)
        self._types = _types(include_type), _types(exclude_type)
        self._dtypes = _dtypes(include_dtype), _dtypes(exclude_dtype)
        self._answers: dict[Any, bool] = {}
        self._settings: config.Settings | None = None

    def open(self, step: int) -> Session | None:
        """Return where this step's records go, or None if it is not wanted."""
        if not config.enabled():
            return None
        settings, me = config.settings(), job.who()
        if settings is not self._settings:
            self._settings, self._answers = settings, {}
        if not (wants(settings, me, step) and selects(self.steps, step) and selects(self.ranks, me.rank)):
            return None
        try:
            return lifetime.current(settings, me)
        except OSError as error:
            gaps.owe("some steps", failures.failed(settings, f"step {step}", error), (step, step))
            return None

    def wants(self, names: tuple[str, ...], leaf: str, kind: Any, dtype: Any = None) -> bool:
        """`kind` is a module's class or an op's name."""
        key = (names, leaf, kind, dtype)
        if key not in self._answers:
            self._answers[key] = (
                self._wants_name(names, leaf) and self._wants_type(kind) and self._wants_dtype(dtype)
            )
        return self._answers[key]

    def _wants_name(self, names: tuple[str, ...], leaf: str) -> bool:
        assert self._settings
        texts = [*names, *(f"{name}.{leaf}" if name else leaf for name in names[:1] if leaf)]
        includes, excludes = (self._include, self._settings.include), (self._exclude, self._settings.exclude)
        if any(pattern and any(map(pattern.search, texts)) for pattern in excludes):
            return False
        return all(pattern is None or any(map(pattern.search, texts)) for pattern in includes)

    def _wants_type(self, kind: Any) -> bool:
        def matches(rule: Any) -> bool:
            if isinstance(kind, type):
                return issubclass(kind, rule[0]) or bool(rule[1].search(class_name(kind)))
            return kind is not None and bool(rule[1].search(kind))

        include, exclude = self._types
        return (include is None or matches(include)) and (exclude is None or not matches(exclude))

    def _wants_dtype(self, dtype: Any) -> bool:
        include, exclude = self._dtypes
        return (include is None or dtype in include) and (exclude is None or dtype not in exclude)


def tensors_in(value: Any, path: str = "", depth: int = 0) -> Iterator[Value]:
    """Yield the tensors in nested containers. Other objects, such as a cache, are not entered."""
    if isinstance(value, torch.Tensor):
        yield Value(path, value)
        return
    children: Any = ()
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, (tuple, list)):
        children = zip(value._fields, value) if hasattr(value, "_fields") else enumerate(value)  # type: ignore[union-attr]
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        children = [(item.name, getattr(value, item.name, None)) for item in dataclasses.fields(value)]
    for key, child in children if depth < _DEEPEST else ():
        yield from tensors_in(child, f"{path}.{key}" if path else str(key), depth + 1)
