"""Steps the reference's optimizer on the job's weights, gradients and moments, and judges what the job's left."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from msgspec import structs

from easy_debug.analysis.findings.evidence import ChangedAfterUpdate, OtherMove, SettingsDiffer
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.analysis.judging.lockstep import Stretch
from easy_debug.analysis.laws import edits
from easy_debug.analysis.laws.sampled import norm, spacing
from easy_debug.analysis.resharding.assembly import Assembly, Whole
from easy_debug.base.errors import EasyDebugError, describe
from easy_debug.replay import values
from easy_debug.replay.moments import Moments
from easy_debug.replay.recorded import joining
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.referee import Doubt, Referee, Spot, Weighing, new_finding
from easy_debug.replay.reference.model import Reference
from easy_debug.replay.reference.optimizer import ReferenceOptimizer, Settings
from easy_debug.replay.settings import JobsSettings
from easy_debug.replay.weights import Weights
from easy_debug.schema.events import OptimizerFacts
from easy_debug.schema.layouts import Local
from easy_debug.schema.record import MASTER
from easy_debug.schema.roles import Role
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import dtypes
from easy_debug.tensors.difference import measure

_UNHELD = Doubt("no optimizer of the reference holds it")
_WRAPPING = Doubt("the reference's optimizer wraps another, which cannot be copied")
_ONLY_SAMPLES = Doubt("the run has only samples of its moments; name optimizer_state in --phases")
_HOOKS = Doubt("the optimizer has hooks, which are run only where the reference comes from a script")
_CLAMPED = Doubt("the job clamps weights after the update, and so the reference's were clamped too", is_note=True)
_UNRECORDED = Doubt("the run has no weights from after it, or no whole gradient")


@dataclass
class _Weight:
    name: str
    before: Assembly
    gradient: Assembly
    # What the job's optimizer left, sampled, and the weight with which the job went on.
    left: Assembly | None
    after: Assembly | None
    stored: StoredRecord
    is_sparse: bool
    noise: float = 0.0
    # Whether all elements began as the job's did, and not only the sampled ones; and whether they were then rounded.
    is_whole: bool = True
    began_rounded: bool = False
    start: np.ndarray = field(default_factory=lambda: np.empty(0))


def _with_samples_before(step: ModelStep, names: Sequence[str]) -> list[StoredRecord]:
    """The job may have changed a weight between recording it and the update."""
    return [
        stored._replace(record=structs.replace(stored.record, leaves=[structs.replace(leaf, samples=leaf.before)]))
        for stored in step.records(Role.UPDATE, names)
        for leaf in stored.leaves
        if leaf.before
    ]


class Updates:
    def __init__(self, reference: Reference, weights: Weights, optimizers: Sequence[ReferenceOptimizer]):
        self._reference, self._weights, self._optimizers = reference, weights, optimizers
        self._moments = Moments(reference, weights)

    def judge(self, step: ModelStep, following: ModelStep | None, referee: Referee) -> None:
        settings = JobsSettings(step)
        weights = {
            name: weight
            for name in self._reference.weights
            if (weight := self._weight(step, following, name, settings, referee))
        }
        edited = []
        for optimizer in self._optimizers:
            own = [weights.pop(name) for name in optimizer.settings if name in weights]
            names = self._reference.names
            changes = {each.name: settings.changes(names[each.name], optimizer, referee) for each in own}
            if doubt := self._step(step, optimizer, own, changes, referee):
                for each in own:
                    self._moments.forget(each.name)
                    referee.leave_out(f"update of {each.stored.record.name}", doubt)
                continue
            for each in own:
                flags = settings.other_flags(names[each.name], optimizer)
                edited.append((each, self._judge(step, each, optimizer, flags, referee)))
        for each in weights.values():
            if settings.holds(self._reference.names[each.name]):
                referee.leave_out(f"update of {each.stored.record.name}", _UNHELD)
        self._report_edits(step, edited, referee)

    def _weight(
        self, step: ModelStep, following: ModelStep | None, name: str, settings: JobsSettings, referee: Referee
    ) -> _Weight | None:
        names = self._reference.names[name]
        records = step.records(Role.GRAD, names)
        if not records or (not settings.holds(names) and self._waits_for_its_turn(records[0])):
            return None
        finals = step.records(Role.RESULT, names)
        # The first rank alone may have loaded other weights at the end, to save them.
        has_final = bool(finals) and not any(isinstance(stored.record.layout, Local) for stored in finals)
        after = self._weights.whole(step, Role.RESULT, name) if has_final else None
        after = after or (self._weights.whole(following, Role.PARAM, name) if following else None)
        after = after if after and joining.has_values(after) else None
        gradient, left = self._weights.whole(step, Role.GRAD, name), self._weights.whole(step, Role.UPDATE, name)
        if gradient is None or not (left or after):
            referee.leave_out(f"update of {records[0].record.name}", _UNRECORDED)
            return None
        stored = records[0]._replace(record=structs.replace(records[0].record, role=Role.UPDATE))
        before = self._weights.weight(step, name)
        if max(before.variants, gradient.variants) > 1:  # That is a finding already. One replica is stepped.
            left, after = (whole and joining.first_replica(whole) for whole in (left, after))
        own = self._reference.weights[name].grad
        return _Weight(name, before, gradient, left, after, stored, own is not None and own.is_sparse)

    def _waits_for_its_turn(self, gradient: StoredRecord) -> bool:
        """Whether an optimizer holds it that did not step now."""
        told = gradient.origin.events(OptimizerFacts)
        return any(gradient.record.name in group for facts in told for group in facts.groups)

    # The reference's step

    def _load(self, step: ModelStep, weight: _Weight) -> None:
        """An update is made in float32, as Muon's iteration magnifies the least difference in what it is given."""
        name, parameter = weight.name, self._reference.weights[weight.name]
        dtype = torch.promote_types(values.dtype_of(weight.before), torch.float32)
        parameter.grad = None
        self._weights.load_one(name, weight.before, dtype, ())
        del self._reference.loaded[name]
        parameter.grad = values.loaded(weight.gradient, dtype, parameter.device)
        if weight.is_sparse:
            parameter.grad = parameter.grad.to_sparse(1)
        master = self._weights.whole(step, Role.OPTIMIZER_STATE, name, MASTER)
        # A master that does not round to its weight is not what the job trained, and so is not handed over.
        if master and (sampled := joining.sampled(master)):
            is_near = np.abs(values.elements(parameter, sampled[0]) - sampled[1]) <= spacing(
                sampled[1], weight.before.leaf.dtype
            )
            if is_near.all() and joining.has_values(master):
                values.fill(parameter, master)
            elif is_near.all():
                values.set_elements(parameter, *sampled)
                weight.began_rounded = True
        elif moved := _with_samples_before(step, self._reference.names[name]):
            ways = joining.of_shape(joining.ways_of_state(step, moved), parameter.shape)
            if sampled := next((joining.sampled(way.build_plainly()) for way in ways), None):
                values.set_elements(parameter, *sampled)
                weight.is_whole = False
        if weight.left and (sampled := joining.sampled(weight.left)):
            weight.start = values.elements(parameter, sampled[0])

    def _make_state(
        self, step: ModelStep, optimizer: ReferenceOptimizer, weights: list[_Weight], changes: dict[str, Settings]
    ) -> None:
        """Most optimizers make their state only in a step. It is then overwritten."""
        lacking = [each for each in weights if not optimizer.state(each.name)]
        for each in lacking:
            optimizer.reset(each.name)
        lacking = [
            each for each in lacking if self._moments.recorded(step, each.name) and not optimizer.state(each.name)
        ]
        for each in lacking:
            self._load(step, each)
        if lacking:
            optimizer.step({each.name: changes[each.name] for each in lacking})

    def _step(
        self,
        step: ModelStep,
        optimizer: ReferenceOptimizer,
        weights: list[_Weight],
        changes: dict[str, Settings],
        referee: Referee,
    ) -> Doubt | None:
        if optimizer.hides_another:
            return _WRAPPING
        try:
            self._make_state(step, optimizer, weights, changes)
            for each in weights:
                self._load(step, each)
                moments, is_whole = (
                    self._moments.recorded(step, each.name),
                    self._moments.hand(step, optimizer, each.name, referee),
                )
                each.is_whole &= is_whole
                each.left = each.left if moments or is_whole else None
                recorded = [each.gradient.leaf.dtype, *(leaf.dtype for leaf in moments.values())]
                # An optimizer that is not torch's own may compute in bfloat16, as Muon does.
                each.noise = max(
                    map(dtypes.noise, recorded if optimizer.is_elementwise else [*recorded, "bfloat16"])
                )
            if weights:
                optimizer.step(changes)
        except EasyDebugError:
            raise
        except Exception as error:
            return Doubt(f"the reference's {optimizer.type_name} could not step ({describe(error)})")
        return None

    # What the job's step left

    def _weigh_samples(self, weight: _Weight, spot: Spot, referee: Referee) -> Weighing | None:
        parameter, left, weighings = self._reference.weights[weight.name], weight.left, []
        for variant in range(left.variants) if left else ():
            if left and (sampled := joining.sampled(left, variant)):
                ranks = sorted({rank for tile in left.tiles for rank in tile.copy(variant).ranks})
                ours = values.elements(parameter, sampled[0])
                stretch = Stretch(weight.noise, move=norm(ours - weight.start))
                theirs = values.samples_as_whole(sampled[1], left.leaf.dtype, ranks)
                weighings.append(
                    referee.weigh(spot, [theirs], torch.from_numpy(ours).to(parameter.dtype), stretch)
                )
                if finding := weighings[-1].judgement.finding:
                    finding.evidence = [_made(sampled[1] - weight.start, ours - weight.start)]
                    finding.type_name = weight.before.leaf.type_name
        return max(
            weighings, key=lambda weighing: (weighing.failed, weighing.judgement.ruling.error), default=None
        )

    def _weigh_whole(self, weight: _Weight, after: Assembly, spot: Spot, referee: Referee) -> Weighing:
        """Most pass without an allowance for their move, whose length takes reading the old weight again."""
        parameter = self._reference.weights[weight.name]
        stretch = Stretch(weight.noise, move=0.0, began_rounded=weight.began_rounded)
        if not (weighing := referee.weigh(spot, [after], parameter, stretch, inspects=False)).failed:
            return weighing
        move = measure(Whole(values.as_whole(parameter)), Whole(weight.before)).distance
        return referee.weigh(spot, [after], parameter, stretch._replace(move=move))

    def _judge(
        self,
        step: ModelStep,
        weight: _Weight,
        optimizer: ReferenceOptimizer,
        flags: dict[str, tuple[str, str]],
        referee: Referee,
    ) -> float | None:
        """Return by how much the job changed the weight after its optimizer had stepped, if it did. A clamp gives 0."""
        spot = Spot(weight.stored, "", Cause.UPDATE, (step.model, Role.UPDATE))
        weighing, edit = self._weigh_samples(weight, spot, referee), _edit(weight)
        if weight.after and edit == 0:
            referee.leave_out(weight.stored.record.name, _CLAMPED)
            self._reference.weights[weight.name].data.clamp_(*joining.extremes(weight.after))
        if weight.after and weight.is_whole and not edit and not (weighing and weighing.failed):
            weighing = self._weigh_whole(weight, weight.after, spot, referee)
        if weighing is None:
            referee.leave_out(f"update of {weight.stored.record.name}", _ONLY_SAMPLES)
        elif finding := referee.keep(weighing).judgement.finding:
            self._moments.forget(weight.name)
            finding.evidence += [SettingsDiffer(flags)] if flags else []
            if optimizer.lacks_hooks:
                weighing.judgement.excuse = _HOOKS
            elif not (weight.is_whole or optimizer.is_elementwise):
                weighing.judgement.excuse = _ONLY_SAMPLES
        return edit

    def _report_edits(
        self, step: ModelStep, weights: list[tuple[_Weight, float | None]], referee: Referee
    ) -> None:
        """What is done to most weights, such as averaging them, is the job's method. A law of the step suspects it."""
        edited = [(weight, edit) for weight, edit in weights if edit]
        for weight, edit in edited if 2 * len(edited) < len(weights) else ():
            spot = Spot(weight.stored, "", Cause.UPDATE, (step.model, Role.UPDATE))
            finding = new_finding("value-mismatch", Kind.VALUE, spot, weight.before.ranks)
            finding.rel_error, finding.type_name = edit, weight.before.leaf.type_name
            finding.evidence.append(ChangedAfterUpdate(edit))
            referee.fault(spot, finding.ranks, finding)


def _made(theirs: np.ndarray, ours: np.ndarray) -> OtherMove:
    size = norm(ours)
    return (
        OtherMove(float(theirs.dot(ours)) / size**2, norm(theirs - ours) / size)
        if size
        else OtherMove(math.inf, math.inf)
    )


def _edit(weight: _Weight) -> float | None:
    if not (weight.left and weight.after):
        return None
    left, found = joining.sampled(weight.left), joining.sampled(weight.after)
    if left is None or found is None:
        return None
    _, in_left, in_found = np.intersect1d(left[0], found[0], assume_unique=True, return_indices=True)
    old, new = left[1][in_left], found[1][in_found]
    dtype = weight.after.leaf.dtype
    # A weight that is copied from its master is rounded, perhaps at random.
    rounding = spacing(old, dtype) if dtype != weight.left.leaf.dtype else 0.0
    return edits.change_of(old, new, rounding)
