"""A finding as users get it: in words, with plain values for its fields."""

from __future__ import annotations

import functools
import math
import re
import shlex
from typing import Any

from easy_debug.analysis.engine.registry import rule_named
from easy_debug.analysis.findings.evidence import Allowed
from easy_debug.analysis.findings.finding import Finding
from easy_debug.analysis.findings.position import Tier
from easy_debug.analysis.findings.tokens import LoneTokens, Token, WorstToken
from easy_debug.base.selection import name_ranks
from easy_debug.report.wording import (  # noqa: F401
    budgets,
    collectives,
    differences,
    dispatch,
    nonfinite,
    ranks,
    replay,
    runs,
    tokens,
    training,
)

_JSON_FIELDS = (
    "code",
    "kind",
    "name",
    "leaf",
    "phase",
    "step",
    "ranks",
    "rel_error",
    "source",
    "cause",
    "estimated",
    "sequence",
    "position",
    "message",
)


def _token(finding: Finding) -> Token | None:
    return next((each.token for each in finding.evidence if isinstance(each, (WorstToken, LoneTokens))), None)


class FindingView:
    def __init__(self, finding: Finding, has_many_ranks: bool):
        self._subject = dispatch.Subject(finding, has_many_ranks)
        self._finding = finding
        self.code, self.kind = finding.code, finding.kind.value
        self.name, self.leaf, self.phase = finding.site.name, finding.leaf, finding.site.role.phase or None
        self.step, self.ranks, self.source = finding.step, finding.ranks, finding.source
        self.rel_error, self.estimated = finding.rel_error, finding.estimated
        self.cause = None if finding.cause is None else finding.cause.value
        self.place, self.tensor, self.last_equal = finding.place, finding.type_name, finding.last_equal
        self.source_text, self.picture, self.consequence = (
            finding.source_text,
            finding.picture,
            finding.is_consequence,
        )
        token = _token(finding)
        self.sequence = token.sequence if token else None
        self.position = token.position if token else None
        self.never_agreed = finding.position.tier in (Tier.NEVER_AGREED, Tier.NEVER_AGREED_NOR_MOST)

    @functools.cached_property
    def headline(self) -> str:
        subject = self._subject
        for evidence in self._finding.evidence:
            if own := dispatch.headline(evidence, subject):
                return own
        fields = {"name": self.name, "ranks": name_ranks(self.ranks), "step": self.step}
        return rule_named(self.code).headline.format(place=subject.place, where=subject.where, **fields)

    @functools.cached_property
    def details(self) -> list[str]:
        lines = [line for evidence in self._finding.evidence for line in dispatch.lines(evidence, self._subject)]
        return [*lines, advice] if (advice := rule_named(self.code).advice) else lines

    @property
    def _allowances(self) -> list[str]:
        return [budgets.describe(fact) for fact in self._finding.evidence if isinstance(fact, Allowed)]

    def lines(self, detailed: bool) -> list[str]:
        return [*self.details, *self._allowances] if detailed else self.details

    @property
    def message(self) -> str:
        return "; ".join([self.headline, *self.details])

    @property
    def rerecording(self) -> str | None:
        """The settings that would record whole tensors just where an estimate found something."""
        if not self.estimated or self.step is None:
            return None
        name = self.name
        if self._finding.site.role.traits.model_state:
            name = name.rpartition(".")[0] or name
        pattern = shlex.quote(f"^{re.escape(name)}($|\\.)" if name else "^$")
        return f"to see the values, run again with EASY_DUMP_LEVEL=tensor EASY_DUMP_STEPS={self.step} EASY_DUMP_INCLUDE={pattern}"

    def to_json(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _JSON_FIELDS}
        if self.rel_error is not None and not math.isfinite(self.rel_error):
            fields["rel_error"] = None
        return fields

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FindingView) and self.to_json() == other.to_json()

    def __repr__(self) -> str:
        return f"<Finding {self.code}: {self.message}>"
