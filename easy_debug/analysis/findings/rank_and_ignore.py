"""Collects the findings that --ignore lets through, in bounded memory, and puts cause before effect."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping

from easy_debug.analysis.findings.finding import Finding, Kind
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.findings.position import Position
from easy_debug.analysis.findings.values import Line, State, Value, packed
from easy_debug.analysis.options import Options

# Findings past this many are counted and not kept.
MAX_FINDINGS = 1000
_KIND_ORDER = {kind: number for number, kind in enumerate(Kind)}


def _rank(finding: Finding) -> tuple[Position, int]:
    return finding.position, _KIND_ORDER[finding.kind]


def _stands_beside(finding: Finding, cause: Finding) -> bool:
    """Whether nothing shows that the one fed the other."""
    traits = finding.site.role.traits
    is_sibling = traits.model_state and (finding.site.role, finding.step) == (cause.site.role, cause.step)
    return traits.freeform or is_sibling


class Ranking:
    def __init__(self, options: Options, outcome: Outcome):
        self._options, self._outcome = options, outcome
        self._kept: list[Finding] = []
        self._suspicions: list[Finding] = []
        self._counts: Counter[str] = Counter()
        # Silenced findings count here, since what comes after one is still not the first.
        self._earliest: dict[str, Position] = {}

    def add(self, finding: Finding, times: int = 1) -> bool:
        """Return False if --ignore silences it. With `times`, it also stands for later ones like it."""
        code, outcome = finding.code, self._outcome
        self._earliest[code] = min(finding.position, self._earliest.get(code, finding.position))
        if self._options.ignores(code, finding.site.name, finding.leaf):
            outcome.ignored[code] += times
            self._show(finding, State.EXCUSED).note = f"--ignore silenced a finding of {code}"
            return False
        self._counts[code] += times
        self._show(finding, State.NONFINITE if finding.kind is Kind.NONFINITE else State.WRONG)
        self._kept.append(finding)
        if len(self._kept) >= 2 * MAX_FINDINGS:
            self._sort()
        return True

    def suspect(self, finding: Finding) -> bool:
        """Return False if --ignore silences it."""
        if self._options.strict:
            return self.add(finding)
        if self._options.ignores(finding.code, finding.site.name, finding.leaf):
            return False
        self._show(finding, State.SUSPECT)
        self._suspicions.append(finding)
        return True

    def show_again(self, finding: Finding, state: State, where: str = "in an earlier step") -> None:
        """Take what the report only counts, or says once. On the page it must not look sound."""
        is_silenced = self._options.ignores(finding.code, finding.site.name, finding.leaf)
        self._show(finding, State.EXCUSED if is_silenced else state).note = f"{finding.code} again, as {where}"

    def adopt(self, finding: Finding, is_suspicion: bool = False) -> None:
        """Take a finding of another outcome, whose page is not this one."""
        finding.value = None
        (self.suspect if is_suspicion else self.add)(finding)

    def _show(self, finding: Finding, state: State) -> Value:
        charts, ranks, value = self._outcome.charts, packed(finding.ranks), finding.value
        if value is None:
            value = Value((finding.site, finding.leaf), finding.step, state, ranks, error=finding.rel_error)
            value.type_name, value.line = finding.type_name, Line(finding.source, finding.source_text)
            # A logged call is no tensor.
            finding.value = None if finding.kind is Kind.COLLECTIVE else charts.values.add(value)
        value.state, value.wrong_ranks = max(value.state, state), ranks
        charts.map.mark(finding.step, finding.ranks, state, finding.value)
        return value

    def suspects(self, code: str) -> bool:
        return any(finding.code == code for finding in self._suspicions)

    def count(self, *codes: str) -> int:
        """Return how many findings these rules have made that will be reported."""
        return sum(self._counts[code] for code in codes)

    def earliest(self, *codes: str) -> Position | None:
        """Return the first position at which one of these rules found something, silenced or not."""
        return min((self._earliest[code] for code in codes if code in self._earliest), default=None)

    def _sort(self) -> None:
        """A flood from one rule must not push out the first finding of another."""
        ranked = sorted(self._kept, key=_rank)
        firsts = set({finding.code: number for number, finding in reversed(list(enumerate(ranked)))}.values())
        chosen = sorted(range(len(ranked)), key=lambda number: number not in firsts)[:MAX_FINDINGS]
        self._kept = [ranked[number] for number in sorted(chosen)]

    def settle(self, follows_from: Mapping[str, Collection[str]]) -> None:
        """Put the findings into the outcome. `follows_from` has, for each rule, the rules that may explain its findings."""
        self._sort()
        firsts: dict[str, Finding] = {}
        for finding in self._kept:
            cause = next((first for code, first in firsts.items() if code in follows_from[finding.code]), None)
            finding.is_consequence = cause is not None and not _stands_beside(finding, cause)
            firsts.setdefault(finding.code, finding)
        self._outcome.findings, self._outcome.total_findings = self._kept, self._counts.total()
        self._outcome.suspicions = sorted(self._suspicions, key=_rank)
