"""Where a run breaks the laws of a training step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from easy_debug.analysis.findings import training as facts
from easy_debug.base.selection import name_numbers, name_ranks
from easy_debug.base.text import count, number, shorten, some
from easy_debug.report.wording.dispatch import Subject, headline, lines

_MOST_NUMBERS = 6


def _share(share: float) -> str:
    return f"{share * 100:.2g}%" if share < 0.995 else f"{share * 100:,.0f}%" if math.isfinite(share) else "all"


def _times(ratio: float) -> str:
    return f"{ratio:,.0f} times" if 10 <= ratio < 1e6 else f"{number(ratio, 2)} times"


def _passes(numbers: Sequence[int], of: int) -> str:
    """They count from 0, as micro-batches do."""
    return f"{name_numbers('backward pass', numbers).replace('passs', 'passes')} of {of}"


def _listed(texts: Sequence[str]) -> str:
    return some(texts, _MOST_NUMBERS)


def _span(least: float, most: float) -> str:
    ends = dict.fromkeys(f"{end:,.0f}" if abs(end) >= 100 else number(end, 2) for end in (least, most))
    return " to ".join(ends)


def factor(least: facts.Factor, most: facts.Factor, is_clipped: bool = False) -> str:
    parts = ["the sum of what backward made"]
    if most.ranks > 1:
        parts.append(f"divided by {most.ranks} (the mean over ranks)")
    if most.scale != 1 or least.scale != 1:
        parts.append(f"divided by {_span(least.scale, most.scale)} (the loss scale)")
    if (rest := _span(least.rest, most.rest)) != "1":
        is_clipping = is_clipped or (" to " in rest and 0 < least.rest < most.rest < 1.05)
        parts.append(f"times {rest} ({'clipping' if is_clipping else 'clipping, or a factor of the job'})")
    return f"the optimizer was given {', '.join(parts)}"


@lines.register
def _extent(evidence: facts.Extent, subject: Subject) -> Iterator[str]:
    others = [name or "the model" for name in evidence.names[1:]]
    parts = [f"also {count(len(others), 'other ' + evidence.noun)}: {some(others)}"] if others else []
    if evidence.later_steps:
        parts.append(f"again at {count(evidence.later_steps, 'later step')}")
    if parts:
        yield "; ".join(parts)


@headline.register
def _holds_earlier(evidence: facts.HoldsEarlier, subject: Subject) -> str:
    holds = f"the gradient at step {subject.finding.step} still holds"
    if evidence.is_whole:
        return f"{holds} step {evidence.step}'s; was zero_grad called?"
    return f"{holds} a part of step {evidence.step}'s"


@lines.register
def _earlier_share(evidence: facts.HoldsEarlier, subject: Subject) -> Iterator[str]:
    yield f"it is what backward made plus the gradient of step {evidence.step}, which is {_share(evidence.share)} of its size"


@headline.register
def _some_ranks(evidence: facts.SomeRanks, subject: Subject) -> str:
    return f"the gradient at step {subject.finding.step} is not reduced over {name_ranks(evidence.group)}"


@lines.register
def _kept_ranks(evidence: facts.SomeRanks, subject: Subject) -> Iterator[str]:
    passes = (
        ""
        if len(evidence.passes) == evidence.all_passes
        else f" in {_passes(evidence.passes, evidence.all_passes)}"
    )
    yield f"on rank {evidence.holder} it holds only what {name_ranks(evidence.kept)} made{passes}"


@headline.register
def _lost_passes(evidence: facts.LostPasses, subject: Subject) -> str:
    is_all = len(evidence.lost) == evidence.all_passes
    which = "backward" if is_all else _passes(evidence.lost, evidence.all_passes)
    return f"what {which} made at step {subject.finding.step} never reached the optimizer"


@headline.register
def _uneven_passes(evidence: facts.UnevenPasses, subject: Subject) -> str:
    return f"the micro-batches of step {subject.finding.step} count unlike each other in the gradient"


@lines.register
def _weights_of_passes(evidence: facts.UnevenPasses, subject: Subject) -> Iterator[str]:
    yield f"their weights are {_listed([number(weight, 3) for weight in evidence.weights.values()])}"
    yield "is the gradient clipped or divided after each backward pass, and not once before the step?"


@headline.register
def _uneven_shards(evidence: facts.UnevenShards, subject: Subject) -> str:
    return f"the shards of one gradient were scaled unlike each other at step {subject.finding.step}"


@lines.register
def _factors_of_shards(evidence: facts.UnevenShards, subject: Subject) -> Iterator[str]:
    factors = [f"{factor:.5g} on rank {rank}" for rank, factor in evidence.factors.items()]
    yield f"what backward made was multiplied by {_listed(factors)}"
    yield "does each rank clip by the norm of its own shards? The norm must be summed over the ranks"


@headline.register
def _uneven_parameters(evidence: facts.UnevenParameters, subject: Subject) -> str:
    ratio = number(evidence.factor / evidence.other_factor, 3)
    others = name_ranks(evidence.other_ranks) if evidence.other_ranks else "other parameters"
    return (
        f"{subject.place} is scaled by {ratio} times as much as those of {others}, at step {subject.finding.step}"
    )


@lines.register
def _factors_of_parameters(evidence: facts.UnevenParameters, subject: Subject) -> Iterator[str]:
    yield (
        f"what backward made was multiplied by {number(evidence.factor)} here, "
        f"and by {number(evidence.other_factor)} for {shorten(evidence.other)}"
    )
    if evidence.other_ranks:
        yield "does each stage or rank clip by its own norm? The norm must be summed over the ranks"
    else:
        yield "are these gradients averaged and clipped as the others are?"


@lines.register
def _unexplained(evidence: facts.Unexplained, subject: Subject) -> Iterator[str]:
    tried = "some of the micro-batches, some of the ranks, clipping and masks do not explain that"
    left = f"the best multiple leaves {_share(evidence.residual)} of it"
    if evidence.lacks_earlier:
        yield f"{left}; {tried}"
        yield "it may hold the gradient of the step before, which is not there; record and check steps in a row"
    else:
        yield f"{left}; an earlier gradient, {tried}"


@lines.register
def _factor(evidence: facts.Factor, subject: Subject) -> Iterator[str]:
    yield factor(evidence, evidence, is_clipped=True)


@lines.register
def _clipped_to(evidence: facts.ClippedTo, subject: Subject) -> Iterator[str]:
    what = "no element is above" if evidence.by_value else "their norm is"
    threshold = number(evidence.size * evidence.scale, 3)
    yield f"{what} {number(evidence.size, 3)}, which is {threshold} over the loss scale of {evidence.scale:,.0f}"


@lines.register
def _never_reached(evidence: facts.NeverReached, subject: Subject) -> Iterator[str]:
    module = shorten(evidence.module) or "the model"
    yield f"it is trainable and in an optimizer, and {module} was called in {count(evidence.updates, 'step')}"


@headline.register
def _not_held(evidence: facts.NotHeld, subject: Subject) -> str:
    if evidence.is_replaced:
        return f"the optimizer holds a tensor that {subject.finding.site.name} has replaced, so it never trains"
    return f"{subject.finding.site.name} gets gradients, and no optimizer holds it"


@lines.register
def _idle_tensors(evidence: facts.NotHeld, subject: Subject) -> Iterator[str]:
    if evidence.idle:
        yield f"{evidence.optimizer} holds {count(evidence.idle, 'tensor')} that no model has, with no gradient"
        yield "make the optimizer after the weights are loaded, replaced or sharded"
    else:
        yield "it never changes; add it to the optimizer, or freeze it with requires_grad_(False)"


@headline.register
def _off_formula(evidence: facts.OffFormula, subject: Subject) -> str:
    name = subject.finding.site.name
    what = f"{evidence.moment} of {name}" if evidence.moment else f"the update of {name}"
    return f"{what} is not what {evidence.formula} gives{subject.where}"


@lines.register
def _how_far_off(evidence: facts.OffFormula, subject: Subject) -> Iterator[str]:
    if math.isfinite(evidence.error):
        yield f"it is {number(evidence.applied, 3)} times what the formula gives, with an error of {_share(evidence.error)}"
    else:
        yield "by the formula it would be zero"
    if evidence.moment:
        yield "the last step left another value, or something has changed the optimizer's state since"
    elif evidence.optimizer != evidence.formula:
        yield f"{evidence.optimizer} may be meant to differ from {evidence.formula}"
    else:
        yield "is the parameter listed twice, does it share its memory, or does a hook or a patch change the step?"


@headline.register
def _rounded_away(evidence: facts.RoundedAway, subject: Subject) -> str:
    return f"{evidence.dtype} weights take only {_share(max(evidence.applied, 0))} of their updates"


@lines.register
def _rate_too_small(evidence: facts.RoundedAway, subject: Subject) -> Iterator[str]:
    yield f"at a rate of at most {number(evidence.rate, 3)}, the rest is smaller than the step between two numbers"


@headline.register
def _not_its_master(evidence: facts.MasterApart, subject: Subject) -> str:
    return f"{subject.finding.site.name} differs from its master weight{subject.where}"


@lines.register
def _master_apart(evidence: facts.MasterApart, subject: Subject) -> Iterator[str]:
    yield f"the master differs by {_share(evidence.error)} of the weight"
    if evidence.overwrites is False:
        yield "the weight does not follow the updates; are the masters copied back after each step?"
    else:
        yield "the update overwrites the weight; were the masters refreshed after it was loaded or changed?"


@headline.register
def _state_lost(evidence: facts.StateLost, subject: Subject) -> str:
    if evidence.resumed_at is not None:
        return f"{evidence.optimizer} has no state, in a job that goes on from step {evidence.resumed_at}"
    what = "is empty again" if evidence.is_empty else "went back"
    return f"the state of {evidence.optimizer} {what}{subject.where}"


@lines.register
def _counter_went_back(evidence: facts.StateLost, subject: Subject) -> Iterator[str]:
    if evidence.was is not None:
        yield f"it had counted {count(int(evidence.was), 'step')}, and now counts {evidence.now or 0:.0f}"
    if evidence.resumed_at is None:
        yield "is the optimizer made anew, or its state cleared or loaded, during training?"
    else:
        yield "is the optimizer's state in the checkpoint, and is it loaded?"


@headline.register
def _changed_since(evidence: facts.ChangedSince, subject: Subject) -> str:
    return f"{subject.finding.site.name} changed after the update of step {evidence.step}, outside the optimizer"


@lines.register
def _changed_by(evidence: facts.ChangedSince, subject: Subject) -> Iterator[str]:
    by = f"{_share(evidence.error)} of" if evidence.error < 10 else _times(evidence.error)
    yield f"step {subject.finding.step} begins with a weight that is off what the optimizer left by {by} its size"


@headline.register
def _trained_before(evidence: facts.TrainedBefore, subject: Subject) -> str:
    name = subject.finding.site.name or "the model"
    return f"{name} trains in eval mode{subject.where}; it was in train mode at step {evidence.step}"


@headline.register
def _seen_before(evidence: facts.SeenBefore, subject: Subject) -> str:
    return f"the batch{subject.where} is the same as at step {evidence.step}"


@lines.register
def _data_left(evidence: facts.SeenBefore, subject: Subject) -> Iterator[str]:
    if evidence.fresh_at is None:
        yield "no other batch ever comes"
    else:
        yield f"the data had not run out: a new batch comes at step {evidence.fresh_at}"


@headline.register
def _same_samples(evidence: facts.SameSamples, subject: Subject) -> str:
    return (
        f"{name_ranks(subject.finding.ranks)} draw the same samples in generate() at step {subject.finding.step}"
    )


@lines.register
def _same_seed(evidence: facts.SameSamples, subject: Subject) -> Iterator[str]:
    yield "they have the same prompts and the same seed; seed each rank differently after the model is built"


@headline.register
def _leaps(evidence: facts.Leap, subject: Subject) -> str:
    return f"{evidence.place} leaps to {_times(evidence.size / evidence.usual)} its recent size{subject.where}"


@lines.register
def _leap(evidence: facts.Leap, subject: Subject) -> Iterator[str]:
    leaps = [each for each in subject.finding.evidence if isinstance(each, facts.Leap)]
    label = "the first to leave its past is " if evidence is leaps[-1] else "root mean square of "
    yield (
        f"{label}{evidence.place}: {number(evidence.size, 3)}, after at most {number(evidence.usual, 3)} "
        f"in {count(evidence.steps, 'step')}"
    )


@headline.register
def _constant(evidence: facts.Constant, subject: Subject) -> str:
    return f"{subject.place} is {number(evidence.value)} everywhere from step {subject.finding.step} on"


@lines.register
def _lasts(evidence: facts.Constant, subject: Subject) -> Iterator[str]:
    past = "it varied before" if evidence.has_varied else "the module before it gets only gradients of zero"
    yield f"{past}, and it stays so for at least {count(evidence.steps, 'step')}"


@lines.register
def _rate_changed(evidence: facts.RateChanged, subject: Subject) -> Iterator[str]:
    yield f"just before, at step {evidence.step}, the rate went from {number(evidence.was, 3)} to {number(evidence.now, 3)}"


@lines.register
def _weight_changed(evidence: facts.WeightChanged, subject: Subject) -> Iterator[str]:
    yield f"just before step {evidence.step}, the weight {shorten(evidence.name)} was changed outside the optimizer"


@lines.register
def _gradient_leapt(evidence: facts.GradientLeapt, subject: Subject) -> Iterator[str]:
    yield f"just before, at step {evidence.step}, the gradient was {_times(evidence.ratio)} its recent size"


@lines.register
def _only_batch(evidence: facts.OnlyBatchChanged, subject: Subject) -> Iterator[str]:
    yield "the rate, the last gradients and the weights are as usual, which leaves the batch"
