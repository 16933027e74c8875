"""Has the judge rule on each pair, and keeps the account of those that pass."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.findings.outcome import NearestToLimit, Outcome
from easy_debug.analysis.judging import explanation
from easy_debug.analysis.judging.judge import Judge
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.analysis.judging.value_log import ValueLog, passing_state
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.supplements import FITTED_BY_TRIAL
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline.emptiness import Emptiness
from easy_debug.base.text import some
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role
from easy_debug.tensors.difference import Basis, Difference
from easy_debug.tensors.torch_tensors import META_PREFIX
from easy_debug.tensors.trees import is_unseen

_MOST_PLACES = 100_000
_ONLY_NORM = "only its norm could be compared; record it again"
_DIFFERS_AT_FIRST = "it differs when it is first compared, perhaps by the rounding of earlier updates; compare from before the first"
_UNFOLLOWED = "at level auto nothing shows whether rounding took it so far"
_ESTIMATES = "errors from fingerprints are estimates"


class Judged(NamedTuple):
    measured: Measurement
    ruling: Ruling


@dataclass
class Rulings:
    """What did not pass of one pair. There may be several, where ranks pair directly."""

    wrong: list[Judged] = field(default_factory=list)
    # Under --exact: equal enough, but in another dtype.
    retyped: list[Judged] = field(default_factory=list)


def _is_retyped(measured: Measurement) -> bool:
    """Python's numbers and texts have no dtype of their own, so they fit an array's."""
    dtypes = {side.leaf.dtype for side in measured.fit}
    is_integer = "int" in dtypes and all(dtype.startswith(("int", "uint")) for dtype in dtypes)
    is_equal_text = "str" in dtypes and not measured.difference.unequal
    return len(dtypes) > 1 and not (is_integer or is_equal_text or dtypes == {"float", "float64"})


class Tally:
    def __init__(self, options: Options, outcome: Outcome):
        self.options, self.outcome = options, outcome
        self.judge, self.log = Judge(options), ValueLog(outcome.charts)
        # The roles of which anything has been judged.
        self.roles: set[Role] = set()
        # The last step in which each role and each site was judged.
        self.last_judged: dict[Role | Site, int | None] = {}
        self._emptiness = Emptiness()
        # Of the value that came nearest to its limit, the share of it that it took.
        self._nearest = 0.0
        # The step, the error and the place of each value that was too far off to pass without its past.
        self.unfollowed: list[tuple[int, float, str]] = []
        self._remarks: dict[str, dict[str, None]] = {}
        self._unjudged: dict[str, dict[str, None]] = {}
        self._left_out: dict[str, dict[str, None]] = {}

    def remark(self, text: str, place: str, unjudged: bool = False) -> None:
        """Say one thing of many places in one line."""
        self.log.say(text, place, unjudged)
        places = (self._unjudged if unjudged else self._remarks).setdefault(text, {})
        if len(places) < _MOST_PLACES:
            places[place or "the value"] = None

    def leave_out(self, pair: Pair, reason: str) -> None:
        """Note the phase of something that was not compared, where that is usual."""
        self.log.say(reason, pair.place)
        self._left_out.setdefault(reason, {})[pair.role.phase] = None

    def finish(self) -> None:
        self._emptiness.report(self.outcome)
        if self._left_out:
            by_phases: dict[str, list[str]] = {}
            for reason, phases in self._left_out.items():
                by_phases.setdefault(", ".join(phases), []).append(reason)
            reasons = (f"{phases} ({', or '.join(reasons)})" for phases, reasons in by_phases.items())
            self.outcome.notes.append(f"not compared: {'; '.join(reasons)}")
        for text, places in self._unjudged.items():
            self.outcome.cannot_judge(f"{some(list(places), 2)}: {text}")
        for text, places in self._remarks.items():
            self.outcome.warn(f"{some(list(places), 2)}: {text}")

    def _judge(self, pair: Pair, noise: Difference | None) -> list[Judged]:
        judged = []
        for task, result in zip(pair.tasks, pair.results):
            if result.difference is not None:
                measured = Measurement(task.fits[result.fit], result.difference, result.variants)
                judged.append(Judged(measured, self.judge.rule(pair, measured, noise)))
                continue
            if pair.role in FITTED_BY_TRIAL and not result.damaged:
                self.leave_out(pair, result.trouble)
                continue
            if result.damaged:
                self.log.say(result.trouble, pair.place, is_unjudged=True)
                self.outcome.cannot_judge(result.trouble)
            else:
                self.remark(f"not judged: {result.trouble}", pair.place, unjudged=True)
        return judged

    def take(self, pair: Pair, noise: Difference | None = None) -> Rulings | None:
        """Return None if nothing of the pair could be judged."""
        judged = self._judge(pair, noise)
        if not judged:
            return None
        self.roles.add(pair.role)
        if not self._emptiness.has_values:
            self._emptiness.take(stored.leaf for one in judged for stored in one.measured.fit[0].leaves())
        self.last_judged[pair.role] = self.last_judged[pair.site] = pair.step
        self.outcome.compared += (
            len(judged) if pair.recipes else sum(len(one.measured.fit[0].ranks) for one in judged)
        )
        measured, worst = max(judged, key=lambda one: (one.ruling.wrong, one.ruling.error))
        self.log.ruled(worst, measured.fit[0].type_name)
        rulings = Rulings()
        for one in judged:
            if one.ruling.wrong:
                rulings.wrong.append(one)
            elif self.options.exact and _is_retyped(one.measured):
                rulings.retyped.append(one)
            else:
                self._passed(pair, *one)
        if rulings.wrong and pair.uncertain:
            self.remark(f"cannot be aligned: {pair.uncertain}", pair.place, unjudged=True)
            return None
        if pair.is_unfollowed and rulings.wrong and not worst.by_user and worst.failed is not Test.NONFINITE:
            self.unfollowed.append((pair.step or 0, worst.error, pair.place))
            self.log.say(_UNFOLLOWED, pair.place, is_unjudged=True)
            return None
        return rulings

    def _passed(self, pair: Pair, measured: Measurement, ruling: Ruling) -> None:
        difference, (source, baseline) = measured.difference, measured.fit
        if pair.role.traits.extra and not (difference.basis is Basis.STATS and difference.unequal):
            self._passed_as_supplement(pair, difference)
            self.log.passed(source.ranks, ruling, passing_state(pair.role, difference))
            return
        is_retyped = _is_retyped(measured)
        if is_retyped:
            self.remark(
                f"the dtype is {source.leaf.dtype} in the source and {baseline.leaf.dtype} in the baseline",
                pair.place,
            )
        if difference.nans:
            self.remark("NaN in the same places on both sides", pair.place)
        if (source.leaf.value or "").startswith(META_PREFIX):
            self.remark("a meta tensor, which has a shape but no values to compare", pair.place)
        if ruling.is_doubted:
            self.remark(_DIFFERS_AT_FIRST, pair.place, unjudged=True)
        if is_unseen(source.leaf.value):
            self.remark("only a repr was seen", pair.place, unjudged=True)
        if difference.is_estimate:
            self._say_what_estimate_shows(pair, difference)
        if difference.unequal or is_retyped:
            self.outcome.note_inexact(pair.place, pair.step)
            # A parameter that starts at zero has a large relative error that says nothing.
            if not ruling.drifted and not ruling.by_update:
                self.outcome.largest_error = max(self.outcome.largest_error, (ruling.error, pair.place))
                self._note_if_nearest(pair, ruling)
        self.log.passed(source.ranks, ruling, passing_state(pair.role, difference, is_retyped))

    def _note_if_nearest(self, pair: Pair, ruling: Ruling) -> None:
        if ruling.error > self._nearest * ruling.limit and ruling.limit:
            self._nearest = ruling.error / ruling.limit
            allowed = explanation.allowed(ruling.budget, ruling.cancellation)
            self.outcome.nearest_to_limit = NearestToLimit(pair.place, pair.step, ruling.error, allowed)

    def _passed_as_supplement(self, pair: Pair, difference: Difference) -> None:
        """What there is to remark of a loss, a moment or a final weight has been said of what it follows from."""
        if difference.basis in (Basis.NORM, Basis.SUMS):
            self.leave_out(pair, "of these shards only the norm could be judged")
        if difference.distance or (difference.unequal and not pair.recipes):
            self.outcome.note_inexact(pair.place, pair.step)

    def _say_what_estimate_shows(self, pair: Pair, difference: Difference) -> None:
        basis = difference.basis
        self.log.say("the error is an estimate, as the values were not kept", pair.place)
        if basis is Basis.STATS and difference.unequal:
            self.remark("the bits differ, and statistics alone cannot tell by how much", pair.place, unjudged=True)
        elif self.options.exact:
            self.remark(
                "fingerprints without a digest cannot show that the bits are equal", pair.place, unjudged=True
            )
        elif basis is Basis.NORM:  # What a watched pass computes from it is compared in its place.
            self.remark(_ONLY_NORM, pair.place, unjudged=not (pair.role.traits.of_call or pair.role is Role.PARAM))
        elif basis is Basis.SUMS:
            self.remark("only the norm and sums could be judged", pair.place)
        if basis is not Basis.STATS and _ESTIMATES not in self.outcome.notes:
            self.outcome.notes.append(_ESTIMATES)
