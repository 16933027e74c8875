"""Hands the reference's optimizer the job's moments.

A run has them whole only if it was asked to. Otherwise the reference carries its own from the step before, which it
made from the job's gradients, and the run's samples show whether those are the job's.
"""

from __future__ import annotations

import math

import torch

from easy_debug.analysis.findings.evidence import OtherMoment
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.analysis.laws.audit import number_in
from easy_debug.analysis.laws.sampled import norm
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.analysis.resharding.recipes import Recipe
from easy_debug.replay import values
from easy_debug.replay.recorded import joining
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.referee import Doubt, Referee, Spot, new_finding
from easy_debug.replay.reference.model import Reference
from easy_debug.replay.reference.optimizer import ReferenceOptimizer
from easy_debug.replay.weights import Weights
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import MASTER, STEP_COUNTER
from easy_debug.schema.roles import Role
from easy_debug.tensors import dtypes

# Moments that are carried may drift so many noises from the job's. One step does not take them further than this.
_CARRIED, _MOST_IN_ONE_STEP = 3.0, 0.05
_CHANGED = Doubt("the job has changed its moments since the last update", is_suspicious=True)


class Moments:
    def __init__(self, reference: Reference, weights: Weights):
        self._reference, self._weights = reference, weights
        # The last step at which all of a parameter's moments were the job's, and not only their samples.
        self._whole_at: dict[str, int] = {}

    def recorded(self, step: ModelStep, name: str) -> dict[str, Leaf]:
        records = step.records(Role.OPTIMIZER_STATE, self._reference.names[name])
        return {leaf.path: leaf for stored in records for leaf in stored.leaves if leaf.path != MASTER}

    def _whole(self, step: ModelStep, name: str, key: str, shape: torch.Size) -> Assembly | None:
        if shape == self._reference.shapes[name]:
            return self._weights.whole(step, Role.OPTIMIZER_STATE, name, key)
        ways = joining.ways_of_state(step, step.records(Role.OPTIMIZER_STATE, self._reference.names[name]), key)
        return next(map(Recipe.build_plainly, joining.of_shape(ways, shape)), None)

    def _hand_moment(
        self, step: ModelStep, name: str, key: str, own: torch.Tensor, is_own_sound: bool, referee: Referee
    ) -> bool:
        whole = self._whole(step, name, key, own.shape)
        if whole is None or (sampled := joining.sampled(whole)) is None:
            return is_own_sound
        positions, theirs = sampled
        ours = values.elements(own, positions)
        gap = norm(ours - theirs) / (max(norm(ours), norm(theirs)) or math.inf)
        if gap > _MOST_IN_ONE_STEP and self._whole_at.get(name) == step.number - 1:
            spot = Spot(
                step.records(Role.OPTIMIZER_STATE, self._reference.names[name])[0],
                key,
                Cause.OPTIMIZER,
                (step.model, Role.OPTIMIZER_STATE),
            )
            finding = new_finding("value-mismatch", Kind.VALUE, spot, whole.ranks)
            finding.evidence.append(OtherMoment(gap))
            referee.fault(spot, whole.ranks, finding).excuse = _CHANGED
        if joining.has_values(whole):
            values.fill(own, whole)
            return True
        is_all = len(theirs) == own.numel()
        if is_own_sound and not is_all and gap <= _CARRIED * dtypes.noise(whole.leaf.dtype):
            return True
        values.set_elements(own, positions, theirs)
        return is_all

    def hand(self, step: ModelStep, optimizer: ReferenceOptimizer, name: str, referee: Referee) -> bool:
        """Return whether all elements of the moments are now the job's."""
        recorded, own = self.recorded(step, name), optimizer.state(name)
        was_asked_for = Role.OPTIMIZER_STATE.value in step.indexes[0].facts.phases
        is_whole = is_sound = name in self._whole_at or step.is_first
        if not recorded and (was_asked_for or step.is_first):
            optimizer.reset(name)
            is_whole = True
        elif recorded:
            is_whole = is_sound or all(key in recorded for key in own if isinstance(own[key], torch.Tensor))
        for key, leaf in recorded.items():
            value = own.get(key)
            if key == STEP_COUNTER and value is not None and (count := number_in(leaf)) is not None:
                own[key] = torch.full_like(value, count) if isinstance(value, torch.Tensor) else type(value)(count)
            elif isinstance(value, torch.Tensor):
                is_whole &= self._hand_moment(step, name, key, value, is_sound, referee)
        self._whole_at.pop(name, None)
        if is_whole:
            self._whole_at[name] = step.number
        return is_whole

    def forget(self, name: str) -> None:
        """The reference's update was not the job's, so the moments that it left need not be."""
        self._whole_at.pop(name, None)
