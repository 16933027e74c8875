"""Hooks that stay out of the job's way: out of its copies, its pickles, and its compilers."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules import module as all_modules
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from easy_debug.adapters.frameworks.compile import keep_uncompiled, note_traced
from easy_debug.capture.recording import lifetime
from easy_debug.capture.recording.failures import warn_once
from easy_debug.capture.runtime.guard import absorb
from easy_debug.device.graph_capture import captures

Action = Callable[..., Any]
# By the id of its handle, which is its key in torch's tables.
_on_modules: weakref.WeakValueDictionary[int, Hook] = weakref.WeakValueDictionary()


class Hook:
    """What torch calls. `what` names that which the run would lack if the action failed."""

    # Or `torch.save` would warn of a tensor that has this hook.
    __torch_unserializable__ = True

    def __init__(self, what: str = "", action: Action | None = None, module: Any = None, first: bool = False):
        self._what, self._action, self._first = what, action, first
        self._module = None if module is None else weakref.ref(module)
        self._handle: Any = None
        # What Dynamo is to trace in the action's place.
        self.in_graph: Action | None = None
        # Whether a call goes unseen where this hook is traced.
        self.stands_for_call = True

    def __call__(self, subject: Any, *seen: Any) -> Any:
        if torch.compiler.is_compiling():
            if self.stands_for_call:
                note_traced(type(subject).__name__)
            if self.in_graph is not None:
                self.in_graph(subject, *seen)
            return None
        action = self._action
        if action is None:
            return None
        try:
            if captures.is_under_way:
                return _note_captured(subject)
            if self._module is None:
                return action(subject, *seen)
            if subject is self._module():  # DataParallel's replicas share the hooks.
                action(*seen)
        except Exception as error:
            absorb(self._what, error)
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        # One that something has carried to another module does nothing there.
        return Hook, ()

    def _tables(self) -> list[Any]:
        references = [self._handle.hooks_dict_ref, *self._handle.extra_dict_ref]
        return [table for reference in references if (table := reference()) is not None]

    def keep_place(self) -> bool:
        """Stay first or last, since the job's hooks may change the values. Return False if it has been cleared."""
        table = self._handle.hooks_dict_ref()
        if table is None or self._handle.id not in table:
            return False
        table.move_to_end(self._handle.id, last=not self._first)
        return True

    def is_on(self, tensor: torch.Tensor) -> bool:
        return self._handle.id in (tensor._backward_hooks or ())

    def carry(self, cargo: object) -> None:
        """Let the module own something, so that it ends when the module does. Copies do not get it."""
        vars(self._tables()[0])[f"cargo {self._handle.id}"] = cargo

    def remove(self) -> None:
        self._action = None
        self._handle.remove()
        for table in self._tables()[:1] if self._module else ():
            vars(table).pop(f"cargo {self._handle.id}", None)
        if _on_modules.pop(self._handle.id, None) and self._module:
            for table in self._tables():
                if not any(key in _on_modules for key in table):
                    vars(table).pop("__reduce_ex__", None)
                    vars(table).pop("values", None)


keep_uncompiled(Hook.__call__)


def _note_captured(subject: Any) -> None:
    """Nothing can be read during a capture, and no hook runs when the graph is replayed."""
    if isinstance(subject, (torch.nn.Module, torch.optim.Optimizer)):
        what, cause = "what a CUDA graph replays", "no hook runs then; run once without the graph"
        warn_once(what, f"cannot record {what}: {cause}.")
        lifetime.mark_unrecorded(what, cause)


def _jobs_own(table: weakref.ref[Any]) -> OrderedDict[int, Any]:
    return OrderedDict((key, hook) for key, hook in (table() or {}).items() if key not in _on_modules)


def _reduce_without_ours(table: weakref.ref[Any], protocol: int) -> tuple[Any, ...]:
    return OrderedDict, (), None, None, iter(_jobs_own(table).items())


def _values_without_ours(table: weakref.ref[Any]) -> Any:
    return _jobs_own(table).values()


def _on_module(hook: Hook, handle: Any) -> Hook:
    hook._handle = handle
    _on_modules[handle.id] = hook
    for table in hook._tables() if hook._module else ():
        # A module calls its hooks through `items`. Pickle and deepcopy read the first of these instead,
        # and TorchScript, fusing and quantising the second.
        table.__reduce_ex__ = functools.partial(_reduce_without_ours, weakref.ref(table))
        table.values = functools.partial(_values_without_ours, weakref.ref(table))
    return hook


def before_module(module: torch.nn.Module, what: str, action: Action, first: bool = False) -> Hook:
    """`action` gets the arguments and keyword arguments, before all other hooks or after them."""
    hook = Hook(what, action, module, first)
    return _on_module(hook, module.register_forward_pre_hook(hook, prepend=first, with_kwargs=True))


def after_module(module: torch.nn.Module, what: str, action: Action) -> Hook:
    """`action` gets the arguments and the output."""
    hook = Hook(what, action, module)
    return _on_module(hook, module.register_forward_hook(hook))


def before_any_module(what: str, action: Action) -> Hook:
    hook = Hook(what, action)
    return _on_module(hook, all_modules.register_module_forward_pre_hook(hook))


def after_any_module(what: str, action: Action) -> Hook:
    """It also runs when the module raises."""
    hook = Hook(what, action)
    return _on_module(hook, all_modules.register_module_forward_hook(hook, always_call=True))


def _registered(register: Callable[[Hook], Any], what: str, action: Action) -> Hook:
    hook = Hook(what, action)
    hook._handle = register(hook)
    return hook


def on_gradient(tensor: torch.Tensor, what: str, action: Action) -> Hook:
    return _registered(tensor.register_hook, what, action)


def before_node(node: Any, what: str, action: Action) -> Hook:
    """`action` gets the gradients of all outputs of an autograd node."""
    return _registered(node.register_prehook, what, action)


def on_any_registration(what: str, action: Action) -> list[Hook]:
    """`action` gets each module that is given a parameter or a child, and the key and the value."""
    kinds = (
        all_modules.register_module_parameter_registration_hook,
        all_modules.register_module_module_registration_hook,
    )
    hooks = [_registered(register, what, action) for register in kinds]
    for hook in hooks:
        hook.stands_for_call = False
    return hooks


def before_any_optimizer(what: str, action: Action) -> Hook:
    return _registered(register_optimizer_step_pre_hook, what, action)


def after_any_optimizer(what: str, action: Action) -> Hook:
    return _registered(register_optimizer_step_post_hook, what, action)


@contextlib.contextmanager
def lifted() -> Iterator[None]:
    """Take our hooks off all modules for a while."""
    hooks = list(_on_modules.items())
    entries = [(table, key, table.pop(key)) for key, hook in hooks for table in hook._tables() if key in table]
    try:
        yield
    finally:
        for table, key, entry in entries:
            if key in _on_modules:
                table[key] = entry
        for _, hook in hooks:
            hook.keep_place()
