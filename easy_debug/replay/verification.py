"""Verifies a run: pairs its models with the references, replays each step, and says what lies outside."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn import Module

from easy_debug.analysis.commands.check_run import check_laws_beside_verify
from easy_debug.analysis.engine import registry
from easy_debug.analysis.findings.charts import Charts
from easy_debug.analysis.findings.finding import Cause, Finding
from easy_debug.analysis.findings.outcome import Checked, Outcome, Status
from easy_debug.analysis.timeline import completeness, endings
from easy_debug.base.errors import DamagedError, EasyDebugError, NoValueError
from easy_debug.base.progress import progress
from easy_debug.base.selection import name_numbers, name_ranks
from easy_debug.base.text import count, some
from easy_debug.device import accelerator
from easy_debug.replay import kept_replay
from easy_debug.replay.faults import Faults
from easy_debug.replay.kept_replay import KeptReplay
from easy_debug.replay.model_replay import ModelReplay
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.recorded.steps import Step, is_whole
from easy_debug.replay.referee import Doubt
from easy_debug.replay.reference import by_value, matching
from easy_debug.replay.reference.model import Reference
from easy_debug.replay.reference.optimizer import optimizers_of
from easy_debug.replay.request import Request
from easy_debug.schema.roles import Role

_NO_REFERENCE = Doubt("the reference has no such model")
_NEVER_SEEN = Doubt("the run has none of its calls; if they were compiled, record with --inside-compiled", True)
_NO_PASS = Doubt("the optimizer stepped, and the model had not been called since its last step")
_NOT_AGAIN = (
    "that did not come again in its replay. Suspect a kernel, the hardware, a reduction between ranks, "
    "or what the job does to its gradients."
)
_GUESSED_CUT = (
    "the outputs agree only if the shards are interleaved, as a fused layer's are. If they are not meant to be, that is "
    "the fault. Give the reference the job's seed or checkpoint to settle it."
)
_OUTSIDE = (
    "not verified: the data, a loss that is computed outside the model, and a factor that all gradients share"
)


class _Verification:
    def __init__(
        self, request: Request, models: Mapping[str, Module], optimizers: Sequence[Any], undo: contextlib.ExitStack
    ):
        self._request, self._models, self._optimizers, self._undo = request, models, optimizers, undo
        self._steps, run = request.steps, request.steps.run
        self.outcome = Outcome(
            has_many_ranks=run.largest_world_size > 1,
            lists_each_fault=True,
            sides=(run.path, "the reference"),
            charts=Charts(self._steps.numbers, run.largest_world_size),
        )
        self._faults = Faults(request.options, self.outcome)
        self._references: dict[int, Reference] = {}
        self._verified: dict[int, None] = {}
        self._lacking: dict[int, None] = {}
        self._factors: list[float] = []
        # The steps whose update a loss scaler skipped, and whether any other step had gradients.
        self._overflowed: dict[int, None] = {}
        self._has_gone_back = False
        # All are paired first, as a reference takes its model's weights away.
        firsts = self._paired_by_value() if request.options.by_value else request.firsts
        self._replays = {
            recorded: self._new_replay(model) for recorded, model in matching.pair(firsts, models).items()
        }
        for first in firsts:
            # The replay itself says what is damaged.
            with contextlib.suppress(DamagedError):
                if replay := self._replays.get(first.model):
                    replay.bench.weights.learn_cuts(first)
        for reference in self._references.values() if request.owns_models else ():
            reference.free_original()

    def _paired_by_value(self) -> list[ModelStep]:
        translation = by_value.translation(self._steps, self._models.values())
        self._steps.translate(translation)
        self.outcome.weight_map = translation.weights.describe()
        return self._steps.first_of_each_model()

    def _new_replay(self, model: Module | None) -> ModelReplay | None:
        if model is None:
            return None
        if id(model) not in self._references:
            self._references[id(model)] = Reference(model, self._undo)
        reference, request = self._references[id(model)], self._request
        self._undo.enter_context(accelerator.on_device(reference.device))
        optimizers = optimizers_of(reference, self._optimizers, runs_hooks=request.owns_models)
        return ModelReplay(reference, optimizers, request.options, request.dtype)

    def _replay_of(self, step: ModelStep) -> ModelReplay | None:
        """A model that is first called in a later step may be one more like a reference."""
        if step.model not in self._replays:
            free = {name: model for name, model in self._models.items() if id(model) not in self._references}
            model = matching.find(step, free, ())
            used = ((each, self._references.get(id(each))) for each in self._models.values())
            alike = (each for each, own in used if own and not matching.differences(step, own.shapes_by_names))
            model = next(alike, None) if model is None else model
            self._replays[step.model] = self._new_replay(model)
        return self._replays[step.model]

    def _verify_model(self, step: Step, own: ModelStep) -> None:
        if not own.passes:
            if own.has_weight_gradients:
                was_called = own.model in self._replays
                what = f"step {step.number}" if was_called else own.model.label
                self._faults.leave_out(what, _NO_PASS if was_called else _NEVER_SEEN)
            return
        if not is_whole(own):
            self._lacking[step.number] = None
            return
        if (replay := self._replay_of(own)) is None:
            self._faults.leave_out(own.model.label, _NO_REFERENCE)
            return
        try:
            with progress(f"verifying step {step.number}", len(own.passes), " calls") as replay.bench.advance:
                result = replay.verify(own, step, self._faults.known, self._request.folder)
        except DamagedError as error:
            self.outcome.cannot_judge(str(error))
        except NoValueError as error:
            self.outcome.cannot_judge(f"step {step.number} could not be verified: {error}")
        else:
            self._faults.take(result.referee)
            self._factors += result.factors
            self._verified[step.number] = None
            self._overflowed.update({step.number: None} if own.is_skipped else {})
            self._has_gone_back |= bool(own.held[Role.GRAD]) and not own.is_skipped

    def run(self) -> Outcome:
        for step in self._steps:
            for own in step.models:
                self._verify_model(step, own)
        self._trace_kept_step()
        self._add_laws()
        self._report_health()
        self._faults.finish()
        self._report_scope()
        return self.outcome

    def _trace_kept_step(self) -> None:
        """It went wrong in the job, so a replay in which nothing does is no pass."""
        reasons = [f"cannot be replayed: {reason}." for reason in self._steps.obstacles.values()]
        findings: list[Finding] = []
        for own in self._steps.kept_models():
            try:
                if (replay := self._replay_of(own)) is None:
                    raise NoValueError(f"the reference has nothing like {own.model.label}")
                findings += filter(None, [KeptReplay(own, replay.bench).run()])
                self.outcome.compared += len(own.passes)
                self._verified[own.number] = None
            except EasyDebugError as error:
                reasons.append(f"could not be replayed: {error}")
        # What one model has made of it is another's input.
        for finding in sorted(findings, key=lambda each: each.cause not in (Cause.OP, Cause.WEIGHTS))[:1]:
            self._faults.ranking.add(finding)
        for step in self._steps.kept:
            self.outcome.checks.append(
                Checked(kept_replay.CODE, Status.FAILED if findings else Status.SKIPPED, applies=False)
            )
            if not findings:
                self.outcome.cannot_judge(
                    f"step {step} was not finite in the job, and {next(iter(reasons), _NOT_AGAIN)}"
                )

    def _add_laws(self) -> None:
        """The reference is handed the job's state as it is, so only the laws of a step can doubt that state."""
        laws = check_laws_beside_verify(self._steps.run, self._request.options)
        said = {name for _, _, extent in self._faults.known.values() for name in extent.names}
        for finding in laws.findings:
            self._faults.ranking.adopt(finding)
        for suspicion in (each for each in laws.suspicions if each.site.name not in said):
            self._faults.ranking.adopt(suspicion, is_suspicion=True)
        self.outcome.ignored += laws.ignored
        self.outcome.checks += [each._replace(applies=False) for each in laws.checks]

    def _report_health(self) -> None:
        run, options, outcome = self._steps.run, self._request.options, self.outcome
        completeness.report_lost_indexes(run, outcome)
        completeness.report_flaws(run, outcome, options.steps, None)
        completeness.mark_flaws(run, outcome.charts.map)
        completeness.report_choices(run, outcome, self._steps.repeated)
        for end in endings.unclean_ends(run, options.steps, None, self._steps.attempt)[:2]:
            (outcome.warn if end.is_open or end.is_avoided else outcome.cannot_judge)(end.text)
        if lost := completeness.was_to_record(run, run.absent_ranks):
            outcome.cannot_judge(
                f"the run lacks {name_ranks(lost)} of {run.world_size}. Merge in the folders of all hosts."
            )
        elif run.absent_ranks:
            outcome.warn(
                f"{name_ranks(run.absent_ranks)} of {run.world_size}: absent, as the run's own filter asked"
            )
        if self._lacking:
            text = f"{name_numbers('step', list(self._lacking))}: no whole tensors, so not verified"
            (outcome.cannot_judge if options.steps else outcome.warn)(text)
            outcome.skipped += len(self._lacking)
        if self._overflowed:
            steps = name_numbers("step", list(self._overflowed))
            text = f"the loss scaler skipped {steps}, where only the forward pass is verified"
            if self._has_gone_back:
                outcome.notes.append(text)
            else:
                outcome.cannot_judge(f"{text}. Record later steps.")
        registry.report_filters(options, outcome)

    def _report_scope(self) -> None:
        outcome = self.outcome
        if self._factors:
            least, most = (f"{end(self._factors):.3g}" for end in (min, max))
            factor = least if least == most else f"{least} to {most}"
            outcome.notes.append(
                f"the optimizer was given {factor} times the sum of the gradients over all ranks and passes"
            )
        if guessed := [
            layer for each in filter(None, self._replays.values()) for layer in each.bench.weights.guessed
        ]:
            outcome.warn(f"{some(guessed)}: {_GUESSED_CUT}")
        outcome.notes.append(_OUTSIDE)
        if self._verified:
            ranks, steps = count(len(self._steps.run.ranks), "rank"), name_numbers("step", list(self._verified))
            outcome.scope = f"on {ranks} against the reference, {steps}"


def verify(request: Request, models: Mapping[str, Module], optimizers: Sequence[Any]) -> Outcome:
    """The models, the optimizers and the generators are left as they were, unless the request owns them."""
    if not models or not all(isinstance(model, Module) for model in models.values()):
        raise EasyDebugError("verify takes a torch.nn.Module as the reference, or a list or dict of them")
    is_distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if is_distributed and request.owns_models:
        raise EasyDebugError("the reference must be one process. Give the script the arguments for one device.")
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng([]))
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.enter_context(torch.inference_mode(False))
        return _Verification(request, models, optimizers, undo).run()
