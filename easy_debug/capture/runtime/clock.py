"""Counts steps. A step ends when its optimizers have stepped, or without any when the model is called again."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from easy_debug.capture.recording import lifetime
from easy_debug.ranks.job import job

# In the order in which they were made.
_clocks: dict[Clock, None] = {}


def all_clocks() -> list[Clock]:
    return list(_clocks)


class Clock:
    """A watcher's count of steps. One without a model or an optimizer counts only if no other does."""

    def __init__(self, on_gradients: Callable[[Any, bool], None] | None = None):
        """A model's watcher gives `on_gradients`, which gets the optimizer and whether it skips the step."""
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._on_gradients = on_gradients
        job.forget_other_runs_steps()
        self._step, self._sets_seen = job.step, job.steps_set
        # The ids of the optimizers that have stepped in this step.
        self._stepped: set[int] = set()
        # Whether `set_step` chose this step, and whether the next forward pass begins a new one.
        self._was_set = self._is_over = False
        _clocks[self] = None

    def close(self) -> None:
        _clocks.pop(self, None)

    @property
    def follows(self) -> bool:
        """Whether another clock does the counting."""
        if self.optimizers:
            return False
        clocks = all_clocks()
        if self._on_gradients:
            return any(clock.optimizers for clock in clocks)
        return any(clock._on_gradients for clock in clocks) or self is not next(iter(clocks), self)

    def now(self) -> int:
        if self._sets_seen != job.steps_set:
            self._step, self._sets_seen = job.step, job.steps_set
            self._was_set, self._is_over = True, False
            self._stepped.clear()
        elif self._step != job.step and self.follows:
            self._step = job.step
        return self._step

    def forward(self, continues: bool = False) -> int:
        """Return the step of a forward pass that begins. `continues` marks a later micro-batch of a pipeline."""
        self.now()
        if self.follows:
            for clock in all_clocks():
                if clock.optimizers and clock.now() == job.step and clock._is_over:
                    clock._advance()
            return self.now()
        if self._is_over and not continues:
            self._advance()
        self._is_over = not self.optimizers
        return self._step

    def _advance(self) -> None:
        self._step, self._was_set, self._is_over = self._step + 1, False, False
        self._stepped.clear()
        job.count_step(self._step)
        lifetime.flush_recorder()

    def counts(self, optimizer: Any) -> bool:
        return optimizer in self.optimizers or (self._on_gradients is None and not self.follows)

    def before_update(self, optimizer: Any, skipped: bool) -> None:
        self.now()
        if id(optimizer) in self._stepped:
            self._advance()
        if self._on_gradients:
            self._on_gradients(optimizer, skipped)

    def after_update(self, optimizer: Any) -> None:
        self.now()
        self._stepped.add(id(optimizer))
        self._is_over = True
        # After set_step, what the job dumps below optimizer.step() still belongs to the step that it set.
        if len(self._stepped) >= len(self.optimizers) and not self._was_set:
            self._advance()
        else:
            lifetime.flush_recorder()
