"""The report for a terminal: the verdict and the first finding, on one screen."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from easy_debug.analysis.engine.registry import rule_named
from easy_debug.analysis.findings.outcome import Outcome, Status, Verdict
from easy_debug.analysis.options import as_flags
from easy_debug.base.text import count, escape, shorten, some
from easy_debug.report.finding_view import FindingView
from easy_debug.report.wording import budgets, training, weight_map

_COLOURS = {Verdict.IDENTICAL: "32", Verdict.CLOSE: "32", Verdict.DIFFERENT: "31", Verdict.INCONCLUSIVE: "33"}
_SHOWN_WARNINGS, _SHOWN_SUSPICIONS, _SHOWN_CODES, _SHOWN_FAULTS = 5, 3, 7, 3
_LONGEST_LINE, _LONGEST_REASON = 440, 80
Findings = Sequence[FindingView]


def lead_word(outcome: Outcome) -> str:
    """A check compares with nothing, so it has words of its own."""
    if not outcome.is_check or outcome.verdict is Verdict.INCONCLUSIVE:
        return outcome.verdict.value.upper()
    if not outcome.findings:
        return "OK"
    return rule_named(outcome.findings[0].code).lead_word


def suspicions(outcome: Outcome) -> list[FindingView]:
    return [FindingView(finding, outcome.has_many_ranks) for finding in outcome.suspicions]


def summary(outcome: Outcome, findings: Findings) -> str:
    """Return what follows the verdict."""
    if findings:
        others = len(_by_line(findings)) - 1 if outcome.lists_each_fault else 0
        return findings[0].headline + (f", and {count(others, 'other fault')}" if others else "")
    if outcome.verdict is Verdict.INCONCLUSIVE:
        return outcome.unjudged[0] if outcome.unjudged else "nothing was compared"
    if outcome.suspicions:
        return f"{_why_it_passes(outcome)}, but {count(len(outcome.suspicions), 'suspicion')}"
    if outcome.shared_nonfinite is None and outcome.skipped:
        return f"{_why_it_passes(outcome)}, but {count(outcome.skipped, 'place')} skipped"
    if outcome.shared_nonfinite is None:
        return _why_it_passes(outcome)
    place, step, is_nan = outcome.shared_nonfinite
    where = (f" in {shorten(place, 120)}" if place else "") + ("" if step is None else f" at step {step}")
    return f"{_why_it_passes(outcome)}, but all hold {'a NaN' if is_nan else 'an infinity'}{where}"


def filters(outcome: Outcome) -> str:
    """Return what stands beside the verdict."""
    return f"[with {as_flags(outcome.filters)}]" if outcome.filters else ""


def skipped(outcome: Outcome) -> list[str]:
    """Return one line on the rules that had nothing to go by, or none."""
    by_reason: dict[str, list[str]] = {}
    for code, status, reason, applies in outcome.checks if outcome.compared or outcome.findings else ():
        if status is Status.SKIPPED and applies:
            by_reason.setdefault(shorten(reason or "", _LONGEST_REASON), []).append(code)
    groups = [f"{some(codes, _SHOWN_CODES)} ({reason})" for reason, codes in by_reason.items()]
    return [f"not checked: {'; '.join(groups)}"] if groups else []


def _why_it_passes(outcome: Outcome) -> str:
    if outcome.ignored:
        return "no finding but those that --ignore silenced"
    if outcome.filtered:
        return "no finding but those that the filters left out"
    if outcome.verdict is Verdict.IDENTICAL:
        return "no fault found" if outcome.inspected else "no difference"
    error, place = outcome.largest_error
    if not error:
        return "within tolerance"
    return f"within tolerance; the largest relative error is {error:.2g}" + (f", in {place}" if place else "")


def never_agreed(findings: Findings) -> str | None:
    names = list(dict.fromkeys(finding.name for finding in findings if finding.never_agreed))
    if not names:
        return None
    flag = shlex.quote(f"^{re.escape(shorten(names[0], 40))}$=local")
    return f'never agreed across ranks: {some(names)}; if that is meant, dump with layout="local" or pass --layout {flag}'


def _by_rule(counts: Counter[str]) -> str:
    return ", ".join(f"{count(number, 'finding')} of {code}" for code, number in counts.items())


def notes(outcome: Outcome) -> list[str]:
    lines = list(outcome.notes)
    if outcome.ignored:
        lines.append(f"--ignore silenced {_by_rule(outcome.ignored)}")
    if outcome.filtered:
        lines.append(f"the filters left out {_by_rule(outcome.filtered)}")
    return lines


def ledger(outcome: Outcome) -> list[str]:
    """Return one line on what became of the gradients, or none."""
    if not outcome.gradient_factor:
        return []
    (least, most), (plain, judged) = outcome.gradient_factor, outcome.updates_with_factor
    when = f"in {plain:,} of {count(judged, 'update')}, " if plain < judged else ""
    return [when + training.factor(least, most)]


def footer(outcome: Outcome) -> str:
    return f"{count(outcome.compared, 'value')} compared {outcome.scope}".rstrip()


def _finding_lines(finding: FindingView, detailed: bool) -> Iterator[str]:
    yield "   ".join(
        filter(None, (shorten(finding.place, 120), finding.tensor, finding.source, f"[{finding.code}]"))
    )
    yield from finding.lines(detailed)


def _law_broken_by(first: FindingView, others: Findings) -> FindingView | None:
    """A law that this very tensor breaks says why it differs."""
    spot = "training", first.phase, first.name, first.step
    return next((each for each in others if (each.kind, each.phase, each.name, each.step) == spot), None)


def _first_finding(outcome: Outcome, findings: Findings, detailed: bool) -> Iterator[str]:
    first = findings[0]
    yield from _finding_lines(first, detailed)
    if not detailed and (law := _law_broken_by(first, findings[1:])):
        yield from (f"{law.headline}   [{law.code}]", *law.lines(detailed))
    context = [] if first.last_equal is None else [f"last equal at step {first.last_equal}"]
    later = outcome.total_findings - 1 - sum(finding.never_agreed for finding in findings[1:])
    if later and not outcome.lists_each_fault:
        context.append(count(later, "later difference") + ("" if detailed else " (--detailed lists them)"))
    yield from filter(None, ("; ".join(context), first.rerecording))
    # A hang or a NaN is what the user came for, even if something went wrong before it.
    symptom = next((each for each in findings if each.kind in ("collective", "nonfinite")), first)
    if not detailed and symptom.kind != first.kind:
        yield f"later: {symptom.headline}   [{symptom.code}]"


def _by_line(findings: Findings) -> list[list[FindingView]]:
    """One line of a model's code may be at fault in every layer. Those findings share an entry."""
    by_line: dict[object, list[FindingView]] = {}
    for finding in findings:
        layer = re.sub(r"\d+", "", finding.name)
        by_line.setdefault((finding.code, finding.phase, finding.source, layer), []).append(finding)
    return list(by_line.values())


