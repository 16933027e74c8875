"""Measures what the job's dtype does to the reference's own code, at the places that differed.

Attention over large scores, a long sum and a stretch of unrecorded modules all magnify rounding. So the step is
replayed in the job's dtypes, and how far that lands from the wide replay is the rounding to be expected there.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

import torch

from easy_debug.analysis.judging.budget import Allowance
from easy_debug.analysis.judging.holding import JUMP
from easy_debug.analysis.judging.lockstep import OwnRounding
from easy_debug.replay.referee import Doubt, Judgement, Place, Weighing

# A larger tensor is kept as so many random projections along its rows, and along its columns.
_KEPT_WHOLE, _PROJECTIONS = 4096, 32
# Code that loses more than this on the way forward is unfit for its dtype, which is a fault.
_MOST_FORWARD = 0.1
# Stands for the error of a value that is zero in the reference.
_HUGE = 1e30
_ALL_ROUNDING = Doubt("in the job's dtype it is mostly rounding, in the reference too")


def _probe(tensor: torch.Tensor) -> torch.Tensor:
    """Return a few numbers whose distances are, in proportion, those of the tensors."""
    plain = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
    plain = plain.to(torch.promote_types(plain.dtype, torch.float32)).nan_to_num(0.0, 0.0, 0.0)
    if plain.numel() <= _KEPT_WHOLE:
        return plain.flatten().double().cpu()
    rows, generator = plain.reshape(-1, plain.shape[-1]), torch.Generator().manual_seed(0)
    left, right = (torch.randn(size, _PROJECTIONS, generator=generator).to(rows) for size in rows.shape)
    return (left.T @ rows @ right).flatten().double().cpu() / _PROJECTIONS


class _Seen(NamedTuple):
    judgement: Judgement
    probe: torch.Tensor


def _key(judgement: Judgement) -> Hashable:
    stored = judgement.spot.stored
    return stored.origin, stored.record.seq, judgement.spot.place


def may_be_rounding(judgement: Judgement) -> bool:
    difference = judgement.difference
    is_inexact = bool(difference.unequal) and not (difference.discrete or difference.nonfinite)
    return is_inexact and (judgement.spot.place[0].traits.gradient or judgement.ruling.error <= _MOST_FORWARD)


def may_be_scaled(judgement: Judgement) -> bool:
    """A norm's gradient that was summed in a half dtype scatters too much for a small scale to be sure."""
    return judgement.ruling.is_doubted and judgement.spot.place[0].traits.of_parameter


class SecondOpinion:
    def __init__(self) -> None:
        self._wide: dict[Hashable, _Seen] = {}
        self._found: dict[Place, OwnRounding] = {}
        # The gradients that are a multiple of what the reference makes when it rounds just as the job did.
        self._scaled: dict[Hashable, Judgement] = {}
        self._all_rounding: set[Hashable] = set()

    def see_wide(self, weighing: Weighing, own: torch.Tensor) -> None:
        if may_be_rounding(weighing.judgement) if weighing.failed else may_be_scaled(weighing.judgement):
            self._wide[_key(weighing.judgement)] = _Seen(weighing.judgement, _probe(own))

    def see_narrow(self, weighing: Weighing, own: torch.Tensor) -> None:
        if (seen := self._wide.get(_key(weighing.judgement))) is None:
            return
        difference, error = seen.judgement.difference, min(seen.judgement.ruling.error, _HUGE)
        rounds_alike = 2 * weighing.judgement.difference.scatter < difference.scatter
        if rounds_alike and weighing.failed and weighing.judgement.spot.place[0].traits.of_parameter:
            self._scaled[_key(weighing.judgement)] = weighing.judgement
        if not seen.judgement.finding:
            return
        if not weighing.failed and 2 * weighing.judgement.difference.distance < difference.distance:
            rounding = OwnRounding(
                error, abs(difference.slope), difference.largest / (difference.peak or math.inf)
            )
        else:
            gap, size = _probe(own) - seen.probe, float(seen.probe.norm())
            slope = abs(float(gap.dot(seen.probe))) / size**2 if size else 0.0
            rounding = OwnRounding(float(gap.norm()) * error / difference.distance, slope)
        place = weighing.judgement.spot.place
        if error > Allowance.OWN_ROUNDING.ceiling and error <= JUMP * rounding.error:
            self._all_rounding.add(_key(weighing.judgement))
        elif 2 * JUMP * rounding.error > error or 2 * JUMP * rounding.slope > abs(difference.slope):
            self._found[place] = OwnRounding(*map(max, rounding, self._found.get(place, rounding)))

    def add_to(self, known: dict[Place, OwnRounding]) -> bool:
        """Return whether anything was found that may change a ruling."""
        for place, found in self._found.items():
            known[place] = OwnRounding(*map(max, found, known.get(place, found)))
        return bool(self._found)

    def applied_to(self, judgements: list[Judgement]) -> list[Judgement]:
        for each in judgements:
            if each.is_fault and _key(each) in self._all_rounding:
                each.excuse = _ALL_ROUNDING
        return [each if each.finding else self._scaled.get(_key(each), each) for each in judgements]
