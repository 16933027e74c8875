"""Watches one model: from its first hook to its end, and through each backward pass and update."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from re import Pattern
from typing import Any

import torch

from easy_debug.adapters import registry
from easy_debug.adapters.interface import Held
from easy_debug.adapters.model import ModelTree
from easy_debug.base.errors import warn
from easy_debug.capture.probes import final_weights, hidden_by_compile, keeping, watched_models
from easy_debug.capture.probes.claims import claims_on
from easy_debug.capture.probes.filters import Filters
from easy_debug.capture.probes.loss import record_loss
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.module_sites import ModuleSites
from easy_debug.capture.probes.optimizer import UpdateRecords
from easy_debug.capture.probes.passes import Passes
from easy_debug.capture.probes.step_records import StepRecords
from easy_debug.capture.probes.updated_weights import UpdatedWeights
from easy_debug.capture.probes.watched_step import WatchedStep
from easy_debug.capture.probes.watcher import Watcher
from easy_debug.capture.recording import lifetime
from easy_debug.capture.runtime import shared_patches
from easy_debug.capture.runtime.attachments import Attachments
from easy_debug.capture.runtime.clock import Clock, Update, before_any_update
from easy_debug.capture.runtime.guard import guarded
from easy_debug.device.graph_capture import captures
from easy_debug.schema.layouts import Layout
from easy_debug.schema.roles import Phases, Role


class ModelWatcher(Watcher):
    """It holds the model weakly, and ends when the model does."""

    def __init__(
        self,
        model: torch.nn.Module,
        filters: Filters,
        phases: Phases,
        layouts: Sequence[tuple[Pattern[str], Layout]] = (),
        prefix: str | None = None,
        inside_compiled: bool = False,
    ):
        super().__init__()
        tree = ModelTree(model)
        self.model = weakref.ref(model)
        self.prefix = watched_models.free_prefix(tree) if prefix is None else prefix
        self._class_name = registry.class_name(type(tree.nodes[0].core))
        self._records = records = StepRecords(filters, phases, layouts)
        self.state = state = ModelState(self.prefix, records)
        self._updates = UpdateRecords(records, state)
        self._updated = UpdatedWeights(records, state)
        self._final = final_weights.FinalWeights(records, state, self.model)
        self._is_closed = self._has_masters = False
        self._being_updated: list[Held] | None = None

        self.clock = Clock(self._on_gradients, self._on_updated)
        self.passes = passes = Passes(self.prefix, inside_compiled, self._make_step)
        self.sites, self._step = passes.sites, passes.step
        self.sites.update(tree)
        self._step.find_optimizers(tree)
        self._attachments = Attachments()
        for listeners, what, action in (
            (shared_patches.model_called, "the model's input", passes.on_model_called),
            (shared_patches.model_returned, "the model's output", passes.on_model_returned),
            (shared_patches.generation_begins, "the model's state", passes.on_generation),
            (shared_patches.generation_ends, "the generated tokens", passes.on_generated),
            (shared_patches.backward_begins, "the loss", self._on_backward),
            (before_any_update, "the model's state", self._on_others_update),
            (keeping.keeping, "the step that went wrong", self._on_keeping),
            (lifetime.ending, "the end of the run", self._on_end),
        ):
            self._attachments.listen(listeners, what, action)
        self._finalizer = weakref.finalize(model, self._leave_process)
        self._finalizer.atexit = False
        watched_models.add(self)

    def _make_step(self, sites: ModuleSites) -> WatchedStep:
        return WatchedStep(
            self.model, self.state, self._records, sites, self.clock, self._is_open, lambda: self._paused
        )

    def _is_open(self) -> bool:
        if not self._finalizer.alive and not self._is_closed:
            self.close()
            self.outlived()
        return not self._is_closed

    @property
    def is_running(self) -> bool:
        return self.passes.is_running

    def _leave_process(self) -> None:
        """The garbage collector may call this at any point."""
        self._final.model_ended()
        watched_models.discard(self)
        self.clock.close()
        self._attachments.close()

    def close(self) -> None:
        if not self._is_closed:
            guarded("the end of the run", self._on_end, None)
        self._is_closed, self._records.session = True, None
        self._finalizer()
        self.sites.remove()
        self._step.calls.close()
        self._step.local_gradients.close()
        self._step.held.forget()
        super().close()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is not None:
            self._final.forget()
        super().__exit__(kind, error, traceback)

    def outlived(self) -> None:
        """A part of the model is called, and the model itself is gone."""
        what, cause = (
            f"the parts of a {self._class_name}",
            "the job dropped the watched model, and goes on calling them",
        )
        warn(f"cannot record {what}: {cause}. Keep the model, or watch the parts.")
        lifetime.mark_unrecorded(what, cause)

    def _on_others_update(self) -> None:
        """A model that this step has not called, such as an average of another, has weights all the same."""
        step = self.clock.now()
        if self.clock.follows and not (self._records.is_at(step) and self._step.state_recorded):
            self._step.is_on(step, is_eval=True, is_called=False)

    def _is_open_step(self) -> bool:
        is_live = self.model() is not None and self._records.session is lifetime.existing()
        return is_live and not (self._step.has_updated or captures.is_under_way)

    def _on_end(self, error: BaseException | None) -> None:
        # A job may look at its loss and give up before the optimizer steps.
        if self._records.is_auto and self.clock.optimizers and self._is_open_step():
            guarded("the step that went wrong", keeping.keep_if_wrong, self._records)
        # After a failure the device may never answer.
        if error is None and self._final.is_due and self.model() is not None:
            guarded(final_weights.WHAT, self._final.record, self.model())
        self._final.forget()
        if not self._step.has_run and hidden_by_compile.was_traced(self.sites):
            hidden_by_compile.mark_model(self._class_name)
        elif self._records.session is lifetime.existing():
            self._step.tell_facts(at_end=True)
        hidden_by_compile.mark_compiled_optimizers(self._class_name, self.clock.optimizers)

    def _on_backward(self, backward: shared_patches.Backward) -> None:
        step = self.clock.now()
        is_in_step = self._records.is_at(step) and bool(self._step.state_recorded)
        # No hook has told of a pass that ran inside a compiled function.
        is_unseen = bool(self.clock.optimizers) and hidden_by_compile.was_traced(self.sites)
        if not (self._step.is_on(step, is_eval=False) if is_unseen else is_in_step and self._step.is_still_on()):
            return
        if not self._step.passes[False, False]:
            self._step.hook_parameters()
        self._step.local_gradients.begin_backward()
        if Role.LOSS in self._records.roles and not (backward.is_taken or self.clock.follows):
            backward.is_taken = True
            record_loss(self._records, backward.roots, self._step.backward_passes)
        self._step.backward_passes += 1

    def _on_gradients(self, update: Update) -> None:
        self._final.forget()
        if not self._step.is_on(self.clock.now(), is_eval=False):
            return
        self._step.tell_facts()
        tree, roles = self._step.tree(), self._records.roles
        claims = claims_on(update.stepping, {self: tree})
        stretches = claims.stretches[self]
        self._has_masters |= any(stretch.is_master for stretch in stretches.values())
        if Role.GRAD in roles:
            only_held = len(self.clock.optimizers) > 1 or update.part is not None and self._has_masters
            self._updates.gradients(tree, update, stretches, only_held, self._step.local_gradients.leaves)
        if claims.unclaimed and self is watched_models.first_watcher(update.optimizer):
            self._updates.strays(update, claims.unclaimed)
        if Role.OPTIMIZER in roles and update.is_first:
            self._updates.settings(update)
        if Role.OPTIMIZER_STATE in roles:
            self._updates.moments(update, stretches)
        self._updates.tell_holdings(update, stretches, claims.unclaimed)
        if Role.UPDATE in roles:
            self._updated.before_update(update, stretches)
        self._being_updated = tree.parameters() if Role.RESULT in roles else None
        self._note_update(update)

    def _note_update(self, update: Update) -> None:
        session, self._step.has_updated = self._records.session, True
        if session is None or not self._records.is_auto:
            return
        if update.is_first:
            session.schedule.note_update(update.skipped)
        # Last, so that the device is still busy while all else is launched.
        if not update.skipped:
            keeping.keep_if_wrong(self._records)
            keeping.raise_if_asked(self._records)

    def _on_keeping(self, keeper: keeping.Keeper) -> None:
        if self._records.is_at(keeper.step) and self._records.session is not None:
            keeper.take(self._step.held, self._step.tree(), self.state, self._records)

    def _on_updated(self) -> None:
        weights, self._being_updated = self._being_updated, None
        if weights is not None and self._step.is_still_on():
            self._final.note_update(weights, self._has_masters, self.sites)
        guarded("the update", self._updated.after_update)
