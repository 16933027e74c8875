"""What the job's optimizer was given, against the sum of the reference's gradients over all shares of the batch."""

from __future__ import annotations

import functools
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from easy_debug.analysis.findings.evidence import OneSideLacks, Which
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.analysis.judging.lockstep import Stretch
from easy_debug.analysis.laws import factors
from easy_debug.analysis.laws.explanations import Balance
from easy_debug.analysis.laws.ledger import Update
from easy_debug.analysis.laws.sampled import norm
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.replay import values
from easy_debug.replay.recorded import joining
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.referee import Doubt, Judgement, Referee, Spot, Weighing, new_finding
from easy_debug.replay.reference.model import Reference
from easy_debug.replay.weights import Weights
from easy_debug.schema.roles import Role
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import dtypes

_USED_OUTSIDE = Doubt("the loss uses this weight outside the model")
_OTHER_PASSES = Doubt("which backward passes the job kept for it is not known")
_APPROXIMATED = Doubt("the job compresses its gradients on purpose")
_REWEIGHTED = Doubt("the job weighs its ranks or its passes unlike each other")
_MASKED = Doubt("the job set some of its elements to zero", is_suspicious=True)
_CLIPPED_ALONE = Doubt("it may have been clipped by its own norm", is_suspicious=True)
_UNJOINED = Doubt("its recorded pieces do not make the whole gradient", rules_out_pass=True)
# A factor is taken from gradients with so many samples that are not zero, and which it explains so well.
_FEWEST_SAMPLES, _MOST_SCATTER = 4, 0.3
# The ledger's tolerance is above this only where it had to allow for a reduction in a half dtype.
_HALF_REDUCTION = 1e-3
# The terms of a vector that has no matrix are at least this share of the median matrix's elements.
_TERMS_OF_VECTOR = 0.1
_FROZEN = Doubt("the reference trains this weight, and the job has frozen it", is_suspicious=True)


@dataclass
class _Given:
    name: str
    stored: StoredRecord
    whole: Assembly
    own: torch.Tensor
    # How many shares' ranks hold it, and its own factor if it is a multiple of the reference's.
    holders: int
    factor: float | None = None


def _sizes_of_matrices(weights: Iterable[torch.Tensor]) -> list[float]:
    """Return the root mean square of each matrix's gradient, if it has a dense one."""
    gradients = (each.grad for each in weights if each.dim() > 1)
    dense = (each for each in gradients if each is not None and not each.is_sparse)
    return [float(each.norm()) / math.sqrt(each.numel() or 1) for each in dense]


def _peak(whole: Assembly) -> float:
    return max(map(abs, joining.extremes(whole)))


def _factor(given: _Given, bound: float) -> float | None:
    """Elements as large as the bound may have been clipped by value."""
    if (sampled := joining.sampled(given.whole)) is None:
        return None
    is_free = np.abs(sampled[1]) < bound
    theirs, ours = sampled[1][is_free], values.elements(given.own, sampled[0][is_free])
    if np.count_nonzero(ours) < _FEWEST_SAMPLES or not np.isfinite(theirs).all():
        return None
    factor = float(theirs.dot(ours) / ours.dot(ours))
    return factor if norm(theirs - factor * ours) < _MOST_SCATTER * factor * norm(ours) else None


def _common_factor(gradients: Sequence[_Given]) -> float | None:
    """Averaging, clipping and a loss scale multiply all gradients alike. Experts do not outvote the rest."""
    known = [each for each in gradients if each.factor]
    most = max((each.holders for each in known), default=0)
    widest = [each for each in known if each.holders == most]
    matrices = [each for each in widest if each.own.dim() > 1]
    return (
        statistics.median_low(each.factor or 0.0 for each in (matrices if len(matrices) > 2 else widest))
        if known
        else None
    )


