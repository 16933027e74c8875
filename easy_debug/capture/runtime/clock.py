"""Counts steps. A step ends when its optimizers have stepped, or without any when the model is called again."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from easy_debug.adapters import holdings
from easy_debug.base.listeners import Listeners
from easy_debug.capture.recording import lifetime
from easy_debug.ranks.job import job

# In the order in which they were made.
_clocks: dict[Clock, None] = {}
# Called before a watched model's update, for the models that have no optimizer of their own.
before_any_update = Listeners()
# Optimizers whose models have not yet been called. Until then, the passes of other models are no steps.
awaited_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()


def all_clocks() -> list[Clock]:
    return list(_clocks)


class Update(NamedTuple):
    """An optimizer's step that is about to be made, or one part of it."""

    optimizer: Any
    # All of its groups. A framework may show it only some at a time.
    groups: list[dict[str, Any]]
    skipped: bool = False
    # Where a framework makes the step in parts, the optimizer of this part.
    part: Any = None
    is_first: bool = True

    @property
    def stepping(self) -> Any:
        return self.optimizer if self.part is None else self.part


class Clock:
    """A watcher's count of steps. One without a model or an optimizer counts only if no other does."""

    def __init__(
        self, on_gradients: Callable[[Update], None] | None = None, on_updated: Callable[[], None] | None = None
    ):
        """A model's watcher gives both, to be called before and after each update."""
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._on_gradients, self._on_updated = on_gradients, on_updated
        job.forget_other_runs_steps()
        self._step, self._sets_seen = job.step, job.steps_set
        # The ids of the optimizers that have stepped in this step.
        self._stepped: set[int] = set()
        # Whether `set_step` chose this step, and whether the next forward pass begins a new one.
        self._was_set = self._is_over = False
        # The ids of the optimizers that have stepped since the last pass. None if this step has had no pass.
        self._since_pass: set[int] | None = None
        self._is_rehearsing = self._has_evaluated = False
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
            return bool(awaited_optimizers) or any(clock.optimizers for clock in clocks)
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
        self._since_pass, self._has_evaluated = None, False
        job.count_step(self._step)
        lifetime.end_step()

    def counts(self, optimizer: Any) -> bool:
        return optimizer in self.optimizers or (self._on_gradients is None and not self.follows)

    def note_pass(self, trains: bool = True) -> None:
        self._has_evaluated |= not trains
        if trains:
            self._since_pass = set()

    def _is_no_step(self, update: Update) -> bool:
        """`get_state_dict` steps on zeros and without a pass, only to make the moments."""
        has_trained = self._since_pass is not None and id(update.optimizer) not in self._since_pass
        if has_trained or update.skipped:
            return False
        gradients = holdings.gradients(update.stepping)
        # An optimizer that needs no gradients may go by evaluations alone.
        return holdings.are_zero(gradients) and bool(gradients or not self._has_evaluated)

    def before_update(self, update: Update) -> None:
        self.now()
        number = id(update.optimizer)
        if update.is_first:
            self._is_rehearsing = self._is_no_step(update)
        if self._is_rehearsing:
            return
        if number in self._stepped:
            self._advance()
            self.note_pass()
        if self._on_gradients:
            if update.is_first:
                before_any_update.call()
            self._on_gradients(update)

    def after_update(self, optimizer: Any) -> None:
        if self._is_rehearsing:
            self._is_rehearsing = False
            return
        self.now()
        if self._on_updated:
            self._on_updated()
        if self._since_pass is not None:
            self._since_pass.add(id(optimizer))
        self._stepped.add(id(optimizer))
        self._is_over = True
        # After set_step, what the job dumps below optimizer.step() still belongs to the step that it set.
        if len(self._stepped) >= len(self.optimizers) and not self._was_set:
            self._advance()
        else:
            lifetime.end_step()
