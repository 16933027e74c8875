"""Hooks on modules that stay out of the job's way: out of its copies, its pickles, and its compilers."""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch

_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_forward_pre_hooks_with_kwargs")
# The ids of our handles, which are the keys of those tables.
_ours: set[int] = set()
_traced = False


def was_traced() -> bool:
    """Whether torch.compile has met one of our hooks, which then sees nothing."""
    return _traced


def _note_tracing() -> bool:
    """Dynamo runs this for real while it traces a hook."""
    global _traced
    _traced = True
    return True


_note_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _Hook:
    def __init__(self, module: torch.nn.Module, action: Callable[..., None]):
        self.module, self.action = weakref.ref(module), action

    def __call__(self, module: Any, *seen: Any) -> None:
        if torch.compiler.is_compiling():
            _note_tracing()
        elif module is self.module():  # DataParallel's replicas share the hooks.
            self.action(*seen)


def _without_ours(table: weakref.ref[Any], protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter([item for item in (table() or {}).items() if item[0] not in _ours])


def _scripting_without_hooks(create: Any, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    """TorchScript would try to compile our hooks."""
    tables = [vars(module).get(name, {}) for module in model.modules() for name in _TABLES]
    lifted = [(table, key, table.pop(key)) for table in tables for key in _ours.intersection(table)]
    try:
        return create(model, *args, **kwargs)
    finally:
        for table, key, hook in lifted:
            table[key] = hook


class Hooks:
    def __init__(self) -> None:
        self._handles: list[tuple[Any, bool]] = []
        self._tables: list[weakref.ref[Any]] = []

    def before(self, module: torch.nn.Module, action: Callable[..., None], first: bool = False) -> None:
        """`action` gets the arguments and keyword arguments, before all other hooks or after them."""
        hook = _Hook(module, action)
        self._keep(module, module.register_forward_pre_hook(hook, prepend=first, with_kwargs=True), first)

    def after(self, module: torch.nn.Module, action: Callable[..., None]) -> None:
        self._keep(module, module.register_forward_hook(_Hook(module, action)), False)

    def _keep(self, module: torch.nn.Module, handle: Any, first: bool) -> None:
        if not _ours:
            scripting = torch.jit._recursive
            scripting.create_script_module = functools.partial(
                _scripting_without_hooks, scripting.create_script_module
            )
        _ours.add(handle.id)
        self._handles.append((handle, first))
        for table in (getattr(module, name) for name in _TABLES):
            # Pickle and deepcopy look this up on the instance.
            table.__reduce_ex__ = functools.partial(_without_ours, weakref.ref(table))
            self._tables.append(weakref.ref(table))

    def keep_places(self) -> None:
        """Hooks that the job added since may change the values, and we want what the next module gets."""
        for handle, first in self._handles:
            if (table := handle.hooks_dict_ref()) and handle.id in table:
                table.move_to_end(handle.id, last=not first)

    def remove(self) -> None:
        global _traced
        for handle, _ in self._handles:
            handle.remove()
            _ours.discard(handle.id)
        for table in (reference() for reference in self._tables):
            if table is not None and _ours.isdisjoint(table):
                vars(table).pop("__reduce_ex__", None)
        if self._handles and not _ours:
            scripting, _traced = torch.jit._recursive, False
            scripting.create_script_module = scripting.create_script_module.args[0]
        self._handles, self._tables = [], []
