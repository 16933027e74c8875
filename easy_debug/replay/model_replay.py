"""Verifies the steps of one model. A step is replayed again where a guess or rounding may be to blame."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable
from dataclasses import replace

import torch

from easy_debug.analysis.findings.evidence import JobNumber
from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.judging.lockstep import OwnRounding
from easy_debug.analysis.options import Options
from easy_debug.replay.buffers import Buffers
from easy_debug.replay.lockstep.context import Setup
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.recorded.steps import Step
from easy_debug.replay.referee import Place, Referee, Witness
from easy_debug.replay.reference.model import Reference
from easy_debug.replay.reference.optimizer import ReferenceOptimizer
from easy_debug.replay.reproducer import Reproducers
from easy_debug.replay.second_opinion import SecondOpinion, may_be_rounding, may_be_scaled
from easy_debug.replay.step_replay import StepReplay, Workbench
from easy_debug.replay.update import Updates
from easy_debug.replay.weights import Badness, Weights
from easy_debug.schema.roles import Role
from easy_debug.tensors import dtypes

# An error counts for no more than this when two cuts are held against each other.
_UNRELATED = 2.0


def _default_dtype(step: ModelStep) -> torch.dtype:
    is_half = any(dtypes.noise(each.dtype) > dtypes.noise("float32") for each in step.passes)
    return torch.float32 if is_half else torch.float64


class ModelReplay:
    def __init__(
        self, reference: Reference, optimizers: list[ReferenceOptimizer], options: Options, dtype: str | None
    ):
        self._options, self._dtype = options, dtype
        self.bench = Workbench(reference, Weights(reference), Buffers(reference))
        self._updates = Updates(reference, self.bench.weights, optimizers)
        self._own_rounding: dict[Place, OwnRounding] = {}

    def _referee(self, step: ModelStep, witness: Witness | None) -> Referee:
        shares = len(set(step.shares.values()))
        numbers = {
            len(step.passes) // shares: JobNumber.MICRO_BATCHES,
            shares: JobNumber.DATA_PARALLEL_SIZE,
            len(step.shares): JobNumber.WORLD_SIZE,
        }
        return Referee(self._options, numbers, self._own_rounding, witness)

    def _wide(self, step: ModelStep, witness: Witness | None = None) -> StepReplay:
        referee, built = self._referee(step, witness), self.bench.reference.built_dtypes
        if self._dtype == "same":
            first = next((dtype for dtype in built.values() if dtype.is_floating_point), None)
            return StepReplay(
                self.bench, step, referee, Setup(first, allows_autocast=True), lambda name, _: built[name]
            )
        dtype = getattr(torch, self._dtype) if self._dtype else _default_dtype(step)
        return StepReplay(self.bench, step, referee, Setup(dtype), lambda *_: dtype)

    def _narrow(self, step: ModelStep, witness: Witness) -> StepReplay:
        """A wrapper may keep the weights in float32, and hand the modules a copy in the dtype of their outputs."""
        first = step.passes[0]
        recorded = {leaf.dtype for own in step.held[Role.PARAM].values() for leaf in own[0].leaves}
        copied = None if first.autocast or first.dtype in recorded else getattr(torch, first.dtype)
        setup = Setup(None, allows_autocast=True)
        return StepReplay(self.bench, step, self._referee(step, witness), setup, lambda _, own: copied or own)

    def _badness(self, step: ModelStep) -> Badness:
        trial = self._wide(step)
        trial.setup.goes_back, trial.referee.inspections = False, 0
        failed = [each for each in trial.passes(step.passes[:1]).referee.judgements if each.finding]
        return len(failed), sum(min(each.ruling.error, _UNRELATED) for each in failed)

    def _settled(self, own: ModelStep, step: Step, known: Collection[Hashable]) -> StepReplay:
        def run(replay: StepReplay) -> StepReplay:
            return replay.passes(own.passes, step.following.get(own.model)).gradients(step.updates)

        opinion = SecondOpinion()
        result = run(self._wide(own, opinion.see_wide))
        causes = (each.spot for each in result.referee.judgements if each.finding and each.cause is each)
        modules = {spot.module for spot in causes if spot.module is not None and spot.cause is not Cause.BACKWARD}
        if self.bench.weights.find_better_cuts(modules, functools.partial(self._badness, own)):
            return self._settled(own, step, known)
        # The parameters' gradients share one blame, and a new one may hide among them.
        faults = [
            each for each in result.referee.faults if each.spot.blame not in known or each.spot.module is None
        ]
        has_choices = any(result.setup.made_choices.values())
        is_open = any(has_choices or may_be_rounding(each) for each in faults)
        if not (is_open or any(map(may_be_scaled, result.referee.judgements))):
            return result
        narrow = run(self._narrow(own, opinion.see_narrow))
        if opinion.add_to(self._own_rounding) or (is_open and has_choices):
            result = self._wide(own)
            result.setup.choices = narrow.setup.made_choices
            run(result)
        result.referee.judgements = opinion.applied_to(result.referee.judgements)
        return result

    def _save(self, result: StepReplay, known: Collection[Hashable], folder: str) -> None:
        latest_first = sorted(result.referee.faults, key=lambda each: each.spot.order, reverse=True)
        firsts = {each.spot.blame: each for each in latest_first}
        if new := [each for blame, each in firsts.items() if blame not in known and each.spot.module is not None]:
            reproducers = Reproducers(folder, new)
            replay = self._wide(result.step, reproducers.see)
            replay.setup = replace(replay.setup, choices=result.setup.choices, on_call=reproducers.on_call)
            replay.passes(result.step.passes)

    def verify(self, own: ModelStep, step: Step, known: Collection[Hashable], folder: str | None) -> StepReplay:
        """`known` are the blames of the faults that have been reported. With a `folder`, each new one is saved there."""
        result = self._settled(own, step, known)
        if folder is not None:
            self._save(result, known, folder)
        if own.held[Role.GRAD] and not own.is_skipped:
            self._updates.judge(own, step.following.get(own.model), result.referee)
        self.bench.reference.clear_gradients()
        failed = (each for each in result.referee.judgements if each.finding and not each.doubt)
        drifting = (each for each in failed if each.spot.place[0] in (Role.GRAD, Role.UPDATE))
        self.bench.cause_of_drift = self.bench.cause_of_drift or next(drifting, None)
        return result
