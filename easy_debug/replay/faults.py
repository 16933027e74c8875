"""Turns judgements into an outcome: each independent fault once, and what was skipped by name."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from easy_debug.analysis.findings.evidence import MayBeMeant
from easy_debug.analysis.findings.finding import Finding
from easy_debug.analysis.findings.outcome import Checked, NearestToLimit, Outcome, SharedNonfinite, Status
from easy_debug.analysis.findings.position import Position
from easy_debug.analysis.findings.rank_and_ignore import Ranking
from easy_debug.analysis.findings.training import Extent
from easy_debug.analysis.findings.values import State, Value, packed
from easy_debug.analysis.judging import explanation
from easy_debug.analysis.judging.budget import Allowance
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline.harm import nan_matters
from easy_debug.base.text import some
from easy_debug.replay.referee import Doubt, Judgement, Referee
from easy_debug.replay.verified_values import VerifiedValues
from easy_debug.schema.roles import Role

CODES = ("value-mismatch", "shape-mismatch", "missing-value", "replica-mismatch")
_FOLLOWS_SILENCED = Doubt("it follows from a difference that the flags silence")
_SKIPPED_BY_NAME = 1000
# A limit above this is said, since a fault that people would notice may hide under it.
_WORTH_A_NOTE = 0.02


class Faults:
    def __init__(self, options: Options, outcome: Outcome):
        self._options, self._outcome = options, outcome
        self.ranking = Ranking(options, outcome)
        # By their blame: each fault that was reported, the last step that had it, and how far it reaches.
        self.known: dict[Hashable, tuple[Finding, int, Extent]] = {}
        self._left_out: dict[Doubt, dict[str, None]] = {}
        self._nearest, self._has_passed_output = 0.0, False
        # Where the job's own dtype was found to round more than usual, with the limit that this made.
        self._magnified: dict[str, float] = {}

    def leave_out(self, what: str, doubt: Doubt) -> None:
        self._left_out.setdefault(doubt, {})[what] = None

    def take(self, referee: Referee) -> None:
        for reason, names in referee.left_out.items():
            self._left_out.setdefault(reason, {}).update(names)
        values = VerifiedValues(self._outcome.charts, referee.judgements)
        for judgement in sorted(referee.judgements, key=lambda each: each.spot.order):
            record, spot = judgement.spot.stored.record, judgement.spot
            if not self._options.wants(record.name, spot.leaf):
                self._outcome.filtered.update(
                    [judgement.finding.code] if judgement.finding and judgement.is_fault else ()
                )
                continue
            doubt = self._doubt_on(judgement) if judgement.finding else None
            value = values.add(judgement, doubt)
            if doubt and not doubt.is_suspicious:
                self.leave_out(spot.words, doubt)
                continue
            self._outcome.compared += 1
            if judgement.finding is None:
                self._passed(judgement)
            elif doubt or judgement.excuse is None:
                self._report(judgement, judgement.finding, doubt, value)

    def _doubt_on(self, judgement: Judgement) -> Doubt | None:
        """A difference that the flags silence cannot speak for another in the same code."""
        cause = judgement.cause
        if cause is judgement or cause.finding is None or judgement.doubt:
            return judgement.doubt
        name, leaf = cause.finding.site.name, cause.finding.leaf
        if self._options.wants(name, leaf) and not self._options.ignores(cause.finding.code, name, leaf):
            return None
        if cause.spot.blame != judgement.spot.blame:
            return _FOLLOWS_SILENCED
        judgement.excuse = None
        return None

    def _passed(self, judgement: Judgement) -> None:
        outcome, spot, ruling = self._outcome, judgement.spot, judgement.ruling
        record, is_equal = spot.stored.record, not judgement.difference.unequal
        self._has_passed_output |= record.role is Role.OUTPUT
        if judgement.difference.nans and nan_matters(record.role) and outcome.shared_nonfinite is None:
            outcome.shared_nonfinite = SharedNonfinite(spot.words, record.step, True)
        if is_equal:
            return
        outcome.note_inexact(spot.words, record.step)
        if not ruling.by_update:
            outcome.largest_error = max(outcome.largest_error, (ruling.error, spot.words))
        if ruling.limit and ruling.error > self._nearest * ruling.limit:
            self._nearest, allowed = (
                ruling.error / ruling.limit,
                explanation.allowed(ruling.budget, ruling.cancellation),
            )
            outcome.nearest_to_limit = NearestToLimit(spot.words, record.step, ruling.error, allowed)
        if ruling.budget.parts.get(Allowance.OWN_ROUNDING, 0.0) > _WORTH_A_NOTE:
            self._magnified[spot.words] = max(ruling.limit, self._magnified.get(spot.words, 0.0))

    def _report(self, judgement: Judgement, finding: Finding, doubt: Doubt | None, value: Value) -> None:
        spot, step, finding.value = judgement.spot, judgement.spot.stored.record.step, value
        blame = (spot.blame, doubt) if doubt else spot.blame
        if blame in self.known:
            first, last, extent = self.known[blame]
            if (first.site, first.leaf, first.step) == (finding.site, finding.leaf, step):
                first.ranks = sorted({*first.ranks, *finding.ranks})
            if spot.module is None and finding.site.name not in extent.names:
                extent.names = [*extent.names, finding.site.name]
            extent.later_steps += step > last
            self.known[blame] = first, step, extent
            value.state, value.wrong_ranks = State.SUSPECT if doubt else State.WRONG, packed(finding.ranks)
            value.note = f"the same fault as in {first.place} at step {first.step}"
            self._outcome.charts.map.mark(step, finding.ranks, value.state, value)
            return
        extent = Extent([finding.site.name])
        finding.position = Position.at(step, self._outcome.compared)
        finding.evidence += [*([MayBeMeant(doubt.reason)] if doubt else []), extent]
        # One that is silenced must not hide the next that shares its blame.
        if self.ranking.suspect(finding) if doubt else self.ranking.add(finding):
            self.known[blame] = finding, step, extent

    def finish(self) -> None:
        outcome = self._outcome
        self.ranking.settle(defaultdict(tuple))
        for code in CODES:
            if self.ranking.count(code) or self.ranking.suspects(code):
                outcome.checks.append(Checked(code, Status.FAILED))
            elif outcome.compared:
                outcome.checks.append(Checked(code, Status.PASSED))
            else:
                outcome.checks.append(Checked(code, Status.SKIPPED, "nothing was compared"))
        for doubt, names in self._left_out.items():
            self._say_left_out(list(names), doubt)
        if outcome.skipped and not self._has_passed_output:
            outcome.cannot_judge(
                "no module's output could be verified. If the model is compiled, record it with --inside-compiled."
            )
        if self._magnified:
            places = sorted(self._magnified, key=self._magnified.__getitem__, reverse=True)
            outcome.notes.append(
                f"the job's dtype itself rounds badly in {some(places, 2)}, "
                f"so errors of up to {self._magnified[places[0]]:.2g} pass there"
            )

    def _say_left_out(self, names: list[str], doubt: Doubt) -> None:
        outcome = self._outcome
        if doubt.is_note:
            outcome.notes.append(f"{doubt.reason}: {some(names)}")
        elif doubt.rules_out_pass:
            outcome.cannot_judge(f"{some(names, 2)}: not judged: {doubt.reason}")
        else:
            outcome.skipped += len(names)
            outcome.warn(f"skipped {some(names, 2)}: {doubt.reason}")
            reason = f"{some(names, _SKIPPED_BY_NAME)}: {doubt.reason}"
            outcome.checks.append(Checked(CODES[0], Status.SKIPPED, reason, applies=False))
