"""What a comparison or a check returns."""

from __future__ import annotations

import html
import math
import os
from typing import Any

from easy_debug.analysis.findings.outcome import Outcome, Verdict
from easy_debug.report import text
from easy_debug.report.finding_view import FindingView
from easy_debug.report.page import render as page

SCHEMA = 1
_EXIT_STATUS = {Verdict.IDENTICAL: 0, Verdict.CLOSE: 0, Verdict.DIFFERENT: 1, Verdict.INCONCLUSIVE: 2}


def _as_json(given: Any) -> Any:
    """JSON has no infinity, which a tolerance may be."""
    return str(given) if given == math.inf else given


class Report:
    def __init__(self, outcome: Outcome, detailed: bool = False):
        self._outcome, self._detailed = outcome, detailed
        self._findings = [FindingView(finding, outcome.has_many_ranks) for finding in outcome.findings]
        self._suspicions = [FindingView(finding, outcome.has_many_ranks) for finding in outcome.suspicions]

    @property
    def verdict(self) -> str:
        return self._outcome.verdict.value

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS[self._outcome.verdict]

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    @property
    def compared(self) -> int:
        return self._outcome.compared

    @property
    def findings(self) -> list[FindingView]:
        """Consequences of an earlier finding are only counted, unless the report is detailed."""
        return [finding for finding in self._findings if self._detailed or not finding.consequence]

    @property
    def suspicions(self) -> list[FindingView]:
        """What may be wrong, and may be meant. These leave the verdict alone."""
        return list(self._suspicions)

    @property
    def first(self) -> FindingView | None:
        return next(iter(self._findings), None)

    @property
    def warnings(self) -> list[str]:
        return [*self._outcome.unjudged, *self._outcome.warnings]

    @property
    def checks(self) -> list[dict[str, str | None]]:
        return [
            {"code": code, "status": status.value, "reason": reason}
            for code, status, reason, _ in self._outcome.checks
        ]

    @property
    def map(self) -> dict[str, str]:
        """Under `by_value`, what each weight is made of on the other side."""
        return dict(self._outcome.weight_map)

    def assert_ok(self) -> None:
        """Raise AssertionError with the report's text, unless the verdict is identical or close."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))

    def to_json(self) -> dict[str, Any]:
        outcome = self._outcome
        findings = [finding.to_json() for finding in self.findings]
        for finding, fields in zip(self.findings, findings):
            if finding.never_agreed:
                fields["message"] += (
                    '; it never agreed, so if it is meant to differ, declare it with layout="local"'
                )
        if self.first and self.first.rerecording:
            findings[0]["message"] += f"; {self.first.rerecording}"
        warnings = self.warnings
        if not (warnings or findings or outcome.compared):
            warnings = ["nothing was compared"]
        return {
            "schema": SCHEMA,
            "verdict": self.verdict,
            "compared": self.compared,
            "first": findings[0] if findings else None,
            "findings": findings,
            "suspicions": [suspicion.to_json() for suspicion in self._suspicions],
            "warnings": warnings,
            "differences": outcome.total_findings,
            "first_inexact": outcome.inexact,
            "notes": text.notes(outcome),
            "checks": self.checks,
            "map": self.map,
            "summary": text.summary(outcome, self._findings),
            "filters": {flag: _as_json(given) for flag, given in outcome.filters.items()},
        }

    def text(self, colour: bool = False) -> str:
        return text.render(self._outcome, self._findings, self._detailed, colour)

    def write_html(self, path: str | os.PathLike[str]) -> None:
        """Write the report as one page that needs no network."""
        with open(path, "w", encoding="utf-8") as file:
            file.write(page.render(self._outcome, self._findings))

    def __bool__(self) -> bool:
        # Or `assert report` would always pass.
        return self.ok

    def __str__(self) -> str:
        return self.text()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        # In a frame of its own, the page's styles and the notebook's leave each other alone.
        document = html.escape(page.render(self._outcome, self._findings))
        frame = f'<iframe sandbox="allow-scripts" style="width:100%;height:36em;border:0" srcdoc="{document}"></iframe>'
        return f"<pre>{html.escape(str(self))}</pre><details><summary>Charts</summary>{frame}</details>"