class Gradients:
    """`excuses` has what went wrong on the way to each parameter, by its id, and `explains_all` what did to all."""

    def __init__(
        self,
        step: ModelStep,
        reference: Reference,
        weights: Weights,
        referee: Referee,
        updates: Sequence[Update],
        excuses: Mapping[int, Judgement | Doubt],
        explains_all: Judgement | Doubt | None,
    ):
        self._step, self._reference, self._weights, self._referee = step, reference, weights, referee
        self._updates, self._excuses, self._explains_all = updates, excuses, explains_all
        self._noise = max(each.noise(reference.uses_cudnn) for each in step.passes)
        self._balances = {each.account.name: each for update in updates for each in update.balances}
        self._blame = step.model, Role.GRAD
        # What each optimizer's gradients were, as a multiple of the sum.
        self.factors: list[float] = []

    def _own(self, name: str) -> torch.Tensor:
        parameter = self._reference.weights[name]
        if parameter.grad is None:
            return torch.zeros_like(parameter)
        return parameter.grad.to_dense() if parameter.grad.is_sparse else parameter.grad

    def _records(self, role: Role, name: str) -> list[StoredRecord]:
        return self._step.records(role, self._reference.names[name])

    def judge(self) -> None:
        by_optimizer: dict[int | None, list[_Given]] = {}
        for name in self._reference.weights:
            records = self._records(Role.GRAD, name)
            if records and (whole := self._weights.whole(self._step, Role.GRAD, name)):
                holders = len({self._step.shares.get(stored.rank) for stored in records})
                given = _Given(name, records[0], whole, self._own(name), holders)
                by_optimizer.setdefault(records[0].record.optimizer, []).append(given)
            elif self._records(Role.LOCAL_GRAD, name):
                self._judge_terms(name)
            elif records:
                self._referee.leave_out(f"grad of {records[0].record.name}", _UNJOINED)
            else:
                self._report_absence(name)
        for number, gradients in by_optimizer.items():
            self._judge_given(
                gradients, next((each for each in self._updates if each.turns[0][1].optimizer == number), None)
            )

    def _excuse(self, name: str, stored: StoredRecord) -> Judgement | Doubt | None:
        excuse = self._explains_all or self._excuses.get(id(self._reference.weights[name]))
        if excuse is None and any(map(self._step.is_used_outside, self._records(Role.PARAM, name))):
            return _USED_OUTSIDE
        if excuse is None and stored.record.role is Role.GRAD:
            return self._why_not_a_sum(name, stored, self._balances.get(stored.record.name))
        return excuse

    def _why_not_a_sum(self, name: str, stored: StoredRecord, balance: Balance | None) -> Doubt | None:
        terms = [each.record for each in self._records(Role.LOCAL_GRAD, name) if each.origin is stored.origin]
        earlier = [term.record for entry in (balance.account.entries if balance else ()) for term in entry.terms]
        has_other_terms = any(term.seq > stored.record.seq for term in terms) or any(
            term.step != self._step.number for term in earlier
        )
        if has_other_terms or len({term.interruptions for term in terms}) > 1:
            return _OTHER_PASSES
        if stored.origin.facts.approximates:
            return _APPROXIMATED
        if balance is None or balance.evidence is not None:
            return None
        is_masked = balance.factor is None and balance.bound is None and balance.account.norm > 0
        return _REWEIGHTED if balance.is_reweighted else _MASKED if is_masked else None

    @functools.cached_property
    def _typical(self) -> float:
        """The root mean square of the median matrix among the gradients."""
        return statistics.median(_sizes_of_matrices(self._reference.weights.values()) or [0.0])

    def _scale(self, name: str, factor: float) -> float:
        """The terms of a vector's gradient may cancel, as a key's bias's do. They are as large as its matrix's."""
        own, module = self._reference.weights[name], self._reference.modules.get(name.rpartition(".")[0])
        sizes = _sizes_of_matrices(module.parameters(recurse=False)) if module and own.dim() < 2 else []
        return factor * max([*sizes, _TERMS_OF_VECTOR * self._typical * (own.dim() < 2)]) * math.sqrt(own.numel())

    def _weigh(self, given: _Given, own: torch.Tensor, factor: float, noise: float) -> Weighing:
        spot = Spot(given.stored, "", Cause.GRADIENT, self._blame)
        return self._referee.weigh(spot, [given.whole], own, Stretch(noise, self._scale(given.name, factor)))

    def _judge_given(self, gradients: list[_Given], update: Update | None) -> None:
        # Clipping by value leaves many gradients with one largest element.
        peaks = Counter(_peak(each.whole) for each in gradients)
        bound = max(peaks, key=lambda peak: (peaks[peak] if peak else 0, peak))
        for each in gradients:
            each.factor = _factor(each, bound)
        sound = [each for each in gradients if self._excuse(each.name, each.stored) is None]
        loss_scale = update.loss_scale if update else 1.0
        averaged = 1 / (len(set(self._step.shares.values())) * loss_scale)
        factor = _common_factor(sound) or _common_factor(gradients) or averaged
        self.factors.append(factor * loss_scale)
        uncertainties = [each.uncertainty for each in update.balances] if update else []
        is_half = statistics.median(uncertainties or [0.0]) > _HALF_REDUCTION
        noise = max(self._noise, dtypes.noise("bfloat16")) if is_half else self._noise
        layers = self._clipped_layers(update, averaged)
        for each in gradients:
            own = each.own if factor == 1 else each.own * factor
            weighing = self._weigh(each, own, factor, noise)
            if weighing.failed and bound and _peak(each.whole) == bound:
                again = self._weigh(each, own.clamp(-bound, bound), factor, noise)
                weighing = weighing if again.failed else again
            is_clipped = False
            if weighing.failed and layers and each.factor:
                is_clipped = not (again := self._weigh(each, each.own * each.factor, each.factor, noise)).failed
                weighing = again if is_clipped and layers > 1 else weighing
            self._referee.keep(weighing, own)
            if finding := weighing.judgement.finding:
                weighing.judgement.excuse = self._excuse(each.name, each.stored) or (
                    _CLIPPED_ALONE if is_clipped else None
                )
                terms = self._weigh_terms(each.name)
                finding.cause = Cause.BACKWARD if terms and terms.failed else Cause.GRADIENT

    def _clipped_layers(self, update: Update | None, averaged: float) -> int:
        """Return how many groups of layers were each clipped to a norm of their own. One may seem so by chance."""
        groups = update.clusters if update else []
        if len(groups) < 2 or not factors.are_clipped_by_layer(groups):
            return 0
        largest = max(groups, key=factors.factor_of)
        excess = factors.factor_of(largest) / averaged - 1
        tolerance = min(each.uncertainty for each in largest)
        # Clipping raises nothing. Beside a single group that it lowered, the rest is as backward made it.
        return 0 if excess > tolerance or (len(groups) == 2 and excess < -tolerance) else len(groups) - 1

    def _weigh_terms(self, name: str) -> Weighing | None:
        """What each backward pass made is only sampled."""
        records, own = self._records(Role.LOCAL_GRAD, name), self._own(name)
        weighings = []
        for way in joining.of_shape(joining.ways_of_state(self._step, records), own.shape):
            whole = way.build_plainly()
            if (sampled := joining.sampled(whole)) is not None:
                theirs = values.samples_as_whole(sampled[1], whole.leaf.dtype, whole.ranks)
                ours = torch.from_numpy(values.elements(own, sampled[0]))
                scale = self._scale(name, math.sqrt(len(ours) / own.numel()))
                spot = Spot(records[0], "", Cause.BACKWARD, self._blame)
                weighings.append(
                    self._referee.weigh(spot, [theirs], ours, Stretch(self._noise, scale))._replace(samples=ours)
                )
        return min(
            weighings, key=lambda weighing: (weighing.failed, weighing.judgement.ruling.error), default=None
        )

    def _judge_terms(self, name: str) -> None:
        """No optimizer took this gradient, or it is sparse."""
        stored = self._records(Role.LOCAL_GRAD, name)[0]
        if (weighing := self._weigh_terms(name)) is None:
            self._referee.leave_out(f"grad of {stored.record.name}", Doubt("the run has no elements of it"))
        elif self._referee.keep(weighing, weighing.samples).failed:
            weighing.judgement.excuse = self._excuse(name, stored)

    def _report_absence(self, name: str) -> None:
        gradient, stored = self._reference.weights[name].grad, self._records(Role.PARAM, name)[0]
        was_asked_for = Role.LOCAL_GRAD.value in stored.origin.facts.phases
        is_frozen = name in self._reference.trainable and stored.record.frozen
        if not (is_frozen or (gradient is not None and was_asked_for and self._own(name).any())):
            return
        spot = Spot(stored, "", Cause.BACKWARD, self._blame)
        finding = new_finding("missing-value", Kind.MISSING, spot, sorted(self._step.shares))
        finding.site = finding.site._replace(role=Role.GRAD)
        finding.evidence.append(OneSideLacks(Which.SOURCE))
        self._referee.fault(spot, finding.ranks, finding).excuse = (
            _FROZEN if is_frozen else self._excuse(name, stored)
        )
