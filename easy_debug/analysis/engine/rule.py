"""What every rule declares, and how it speaks."""

from __future__ import annotations

from typing import ClassVar

from easy_debug.analysis.findings.finding import Finding, Kind
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.findings.rank_and_ignore import Ranking
from easy_debug.analysis.options import Options
from easy_debug.schema.roles import Role

ANY_ROLE = frozenset(Role)


class Rule:
    """Subclass `CheckRule` or `CompareRule`, not this."""

    # Users' scripts name it, so it never changes.
    code: ClassVar[str]
    # None for a rule that only warns.
    kind: ClassVar[Kind | None]
    # It is shown only records of these.
    roles: ClassVar[frozenset[Role]] = ANY_ROLE

    # Whether it would mislead where a framework's names, layouts or groups could not be recorded.
    needs_adapters: ClassVar[bool] = False

    # For `easy-debug explain`: what it means, its usual causes, and when to ignore it.
    summary: ClassVar[str]
    causes: ClassVar[str]
    ignore_if: ClassVar[str]
    # Unless that is always a finding, or always a warning.
    gives: ClassVar[str] = ""

    # The report fills in {place}, {name}, {ranks} and {step}. {where} is " on rank 1 at step 2", as far as
    # that applies. Some evidence has a headline of its own, which is then used instead.
    headline: ClassVar[str] = "{place} is wrong{where}"
    # What a report of `check` begins with, if its first finding is this rule's.
    lead_word: ClassVar[str] = "FAULT"
    # The last line of each finding.
    advice: ClassVar[str] = ""

    # The codes of the rules whose earlier findings make this one's mere consequences.
    follows_from: ClassVar[tuple[str, ...]] = ()
    # The codes of the rules that must finish first, because this one asks what they found.
    finishes_after: ClassVar[tuple[str, ...]] = ()
    # Of a live job, a finding may be taken back until so many steps have been made.
    settles_after: ClassVar[int] = 0

    def __init__(self, options: Options, outcome: Outcome, ranking: Ranking):
        self.options, self.outcome, self.ranking = options, outcome, ranking
        self.has_warned = False
        self._unjudged: str | None = None

    def report(self, finding: Finding, times: int = 1) -> bool:
        """Return False if it is silenced."""
        return not (self.needs_adapters and self.outcome.adapter_failure) and self.ranking.add(finding, times)

    def why_skipped(self) -> str | None:
        """Asked at the end, of a rule that found nothing. Return why it had nothing to go by, if so."""
        if self.options.ignores(self.code):
            return "--ignore silenced it"
        return (
            self.outcome.adapter_failure
            if self.needs_adapters and self.outcome.adapter_failure
            else self._unjudged
        )

    def can_apply(self) -> bool:
        """Whether input of this kind could give it anything to look at."""
        return True

    def warn(self, message: str) -> None:
        if not self.options.ignores(self.code):
            self.outcome.warn(message)
            self.has_warned = True

    def cannot_judge(self, message: str) -> None:
        if self.options.ignores(self.code):
            self.outcome.ignored[self.code] += 1
        else:
            self.outcome.cannot_judge(message)
            self._unjudged = message

    def finish(self) -> None:
        """Called after the last step."""

    def elaborate(self, finding: Finding) -> None:
        """Add evidence that takes reading values. Called once all findings are ranked, for the first few."""