def _each_fault(findings: Findings) -> Iterator[str]:
    by_line = _by_line(findings)
    for number, (first, *others) in enumerate(by_line[:_SHOWN_FAULTS]):
        yield from ("", f"  {first.headline}") if number else ("",)
        lines = list(_finding_lines(first, detailed=False))
        lines += [f"the same line is at fault in {some([other.name for other in others])}"] if others else []
        yield from (f"    {line}" if number else f"  {line}" for line in lines)
    if rest := [finding.place for alike in by_line[_SHOWN_FAULTS:] for finding in alike]:
        yield from ("", f"  {count(len(rest), 'more fault')} (--detailed lists them): {some(rest)}")


def _all_findings(outcome: Outcome, findings: Findings, detailed: bool) -> Iterator[str]:
    if outcome.lists_each_fault and not detailed:
        yield from _each_fault(findings)
        return
    yield ""
    yield from (f"  {line}" for line in _first_finding(outcome, findings, detailed))
    for finding in findings[1:] if detailed else ():
        yield from ("", f"  {finding.headline}")
        yield from (f"    {line}" for line in _finding_lines(finding, detailed))
    if detailed and outcome.total_findings > len(findings):
        yield f"  and {outcome.total_findings - len(findings):,} more, which were only counted"
    if line := never_agreed(findings):
        yield from ("", line)


def _suspicions(outcome: Outcome, detailed: bool) -> Iterator[str]:
    """Beside a finding, each gets one line."""
    found = suspicions(outcome)
    shown = found if detailed else found[:_SHOWN_SUSPICIONS]
    for number, suspicion in enumerate(shown):
        is_brief = not detailed and bool(outcome.findings or number)
        if not number or not is_brief or (number == 1 and not outcome.findings):
            yield ""
        yield f"suspicion: {suspicion.headline}" + (f"   [{suspicion.code}]" if is_brief else "")
        yield from () if is_brief else (f"  {line}" for line in _finding_lines(suspicion, detailed))
    if len(found) > len(shown):
        yield f"{count(len(found) - len(shown), 'more suspicion')} (--detailed lists them)"


def _warnings(warnings: list[str], detailed: bool) -> Iterator[str]:
    shown = warnings if detailed else warnings[:_SHOWN_WARNINGS]
    if shown:
        yield ""
    yield from (f"warning: {warning}" for warning in shown)
    if len(warnings) > len(shown):
        yield f"{count(len(warnings) - len(shown), 'more warning')} (--detailed lists them)"


def _body(outcome: Outcome, findings: Findings, detailed: bool) -> Iterator[str]:
    if findings:
        yield from _all_findings(outcome, findings, detailed)
    elif outcome.inexact:
        yield from () if outcome.lists_each_fault else ("", f"  no longer identical from {outcome.inexact}")
        if detailed and outcome.nearest_to_limit:
            place, step, error, allowed = outcome.nearest_to_limit
            when = "" if step is None else f" at step {step}"
            yield f"  nearest to its limit: {place or 'the value'}{when}, with a relative error of {error:.2g}"
            yield f"  {budgets.describe(allowed)}"
    yield from _suspicions(outcome, detailed)
    # Without a finding, the first of these is the summary.
    unjudged = outcome.unjudged if findings else outcome.unjudged[1:]
    yield from _warnings([*unjudged, *outcome.warnings], detailed)
    yield from (
        "",
        *weight_map.lines(outcome.weight_map, detailed),
        *notes(outcome),
        *ledger(outcome),
        *skipped(outcome),
        footer(outcome),
    )


def render(outcome: Outcome, findings: Findings, detailed: bool = False, colour: bool = False) -> str:
    def safe(line: str) -> str:
        return escape(line if detailed else shorten(line, _LONGEST_LINE))

    verdict = lead_word(outcome)
    if colour:
        verdict = f"\x1b[1;{_COLOURS[outcome.verdict]}m{verdict}\x1b[0m"
    top = "  ".join(filter(None, (verdict, safe(summary(outcome, findings)), safe(filters(outcome)))))
    return "\n".join([top, *map(safe, _body(outcome, findings, detailed))])
