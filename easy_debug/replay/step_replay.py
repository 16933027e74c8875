"""Replays one step of one model once: its state, each pass of each share, and the parameters' gradients."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from easy_debug.analysis.laws.ledger import Update
from easy_debug.replay.buffers import Buffers
from easy_debug.replay.gradients import Gradients
from easy_debug.replay.lockstep.backward import SEVERAL_PASSES
from easy_debug.replay.lockstep.context import PassContext, Setup
from easy_debug.replay.lockstep.replaying import NotReplayed, replay
from easy_debug.replay.recorded import joining
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.recorded.passes import Pass
from easy_debug.replay.referee import Doubt, Judgement, Referee
from easy_debug.replay.reference.model import Reference
from easy_debug.replay.replicas import replicas_apart, untied_weights
from easy_debug.replay.weights import DtypeChoice, Weights
from easy_debug.schema.roles import Role

_ABSENT_SHARES = Doubt("the run lacks some ranks' shares of the batch")
_PARTLY = Doubt("part of the model could not be replayed")
_BYPASSED = Doubt("its own code, since the job calls its parts by themselves or through a method")
_UNRECORDED = Doubt("the run has no gradients of the modules' outputs")
_NO_GRADIENTS = Doubt("the run was recorded without the phases grad and local_grad")


@dataclass
class Workbench:
    """What all replays of one recorded model share."""

    reference: Reference
    weights: Weights
    buffers: Buffers
    # Once a gradient or an update is wrong on some rank, replicas come apart.
    cause_of_drift: Judgement | None = None
    # Is told of each pass.
    advance: Callable[[int], Any] = bool


@dataclass
class StepReplay:
    bench: Workbench
    step: ModelStep
    referee: Referee
    setup: Setup
    choose_dtype: DtypeChoice
    # What explains a difference in the gradient of one parameter, by its id, and in those of all.
    excuses: dict[int, Judgement | Doubt] = field(default_factory=dict)
    explains_all: Judgement | Doubt | None = None
    # What the gradients were, as a multiple of their sum over the shares.
    factors: list[float] = field(default_factory=list)

    def _replay_pass(self, each: Pass, explains_rest: Judgement | None) -> None:
        noise, cuts = each.noise(self.bench.reference.uses_cudnn), self.bench.weights.known
        context = PassContext(self.step, each, self.referee, self.excuses, noise, explains_rest, cuts)
        try:
            replay(context, self.bench.reference, self.setup)
        except NotReplayed as failure:
            inner = [] if failure.has_begun else each.inner_passes()
            self.referee.leave_out(each.entry.record.name or "the model", failure.doubt)
            self.explains_all = self.explains_all or (_PARTLY if each.has_gradients else None)
            for part in inner:
                self._replay_pass(part, explains_rest)
        self.explains_all = self.explains_all or context.explains_rest
        self.explains_all = self.explains_all or (SEVERAL_PASSES if each.is_differentiated_again else None)

    def passes(self, passes: Sequence[Pass], following: ModelStep | None = None) -> StepReplay:
        bench, step, referee = self.bench, self.step, self.referee
        bench.reference.clear_gradients()
        untied = next(iter(untied_weights(step, bench.reference, referee)), None)
        apart = replicas_apart(step, bench.reference, bench.weights, referee)
        for _, judgement in apart:
            judgement.excuse = untied or bench.cause_of_drift
        bench.buffers.compare(step, referee)
        for share, own in itertools.groupby(passes, lambda each: each.share):
            of_share = list(own)
            ranks = of_share[0].ranks
            bench.weights.load(step, self.choose_dtype, ranks)
            bench.buffers.load(self.setup.dtype, ranks)
            divided = (
                fault for whole, fault in apart if len({joining.variant_on(whole, [rank]) for rank in ranks}) > 1
            )
            explains_rest = next(divided, untied)
            for each in of_share:
                if not each.entry.record.is_model_input:
                    referee.leave_out(step.model.prefix or "the model", _BYPASSED)
                self._replay_pass(each, explains_rest)
                bench.advance(1)
            bench.buffers.note_counters(referee, ranks)
            if following and not share and not any(each.finding for each in referee.judgements):
                bench.buffers.compare_left(
                    following, referee, ranks, of_share[0].noise(bench.reference.uses_cudnn)
                )
        return self

    def gradients(self, updates: Sequence[Update]) -> StepReplay:
        step, phases = self.step, self.step.indexes[0].facts.phases
        if step.is_skipped or not any(each.builds_graph for each in step.passes):
            return self
        if not step.has_gradients:
            if step.has_weight_gradients or Role.GRAD_OUTPUT.value not in phases:
                self.referee.leave_out("the backward pass", _UNRECORDED)
        elif not {Role.GRAD.value, Role.LOCAL_GRAD.value} & set(phases):
            self.referee.leave_out("the parameters' gradients", _NO_GRADIENTS)
        elif step.has_weight_gradients:
            explains_all = self.explains_all or (_ABSENT_SHARES if step.lacks_ranks else None)
            bench = self.bench
            gradients = Gradients(
                step, bench.reference, bench.weights, self.referee, updates, self.excuses, explains_all
            )
            gradients.judge()
            self.factors = gradients.factors
        return self
