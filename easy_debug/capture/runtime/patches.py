"""Replaces attributes of other libraries, so that we and they may undo our patches in any order."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

from easy_debug.adapters.frameworks.compile import keep_uncompiled
from easy_debug.capture.runtime.guard import absorb, guarded

keep_uncompiled(guarded)

_INHERITED = object()
# The wrappers of patches that were undone under another library's, each with what it had replaced.
_spent: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _beneath_spent(attribute: Any) -> Any:
    while inspect.isfunction(attribute) and attribute in _spent:
        attribute = _spent[attribute]
    return attribute


class Patch:
    """Sends calls of a function or plain method to `around(original, *args, **kwargs)`."""

    def __init__(self, owner: Any, name: str, around: Callable[..., Any]):
        self._owner, self._name = owner, name
        self._around: Callable[..., Any] | None = around
        self._replaced = _beneath_spent(vars(owner).get(name, _INHERITED))
        self._restore()
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            # Traced, our code would break the job's graph.
            around = None if torch.compiler.is_compiling() else self._around
            return original(*args, **kwargs) if around is None else around(original, *args, **kwargs)

        # They call the job's own function, which is compiled as it would be without us.
        keep_uncompiled(wrapper, with_callees=False)
        keep_uncompiled(around, with_callees=False)
        self._wrapper = weakref.ref(wrapper)
        setattr(owner, name, wrapper)

    def _restore(self) -> None:
        if self._replaced is not _INHERITED:
            setattr(self._owner, self._name, self._replaced)
        elif self._name in vars(self._owner):
            delattr(self._owner, self._name)

    def undo(self) -> None:
        """Under a later patch, the wrapper has to stay. It then only passes calls on."""
        self._around = None
        wrapper = self._wrapper()
        if wrapper is None:
            return
        _spent[wrapper] = self._replaced
        if vars(self._owner).get(self._name) is wrapper:
            self._replaced = _beneath_spent(self._replaced)
            self._restore()


def observe(
    owner: Any,
    name: str,
    before: Callable[..., object] | None = None,
    after: Callable[..., object] | None = None,
    failed: Callable[..., object] | None = None,
) -> Patch:
    """Call these, guarded, with the arguments of each call. `after` gets the result first."""
    what = f"a call of {name}"

    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if before:
            guarded(what, before, *args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException:
            if failed:
                guarded(what, failed, *args, **kwargs)
            raise
        if after:
            guarded(what, after, result, *args, **kwargs)
        return result

    return Patch(owner, name, around)


def override(owner: Any, name: str, function: Callable[..., Any]) -> Patch:
    """Answer in a function's place, and leave it to the original if that fails."""

    def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            absorb(f"a call of {name}", error)
        return original(*args, **kwargs)

    return Patch(owner, name, around)
