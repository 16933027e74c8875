"""A watched model's present step: whether it is recorded, and the state with which it begins."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable

import torch
from msgspec import structs

from easy_debug.adapters import holdings
from easy_debug.adapters.model import ModelTree
from easy_debug.capture.probes import hidden_by_compile, watched_models
from easy_debug.capture.probes.calls import Calls
from easy_debug.capture.probes.held_step import HeldStep
from easy_debug.capture.probes.local_gradients import LocalGradients
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.module_sites import ModuleSites
from easy_debug.capture.probes.producers import producers
from easy_debug.capture.probes.step_records import StepRecords
from easy_debug.capture.recording import lifetime
from easy_debug.capture.runtime.clock import Clock
from easy_debug.capture.runtime.guard import guarded
from easy_debug.ranks.job import job
from easy_debug.schema.roles import PASS_ROLES, Role


class WatchedStep:
    def __init__(
        self,
        model: weakref.ref[torch.nn.Module],
        state: ModelState,
        records: StepRecords,
        sites: ModuleSites,
        clock: Clock,
        is_open: Callable[[], bool],
        is_paused: Callable[[], bool],
    ):
        self.model, self.state, self.records, self.sites, self.clock = model, state, records, sites, clock
        self._is_open, self._is_paused = is_open, is_paused
        self.held = HeldStep(records, sites)
        self.calls = Calls(records, state, self.held, is_paused)
        self.local_gradients = LocalGradients(records, state, self.is_still_on)
        self.is_rehearsing = self.has_run = self.has_updated = self._has_trained = False
        # Its forward passes, by whether they evaluate and whether they generate.
        self.passes: Counter[tuple[bool, bool]] = Counter()
        self.backward_passes = 0
        self._looks_again = True
        self.after_first_pass: Callable[[StepRecords, bool], object] | None = None
        # For which of training and evaluation the state is recorded.
        self.state_recorded: set[bool] = set()

    def tree(self) -> ModelTree:
        model = self.model()
        assert model is not None
        return ModelTree(model)

    def find_optimizers(self, tree: ModelTree) -> None:
        self.clock.optimizers.update(member for found in tree.optimizers() for member in holdings.members(found))

    def _begin_step(self, step: int) -> ModelTree | None:
        self.passes, self.backward_passes, self.state_recorded = Counter(), 0, set()
        self.has_run = True
        self.calls.begin_step()
        self.held.forget()
        if self.has_updated or not self.clock.optimizers:
            self.records.turns.advance()
        self.has_updated = False
        self.records.begin(step)
        self.local_gradients.begin_step()
        if self.records.session is None:
            return None
        if not self.records.is_light:
            producers.begin_step(self, self.model(), self.records.session.writer.id)
        tree = self.tree()
        # Most light steps take the model for what it was.
        self._looks_again = (
            not (self.records.is_light and self.state.has_looked) or self.records.turns.begins_round
        )
        if self._looks_again:
            self.sites.update(tree)
            self.records.fit(tree.parameters())
        return tree

    def is_on(self, step: int, is_eval: bool | None = None, is_called: bool = True) -> bool:
        """Whether to record now. The first call in a step begins it."""
        if not self._is_open():
            return False
        tree = None if self.records.is_at(step) else self._begin_step(step)
        if not self.is_still_on():
            return False
        is_eval = self.calls.is_eval if is_eval is None else is_eval
        # The job may still change its weights between a validation and the training that follows.
        if is_eval not in self.state_recorded:
            self.state_recorded.add(is_eval)
            is_incidental = not is_called or (is_eval and self._has_trained)
            self._has_trained |= not is_eval
            guarded("the model's state", self._record_state, tree, is_eval, is_incidental)
        return True

    def is_still_on(self) -> bool:
        session = self.records.session
        return (
            session is not None
            and session is lifetime.existing()
            and not (self._is_paused() or self.is_rehearsing)
        )

    def _record_state(self, tree: ModelTree | None, is_eval: bool, is_incidental: bool) -> None:
        if is_eval and self.records.is_light:
            return
        tree, template = tree or self.tree(), self.records.new(Role.PARAM)
        template.is_eval, template.incidental = is_eval, is_incidental
        template.extra = is_incidental and self._has_trained
        if self._looks_again:
            self.state.look(tree)
        self.tell_facts()
        self.state.record(tree, template)
        if not is_eval:
            self.held.hold_buffers(tree)

    def after_pass(self) -> None:
        is_first, self.records.counts_bytes = self.records.counts_bytes, False
        if is_first and self.after_first_pass is not None:
            self.after_first_pass(self.records, torch.is_grad_enabled())

    def tell_facts(self, at_end: bool = False) -> None:
        session = self.records.session
        if session is None or not (self._looks_again or at_end):
            return
        facts = structs.replace(
            self.state.facts, data_only=watched_models.are_data_parallel(), step_offset=job.step_offset
        )
        facts.auto = self.records.is_auto
        facts.uses_cudnn |= producers.has_seen_cudnn
        if self.records.roles & PASS_ROLES:
            facts.hidden, facts.unseen = hidden_by_compile.note_hidden_modules(session, self.sites)
        session.say_once(facts)

    def hook_parameters(self) -> None:
        if Role.LOCAL_GRAD in self.records.roles:
            self.local_gradients.hook(self.tree(), exact=not (self.clock.optimizers or self.clock.follows))
