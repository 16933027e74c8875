"""The two things that can be said of a piece of evidence. The other files here register them by its type."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import NamedTuple

from easy_debug.analysis.findings.evidence import Evidence
from easy_debug.analysis.findings.finding import Finding
from easy_debug.base.selection import name_ranks


class Subject(NamedTuple):
    """The finding that a piece of evidence belongs to."""

    finding: Finding
    has_many_ranks: bool

    @property
    def place(self) -> str:
        return self.finding.place or "the value"

    @property
    def where(self) -> str:
        finding = self.finding
        ranks = f" on {name_ranks(finding.ranks)}" if self.has_many_ranks and finding.ranks else ""
        return ranks + ("" if finding.step is None else f" at step {finding.step}")

    @property
    def source(self) -> str:
        ranks = self.finding.compared_ranks
        return f"rank {ranks[0]}'s value" if ranks else "the source"

    @property
    def baseline(self) -> str:
        ranks = self.finding.compared_ranks
        return f"rank {ranks[1]}'s" if ranks else "the baseline"


@functools.singledispatch
def headline(evidence: Evidence, subject: Subject) -> str | None:
    """Return a headline for the whole finding, if the evidence says more than the rule's own."""
    return None


@functools.singledispatch
def lines(evidence: Evidence, subject: Subject) -> Iterable[str]:
    """Yield the lines under the finding's place."""
    return ()
