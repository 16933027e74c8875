"""What all watchers share: the hooks on optimizers, and the patches that adapters ask for."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from easy_debug.adapters import registry
from easy_debug.adapters.frameworks.compile import traced_classes
from easy_debug.adapters.interface import Adapter
from easy_debug.base.listeners import Listeners
from easy_debug.capture.runtime import autograd, hooks, patches
from easy_debug.capture.runtime.guard import absorb_from_adapter
from easy_debug.capture.runtime.imports import when_imported
from easy_debug.capture.runtime.updates import STEP_CODE, callers, updates
from easy_debug.device import accelerator
from easy_debug.device.graph_capture import captures
from easy_debug.ranks.job import job

# Calls of a model that an adapter tells of: with its arguments and keyword arguments, and with its output.
model_called, model_returned = Listeners(), Listeners()
# With the model that generates, and at the end also with its tokens.
generation_begins, generation_ends = Listeners(), Listeners()
# With a `Backward`.
backward_begins = Listeners()
compiling_begins = Listeners()
# These loop over lists that undoing changes. The garbage collector may end a watcher in the middle of one.
_LOOPS = (STEP_CODE, importlib._bootstrap._find_spec.__code__)  # type: ignore[attr-defined]


@dataclass
class Backward:
    # What `backward()` was called on, and whether one of the watchers has recorded that.
    roots: Sequence[Any]
    is_taken: bool = False


def _without_hooks(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with hooks.lifted():
        return original(*args, **kwargs)


def _before_backward(roots: Any, *args: Any, accumulate_grad: bool = False, **kwargs: Any) -> None:
    # Reentrant checkpointing calls `backward()` again from within.
    if not (autograd.is_recomputing() or captures.is_under_way):
        updates.note_pass()
        updates.only_returns_gradients = not accumulate_grad
        if accumulate_grad:
            backward_begins.call(Backward(roots))


def _after_backward(*args: Any, **kwargs: Any) -> None:
    if not autograd.is_recomputing():
        updates.only_returns_gradients = False


class _AdaptersJob:
    """The `Job` that one adapter gets. What fails in the adapter's callbacks is put down to its framework."""

    def __init__(self, adapter: Adapter, undo: list[Callable[[], object]]):
        self._adapter, self._undo = adapter, undo

    def _guarded(self, action: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        try:
            action(*args, **kwargs)
        except Exception as error:
            absorb_from_adapter(self._adapter, error)

    def _outside_capture(self, action: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        if not captures.is_under_way:
            self._guarded(action, *args, **kwargs)

    def when_imported(self, module: str, action: Callable[[Any], object]) -> None:
        self._undo.append(when_imported(module, lambda: self._guarded(action, sys.modules[module])))

    @property
    def updates_seen(self) -> int:
        return updates.seen

    def observe(
        self,
        owner: Any,
        name: str,
        before: Callable[..., object] | None = None,
        after: Callable[..., object] | None = None,
        failed: Callable[..., object] | None = None,
    ) -> None:
        actions = (
            action and functools.partial(self._outside_capture, action) for action in (before, after, failed)
        )
        self._undo.append(patches.observe(owner, name, *actions).undo)

    def override(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self._undo.append(patches.override(owner, name, function).undo)

    def hide_during(self, module: str, name: str) -> None:
        self.when_imported(
            module, lambda owner: self._undo.append(patches.Patch(owner, name, _without_hooks).undo)
        )

    def is_ours(self, hook: Any) -> bool:
        return isinstance(hook, hooks.Hook)

    def model_called(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        model_called.call(model, args, kwargs)

    def model_returned(self, model: Any, output: Any) -> None:
        model_returned.call(model, output)

    def generation_begins(self, model: Any) -> None:
        generation_begins.call(model)

    def generation_ends(self, model: Any, tokens: Any) -> None:
        generation_ends.call(model, tokens)

    def compiling_begins(self) -> None:
        compiling_begins.call()

    def step_is(self, count: int) -> None:
        job.note_frameworks_step(count)

    def before_update(self, optimizer: Any, skipped: bool = False) -> None:
        updates.before_update(optimizer, skipped)

    def after_update(self, optimizer: Any) -> None:
        updates.after_update(optimizer)

    def update_begins(self, optimizer: Any) -> None:
        updates.begin_in_parts(optimizer)

    def update_ends(self, completed: bool = True) -> None:
        updates.end_in_parts(completed)

    def loss_is_scaled(self, scale: Callable[[], float] | None = None) -> None:
        updates.note_loss_scale(scale)


class SharedPatches:
    """In place for as long as anything is watched."""

    def __init__(self) -> None:
        self._users: set[object] = set()
        self._undo: list[Callable[[], object]] = []

    def acquire(self, user: object) -> None:
        self._users.add(user)
        if self._undo:
            return
        updates.loss_is_scaled = False
        self._undo.append(registry.failed.add(absorb_from_adapter))
        self._undo.append(hooks.before_any_optimizer("the gradients", updates.before_step).remove)
        self._undo.append(hooks.after_any_optimizer("the end of a step", updates.after_step).remove)
        self._undo.append(
            patches.observe(
                torch.autograd, autograd.RUN_BACKWARD, _before_backward, _after_backward, _after_backward
            ).undo
        )
        self._observe_graph_captures()
        for adapter in registry.overriding("attach"):
            self._attach(adapter)

    def _observe_graph_captures(self) -> None:
        graph = accelerator.graph_class()

        def ended(result: Any, *args: Any, **kwargs: Any) -> None:
            captures.end(*args)

        self._undo.append(captures.forget)
        self._undo.append(patches.observe(graph, "capture_begin", captures.begin, failed=captures.end).undo)
        self._undo.append(patches.observe(graph, "capture_end", after=ended, failed=captures.end).undo)

    def _attach(self, adapter: Adapter) -> None:
        adapters_job = _AdaptersJob(adapter, self._undo)
        adapters_job.when_imported(adapter.framework, lambda _: adapter.attach(adapters_job))

    def release(self, user: object) -> None:
        self._users.discard(user)
        if self._users or any(frame.f_code in _LOOPS for frame in callers()):
            return
        traced_classes.clear()
        while self._undo:
            self._undo.pop()()


shared_patches = SharedPatches()
