"""Sees optimizers step, and tells the clocks that count them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from easy_debug.adapters.holdings import plain_optimizer
from easy_debug.base.listeners import Listeners
from easy_debug.capture.recording import lifetime
from easy_debug.capture.runtime.clock import Clock, Update, all_clocks
from easy_debug.capture.runtime.guard import guarded
from easy_debug.ranks.job import job
from easy_debug.schema.events import LossScale, SkippedStep

# The function that torch puts around every optimizer's step, and that runs its hooks.
STEP_CODE = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _outer_optimizers() -> list[Any]:
    """Return the optimizers whose `step` called the one whose hook is running, as a subclass or a wrapper does."""
    steps = [frame for frame in callers() if frame.f_code is STEP_CODE]
    return [frame.f_locals["args"][0] for frame in steps[1:]]


def _clocks_of(optimizer: Any, outer: list[Any]) -> list[Clock]:
    return [clock for clock in all_clocks() if clock.counts(optimizer) and not any(map(clock.counts, outer))]


@dataclass
class _InParts:
    """A step that a framework makes by several steps of optimizers."""

    optimizer: Any
    clocks: list[Clock]
    groups: list[dict[str, Any]]
    has_begun: bool = False

    def next_part(self, part: Any, skipped: bool) -> Update:
        is_first, self.has_begun = not self.has_begun, True
        return Update(self.optimizer, self.groups, skipped, part, is_first)


class Updates:
    def __init__(self) -> None:
        self.seen = 0
        self.loss_is_scaled = False
        # Whether `autograd.grad` is running, whose results no optimizer is given.
        self.only_returns_gradients = False
        # Called with each optimizer that is about to step, before any clock hears of it.
        self.stepping = Listeners()
        self._scale_told: tuple[str, float] | None = None
        self._in_parts: _InParts | None = None

    def note_pass(self) -> None:
        for clock in all_clocks():
            clock.note_pass()

    def _begin(self, optimizer: Any, outer: list[Any]) -> list[Clock]:
        self.seen += 1
        if not outer:
            self.stepping.call(optimizer)
        return _clocks_of(optimizer, outer)

    def _gradients_are_ready(self, clocks: list[Clock], update: Update) -> None:
        # Emptied, since a closure may be called many times.
        while clocks:
            guarded("the gradients", clocks.pop(0).before_update, update)
        # Not earlier: under torch.compile, these gradients may be the first that the run hears of.
        if update.skipped and (session := lifetime.existing()):
            session.recorder.event(SkippedStep(job.step))

    def before_step(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Torch's hook. With a closure there are no gradients yet, so it returns one that tells us when there are."""
        parts, outer = self._in_parts, _outer_optimizers()
        if parts is None:
            clocks = self._begin(optimizer, outer)
        else:
            self.seen += 1
            clocks = [] if outer else list(parts.clocks)
        if not clocks:
            return None
        # A fused optimizer is called even after an overflow, and skips by itself.
        found_inf = getattr(optimizer, "found_inf", None)
        skipped = found_inf is not None and bool(found_inf.item())
        update = (
            Update(optimizer, optimizer.param_groups, skipped)
            if parts is None
            else parts.next_part(optimizer, skipped)
        )
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._gradients_are_ready(clocks, update)
            return None

        def then_record(*closure_args: Any, **closure_kwargs: Any) -> Any:
            loss = closure(*closure_args, **closure_kwargs)
            guarded("the gradients", self._gradients_are_ready, clocks, update)
            return loss

        if len(args) > 1:
            return (args[0], then_record, *args[2:]), kwargs
        return args, kwargs | {"closure": then_record}

    def after_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        for clock in () if self._in_parts else _clocks_of(optimizer, _outer_optimizers()):
            clock.after_update(optimizer)

    def before_update(self, optimizer: Any, skipped: bool = False) -> None:
        """For a step that runs none of torch's hooks."""
        optimizer = plain_optimizer(optimizer)
        if self._in_parts is None:
            self._gradients_are_ready(
                self._begin(optimizer, []), Update(optimizer, optimizer.param_groups, skipped)
            )

    def after_update(self, optimizer: Any) -> None:
        optimizer = plain_optimizer(optimizer)
        for clock in () if self._in_parts else _clocks_of(optimizer, []):
            clock.after_update(optimizer)

    def begin_in_parts(self, optimizer: Any) -> None:
        optimizer = plain_optimizer(optimizer)
        self._in_parts = _InParts(optimizer, self._begin(optimizer, []), list(optimizer.param_groups))

    def end_in_parts(self, completed: bool) -> None:
        parts, self._in_parts = self._in_parts, None
        if parts is None or not completed:
            return
        if not parts.has_begun:
            self._gradients_are_ready(list(parts.clocks), parts.next_part(parts.optimizer, skipped=True))
        for clock in parts.clocks:
            clock.after_update(parts.optimizer)

    def note_loss_scale(self, scale: Callable[[], float] | None) -> None:
        self.loss_is_scaled = True
        session = lifetime.existing()
        if scale is not None and session is not None:
            told = session.writer.id, scale()
            if told != self._scale_told:
                self._scale_told = told
                session.recorder.event(LossScale(job.step, told[1]))


updates = Updates()
