"""The adapters, and the questions about tensors and calls that all of them are asked."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from easy_debug.adapters.interface import Adapter, Pass
from easy_debug.base.listeners import Listeners
from easy_debug.base.plugins import classes_in
from easy_debug.schema.layouts import Layout

# Called with an adapter and the exception that it raised, most likely on a version of its framework that is new to it.
failed = Listeners()


@functools.cache
def all_adapters() -> list[Adapter]:
    return [kind() for kind in classes_in("easy_debug.adapters.frameworks", Adapter)]


@functools.cache
def overriding(member: str) -> list[Adapter]:
    return [
        adapter for adapter in all_adapters() if getattr(type(adapter), member) is not getattr(Adapter, member)
    ]


def active(member: str) -> list[Adapter]:
    """Return the adapters of imported frameworks that have something to say on a member of the interface."""
    return [adapter for adapter in overriding(member) if adapter.framework in sys.modules]


class Question:
    """Asks all active adapters one thing. One that fails is reported, and counts as silent."""

    def __init__(self, member: str):
        self._asked = [(adapter, getattr(adapter, member)) for adapter in active(member)]

    def __bool__(self) -> bool:
        return bool(self._asked)

    def all(self, *arguments: Any, each_is_many: bool = False) -> list[Any]:
        answers: list[Any] = []
        for adapter, ask in self._asked:
            try:
                answer: Iterable[Any] | None = ask(*arguments)
                if answer is not None:
                    answers += answer if each_is_many else [answer]
            except Exception as error:
                if not failed:
                    raise
                failed.call(adapter, error)
        return answers

    def items(self, *arguments: Any) -> list[Any]:
        return self.all(*arguments, each_is_many=True)

    def first(self, *arguments: Any) -> Any:
        answers = self.all(*arguments) if self._asked else None
        return answers[0] if answers else None


def local_part(tensor: Any) -> tuple[Any, Layout | None]:
    """Return the plain tensor that this rank holds, and its layout if it is a shard."""
    torch = sys.modules["torch"]
    if type(tensor) is torch.Tensor or type(tensor) is torch.nn.Parameter:
        return tensor, None
    for adapter in active("local_part"):
        if part := adapter.local_part(tensor):
            plain, inner_layout = local_part(part[0])
            return plain, part[1] or inner_layout
    return tensor, None


def gathered(tensor: Any) -> Any:
    for adapter in active("gathered"):
        if (whole := adapter.gathered(tensor)) is not None:
            return whole
    return tensor


@functools.cache
def is_dispatching_class(kind: type) -> bool:
    return any(kind.__name__ in adapter.tensor_classes for adapter in all_adapters())


def class_name(kind: type) -> str:
    """Return the name of a module's class as the user knows it."""
    adapters = overriding("made_class")
    return next(base.__name__ for base in kind.__mro__ if not any(a.made_class(base) for a in adapters))


def hides_inside(module: Any) -> bool:
    return any(Question("hides_inside").all(module))


def current_pass() -> Pass:
    return max(Question("current_pass").all(), key=lambda found: found.is_rehearsal, default=Pass())


@functools.cache
def caller_label(path: str) -> str | None:
    """Return the framework that a source file belongs to."""
    adapters = overriding("source_folder")
    return next((adapter.label for adapter in adapters if f"/{adapter.source_folder}/" in path), None)


def calling_module(frame: FrameType) -> Any:
    """Return the module for which a framework's frame makes a collective."""
    label = caller_label(frame.f_code.co_filename)
    is_asked = any(adapter.label == label for adapter in overriding("calling_module"))
    return Question("calling_module").first(frame) if is_asked else None


@functools.cache
def plumbing() -> frozenset[str]:
    return frozenset(package for adapter in all_adapters() for package in adapter.plumbing)
