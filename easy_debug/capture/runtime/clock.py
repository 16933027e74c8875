"""When a step ends: after the optimizer has stepped, or a loss scaler has skipped it."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from easy_debug.base.errors import EasyDebugError
from easy_debug.capture.recording import session
from easy_debug.capture.recording.recorder import Recorder
from easy_debug.ranks.job import job

_clocks: list[Clock] = []
_undo: list[Callable[[], Any]] = []
# Called with each optimizer that is about to step, for those who look for optimizers.
lookouts: list[Callable[[Any], None]] = []


class _Scaling:
    """What is known of the job's loss scaler."""

    in_use = False
    stepped = False
    told: tuple[Any, float] | None = None


def uses_loss_scaler() -> bool:
    return _Scaling.in_use


def plain_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside wrappers, such as Accelerate's, which run no hooks themselves."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise EasyDebugError(
            f"a {type(optimizer).__name__} is not a torch optimizer; leave it out and call set_step"
        )
    return optimizer


class Clock:
    """A watcher's count of steps. One without a model or an optimizer counts only if no other does."""

    def __init__(self, on_gradients: Callable[[Any, bool], None] | None = None):
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._on_gradients = on_gradients
        job.forget_other_runs_steps()
        self._step, self._sets_seen = job.step, job.steps_set
        self._stepped: set[int] = set()
        self._was_set = self._due = False
        _install()
        _clocks.append(self)

    def close(self) -> None:
        if self in _clocks:
            _clocks.remove(self)
        while _undo and not _clocks:
            _undo.pop()()

    @property
    def follows(self) -> bool:
        """Whether another clock does the counting."""
        if self.optimizers:
            return False
        if self._on_gradients:
            return any(clock.optimizers for clock in _clocks)
        return any(clock._on_gradients for clock in _clocks) or self is not next(iter(_clocks), self)

    def now(self) -> int:
        if self._sets_seen != job.steps_set:
            self._step, self._sets_seen = job.step, job.steps_set
            self._was_set, self._due = True, False
            self._stepped.clear()
        elif not self.optimizers and self.follows:
            self._step = job.step
        return self._step

    def forward(self, continues: bool = False) -> int:
        """Return the step of a forward pass that begins. `continues` marks a later micro-batch of a pipeline."""
        self.now()
        if self.follows:
            for clock in _clocks:
                if clock.optimizers and clock.now() == job.step and clock._due:
                    clock._advance()
            return self.now()
        if self._due and not continues:
            self._advance()
        self._due = not self.optimizers
        return self._step

    def _advance(self) -> None:
        self._step, self._was_set, self._due = self._step + 1, False, False
        self._stepped.clear()
        job.count_step(self._step)
        if now := session.existing():
            now.flush()

    def _owns(self, optimizer: Any) -> bool:
        return optimizer in self.optimizers or (self._on_gradients is None and not self.follows)

    def _before(self, optimizer: Any, skipped: bool) -> None:
        self.now()
        if id(optimizer) in self._stepped:
            self._advance()
        if self._on_gradients:
            self._on_gradients(optimizer, skipped)

    def _after(self, optimizer: Any) -> None:
        self.now()
        self._stepped.add(id(optimizer))
        self._due = True
        # After set_step, what the job dumps below optimizer.step() still belongs to the step that it set.
        if len(self._stepped) >= len(self.optimizers) and not self._was_set:
            self._advance()
        elif now := session.existing():
            now.flush()


def _outer_optimizers() -> list[Any]:
    """Return the optimizers whose step() this hook's step() was called from."""
    frame: Any = sys._getframe(2)
    code, found = frame.f_code, []
    while (frame := frame.f_back) is not None:
        if frame.f_code is code:
            found.append(frame.f_locals["args"][0])
    return found


def _owners(optimizer: Any, outer: list[Any]) -> list[Clock]:
    return [clock for clock in _clocks if clock._owns(optimizer) and not any(map(clock._owns, outer))]


def _tell(kind: str, **fields: Any) -> None:
    if now := session.existing():
        now.part(Recorder).event(kind, step=job.step, **fields)


def _before_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return None
    outer = _outer_optimizers()
    for lookout in lookouts if not outer else ():
        lookout(optimizer)
    owners = _owners(optimizer, outer)
    _Scaling.stepped = True
    # A fused optimizer is called even after an overflow, and skips by itself.
    found_inf = getattr(optimizer, "found_inf", None)
    skipped = bool(owners and found_inf is not None and found_inf.item())
    if skipped:
        _tell("skipped")
    closure = args[1] if len(args) > 1 else kwargs.get("closure")

    def gradients_are_ready() -> None:
        while owners:
            owners.pop(0)._before(optimizer, skipped)

    if not (owners and callable(closure)):
        return gradients_are_ready()

    def then_record(*its_args: Any, **its_kwargs: Any) -> Any:
        loss = closure(*its_args, **its_kwargs)
        gradients_are_ready()
        return loss

    return (
        ((args[0], then_record, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": then_record})
    )


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        for clock in _owners(optimizer, _outer_optimizers()):
            clock._after(optimizer)


def _scale(original: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    _Scaling.in_use |= scaler.is_enabled()
    return original(scaler, *args, **kwargs)


def _scaler_step(original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    if not scaler.is_enabled():
        return original(scaler, optimizer, *args, **kwargs)
    if (now := session.existing()) and _Scaling.told != (told := (now.writer.id, scaler.get_scale())):
        _Scaling.told = told
        _tell("scaler", scale=told[1])
    _Scaling.stepped = False
    result = original(scaler, optimizer, *args, **kwargs)
    if not _Scaling.stepped and isinstance(optimizer, torch.optim.Optimizer):
        _tell("skipped")
        for clock in _owners(inner := plain_optimizer(optimizer), []):
            clock._before(inner, True)
            clock._after(inner)
    return result


def _install() -> None:
    if _undo:
        return
    _Scaling.in_use = False
    _undo.append(register_optimizer_step_pre_hook(_before_step).remove)
    _undo.append(register_optimizer_step_post_hook(_after_step).remove)
    # A scaler that skips a step calls no hook, so it can only be seen from outside.
    for name, wrapper in (("scale", _scale), ("step", _scaler_step)):
        original = getattr(torch.amp.GradScaler, name)
        setattr(torch.amp.GradScaler, name, _method(wrapper, original))
        _undo.append(functools.partial(setattr, torch.amp.GradScaler, name, original))


def _method(wrapper: Any, original: Any) -> Any:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return method
