"""Hands the reference the job's persistent buffers, and compares those that it computes or updates itself."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.judging.lockstep import Stretch
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.analysis.resharding.recipes import Recipe
from easy_debug.replay import values
from easy_debug.replay.recorded import joining
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.referee import BEFORE_PASSES, Doubt, Judgement, Referee, Spot
from easy_debug.replay.reference.model import Reference
from easy_debug.schema.roles import Role

_ABSENT = Doubt("the run has no buffer of this name and shape, so the reference keeps its own")
_CHANGED_LATER = Doubt("it agreed at an earlier step, and the job has changed it since", is_suspicious=True)
_LEFT_OTHERWISE = Doubt(
    "the job's passes, or what followed them, left it otherwise than the reference's", is_suspicious=True
)


class Buffers:
    def __init__(self, reference: Reference):
        self._reference = reference
        # Those that are not persistent: the ones that passes change, such as counters, and the ones that have agreed.
        self._counters: set[str] = set()
        self._agreed: set[str] = set()
        # Of this replay: the job's buffers that stand for the reference's, and what differed of them.
        self._taken: dict[str, Assembly] = {}
        self._differing: dict[str, Judgement] = {}

    def _whole(self, step: ModelStep, name: str) -> Assembly | None:
        ways = joining.ways_of_state(step, step.records(Role.BUFFER, [name]))
        return next(
            map(Recipe.build_plainly, joining.of_shape(ways, self._reference.buffers[name].as_built.shape)), None
        )

    def compare(self, step: ModelStep, referee: Referee) -> None:
        """One that differs is then taken from the job, so that it is found once and not at each use."""
        self._taken, self._differing = {}, {}
        for name, buffer in self._reference.buffers.items():
            if (whole := self._whole(step, name)) is None:
                if buffer.is_persistent:
                    referee.leave_out(name, _ABSENT)
                continue
            stored = step.records(Role.BUFFER, [name])[0]
            if buffer.is_persistent or name in self._counters or step.is_local(stored):
                self._taken[name] = whole
                continue
            spot = Spot(stored, "", Cause.WEIGHTS, (step.model, Role.BUFFER, name), BEFORE_PASSES)
            judgement = referee.keep(referee.weigh(spot, [whole], buffer.as_built, Stretch())).judgement
            if judgement.finding:
                self._taken[name], self._differing[name] = whole, judgement
                judgement.excuse = _CHANGED_LATER if name in self._agreed else None
            else:
                self._agreed.add(name)

    def take(self, step: ModelStep, ranks: Sequence[int]) -> None:
        """Load the job's as they are, whatever the reference has."""
        wholes = ((name, self._whole(step, name)) for name in self._reference.buffers)
        self._taken = {name: whole for name, whole in wholes if whole is not None}
        self.load(None, ranks)

    def load(self, dtype: torch.dtype | None, ranks: Sequence[int]) -> None:
        """Each share begins from the step's buffers. With no dtype, those of the job and the model stay."""
        for name, buffer in self._reference.buffers.items():
            whole = self._taken.get(name)
            own = buffer.as_built.dtype if whole is None else values.dtype_of(whole)
            own = dtype if dtype and own.is_floating_point else own
            if whole is None:
                buffer.set(buffer.as_built.to(own, copy=True))
            else:
                buffer.set(values.loaded(whole, own, buffer.as_built.device, joining.variant_on(whole, ranks)))

    def _has_changed(self, name: str, ranks: Sequence[int]) -> bool:
        now, whole = self._reference.buffers[name].value, self._taken[name]
        before = values.loaded(whole, now.dtype, now.device, joining.variant_on(whole, ranks))
        return now.shape != before.shape or not torch.allclose(now, before, 0, 0, equal_nan=True)

    def note_counters(self, referee: Referee, ranks: Sequence[int]) -> None:
        """Call it after a share's passes. A buffer that they change is state, and no constant."""
        for name in [name for name in self._differing if self._has_changed(name, ranks)]:
            self._counters.add(name)
            referee.judgements.remove(self._differing.pop(name))

    def compare_left(self, following: ModelStep, referee: Referee, ranks: Sequence[int], noise: float) -> None:
        """Call it after the first share's passes, whose running statistics DDP gives to all ranks."""
        buffers = self._reference.buffers
        changed = [name for name in self._taken if buffers[name].is_persistent and self._has_changed(name, ranks)]
        for name in changed:
            whole, buffer = self._whole(following, name), buffers[name]
            if whole is None or not joining.has_values(whole) or buffer.value.shape != whole.shape:
                continue
            # A mean may be far smaller than the values that it is the mean of.
            beside = (each for each in buffer.slots[0][0].buffers(recurse=False) if each.is_floating_point())
            scale = max((float(each.norm()) for each in beside), default=0.0)
            stored = following.records(Role.BUFFER, [name])[0]
            spot = Spot(stored, "", Cause.WEIGHTS, (following.model, Role.BUFFER))
            weighing = referee.weigh(spot, [joining.first_replica(whole)], buffer.value, Stretch(noise, scale))
            referee.keep(weighing).judgement.excuse = _LEFT_OTHERWISE
