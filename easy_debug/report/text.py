"""The report for a terminal: the verdict and the first finding, on one screen."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator

from easy_debug.analysis.findings.finding import Finding, Outcome
from easy_debug.base.text import count, escape, shorten, some

_COLOURS = {"identical": "32", "close": "32", "different": "31", "inconclusive": "33"}
_SHOWN_WARNINGS = 5
_WIDTH = 220


def summary(outcome: Outcome) -> str:
    """Return what follows the verdict."""
    if outcome.findings:
        return outcome.findings[0].headline
    if outcome.verdict == "inconclusive":
        return outcome.unjudged[0] if outcome.unjudged else "nothing was compared"
    if outcome.verdict == "close":
        error, where = outcome.largest_error
        largest = f"; the largest relative error is {error:.2g}" + f", in {where}" * bool(where)
        return "within tolerance" + largest * bool(error)
    return "no fault found" if outcome.inspected else "no difference"


def rerecording(finding: Finding) -> str | None:
    """Return the settings that would record whole tensors just where an estimate found something."""
    if not finding.estimated or finding.step is None:
        return None
    name = (
        finding.name
        if finding.phase not in ("param", "grad", "buffer")
        else finding.name.rpartition(".")[0] or finding.name
    )
    pattern = shlex.quote(f"^{re.escape(name)}($|\\.)" if name else "^$")
    return f"to see the values, run again with EASY_DUMP_LEVEL=tensor EASY_DUMP_STEPS={finding.step} EASY_DUMP_INCLUDE={pattern}"


def never_agreed(outcome: Outcome) -> str | None:
    names = list(dict.fromkeys(finding.name for finding in outcome.findings if finding.never_agreed))
    if not names:
        return None
    flag = shlex.quote(f"^{re.escape(shorten(names[0], 40))}$=local")
    return f'never agreed across ranks: {some(names)}; if that is meant, dump with layout="local" or pass --layout {flag}'


def footer(outcome: Outcome) -> str:
    return f"{count(outcome.compared, 'value')} compared {outcome.scope}".rstrip()


def _finding_lines(finding: Finding) -> Iterator[str]:
    if where := "   ".join(filter(None, (shorten(finding.place, 120), finding.tensor, finding.source))):
        yield where
    yield from finding.details


def _lines(outcome: Outcome, detailed: bool) -> Iterator[str]:
    findings = outcome.findings
    if findings:
        first = findings[0]
        yield ""
        yield from (f"  {line}" for line in _finding_lines(first))
        later = outcome.total_findings - 1 - sum(finding.never_agreed for finding in findings[1:])
        tail = [f"last equal at step {first.last_equal}"] if first.last_equal is not None else []
        if later:
            tail.append(count(later, "later difference") + ("" if detailed else " (--detailed lists them)"))
        yield from (f"  {line}" for line in ("; ".join(tail), rerecording(first)) if line)
        for finding in findings[1:] if detailed else ():
            yield ""
            yield f"  {finding.headline}"
            yield from (f"    {line}" for line in _finding_lines(finding))
        if detailed and outcome.total_findings > len(findings):
            yield f"  and {outcome.total_findings - len(findings):,} more, which were only counted"
        if line := never_agreed(outcome):
            yield ""
            yield line
    elif outcome.inexact:
        yield ""
        yield f"  no longer identical from {outcome.inexact}"
    warnings = [*outcome.unjudged[0 if findings else 1 :], *outcome.warnings]
    shown = warnings if detailed else warnings[:_SHOWN_WARNINGS]
    yield from [""] * bool(shown)
    yield from (f"warning: {warning}" for warning in shown)
    if len(warnings) > len(shown):
        yield f"{count(len(warnings) - len(shown), 'more warning')} (--detailed lists them)"
    yield ""
    yield from outcome.notes
    yield footer(outcome)


def render(outcome: Outcome, detailed: bool = False, colour: bool = False) -> str:
    def safe(line: str) -> str:
        return escape(line if detailed else shorten(line, 2 * _WIDTH))

    verdict = outcome.verdict.upper()
    if colour:
        verdict = f"\x1b[1;{_COLOURS[outcome.verdict]}m{verdict}\x1b[0m"
    return "\n".join([f"{verdict}  {safe(summary(outcome))}", *map(safe, _lines(outcome, detailed))])
