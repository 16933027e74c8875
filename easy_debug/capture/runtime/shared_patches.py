"""What all watchers share: the hooks on optimizers, and the patches that adapters ask for."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from easy_debug.adapters import registry
from easy_debug.adapters.frameworks.compile import traced_classes
from easy_debug.base.listeners import Listeners
from easy_debug.capture.runtime import hooks, patches
from easy_debug.capture.runtime.guard import absorb
from easy_debug.capture.runtime.imports import when_imported
from easy_debug.capture.runtime.updates import STEP_CODE, callers, updates

# Calls of a model that an adapter tells of: with its arguments and keyword arguments, and with its output.
model_called, model_returned = Listeners(), Listeners()
# These loop over lists that undoing changes. The garbage collector may end a watcher in the middle of one.
_LOOPS = (STEP_CODE, importlib._bootstrap._find_spec.__code__)  # type: ignore[attr-defined]


def _without_hooks(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with hooks.lifted():
        return original(*args, **kwargs)


class SharedPatches:
    """In place for as long as anything is watched. This is the `Job` that adapters get."""

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._undo: list[Callable[[], object]] = []

    def acquire(self, user: object) -> None:
        self._users.add(user)
        if self._undo:
            return
        updates.loss_is_scaled = False
        self._undo.append(hooks.before_any_optimizer("the gradients", updates.before_step).remove)
        self._undo.append(hooks.after_any_optimizer("the end of a step", updates.after_step).remove)
        for adapter in registry.overriding("attach"):
            self._when_imported(adapter.framework, functools.partial(adapter.attach, self))

    def release(self, user: object) -> None:
        self._users.discard(user)
        if self._users or any(frame.f_code in _LOOPS for frame in callers()):
            return
        traced_classes.clear()
        while self._undo:
            self._undo.pop()()

    def _when_imported(self, module: str, action: Callable[[], object]) -> None:
        def guarded_action() -> None:
            try:
                action()
            except Exception as error:
                absorb(f"what {module} does", error, whole_run=True)

        self._undo.append(when_imported(module, guarded_action))

    @property
    def updates_seen(self) -> int:
        return updates.seen

    def observe(
        self,
        owner: Any,
        name: str,
        before: Callable[..., object] | None = None,
        after: Callable[..., object] | None = None,
    ) -> None:
        self._undo.append(patches.observe(owner, name, before, after).undo)

    def override(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self._undo.append(patches.override(owner, name, function).undo)

    def hide_during(self, module: str, name: str) -> None:
        def patch() -> None:
            self._undo.append(patches.Patch(sys.modules[module], name, _without_hooks).undo)

        self._when_imported(module, patch)

    def is_ours(self, hook: Any) -> bool:
        return isinstance(hook, hooks.Hook)

    def model_called(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        model_called.call(model, args, kwargs)

    def model_returned(self, model: Any, output: Any) -> None:
        model_returned.call(model, output)

    def before_update(self, optimizer: Any, skipped: bool = False) -> None:
        updates.before_update(optimizer, skipped)

    def after_update(self, optimizer: Any) -> None:
        updates.after_update(optimizer)

    def loss_is_scaled(self, scale: Callable[[], float] | None = None) -> None:
        updates.note_loss_scale(scale)


shared_patches = SharedPatches()
