"""All that the page says of an outcome, as JSON."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from easy_debug.analysis.engine.registry import all_rules
from easy_debug.analysis.findings.charts import LastCalls, StepMap
from easy_debug.analysis.findings.evidence import Measured, Picture, Which, WithinRun
from easy_debug.analysis.findings.finding import Finding
from easy_debug.analysis.findings.outcome import Outcome, Status
from easy_debug.base.selection import pack_numbers
from easy_debug.base.text import numbers_apart
from easy_debug.report import text
from easy_debug.report.finding_view import FindingView
from easy_debug.report.page.over_time import over_time
from easy_debug.report.page.plain import clean, size, stretches
from easy_debug.report.page.stacks import job_frames
from easy_debug.report.page.value_table import ValueTable
from easy_debug.report.wording import weight_map

_MOST_LINES = 200


def _picture(picture: Picture, has_many_ranks: bool) -> dict[str, Any]:
    return vars(picture) | {
        "grid": [[size(cell, 3) for cell in row] for row in picture.grid],
        "ranks": pack_numbers(picture.ranks) if has_many_ranks else "",
    }


def _sides(finding: Finding, outcome: Outcome) -> list[str]:
    """Return whose the two values of a finding are."""
    if finding.compared_ranks:
        within = next((fact.which for fact in finding.evidence if isinstance(fact, WithinRun)), None)
        return [
            f"rank {rank}" + ("" if within is None else f" of the {within.noun}")
            for rank in finding.compared_ranks
        ]
    if outcome.lists_each_fault:
        return ["the job", "the reference"]
    if len(outcome.sides) == 2:
        return [f"{clean(side)} ({which.noun})" for which, side in zip(Which, outcome.sides)]
    return ["found", "expected"] if outcome.is_check else [which.noun for which in Which]


def _worst(finding: Finding) -> dict[str, Any] | None:
    measured = next((fact for fact in finding.evidence if isinstance(fact, Measured)), None)
    if measured is None or measured.difference.pair is None or measured.difference.is_estimate:
        return None
    return {"index": measured.index, "values": [clean(each) for each in numbers_apart(*measured.difference.pair)]}


def _finding(finding: Finding, is_cause: bool, outcome: Outcome, table: ValueTable) -> dict[str, Any]:
    view = FindingView(finding, outcome.has_many_ranks)
    return {
        "headline": clean(view.headline),
        "rule": finding.code,
        "is_cause": is_cause,
        "value": table.number(finding.value),
        "place": clean(finding.place),
        "step": finding.step,
        "ranks": pack_numbers(finding.ranks),
        "tensor": clean(finding.type_name),
        "source": clean(finding.source),
        "code": clean(finding.source_text),
        "error": size(finding.rel_error),
        "details": [clean(line) for line in [*view.lines(detailed=True), view.rerecording] if line],
        "sides": _sides(finding, outcome),
        "worst": _worst(finding),
        "picture": finding.picture and _picture(finding.picture, outcome.has_many_ranks),
    }


def _findings(outcome: Outcome, table: ValueTable) -> Iterator[dict[str, Any]]:
    """A finding that merely stands beside an earlier one of its rule is not known to be a cause."""
    seen: set[str] = set()
    for finding in outcome.findings:
        is_cause = outcome.lists_each_fault or not (finding.is_consequence or finding.code in seen)
        seen.add(finding.code)
        yield _finding(finding, is_cause, outcome, table)


def _state(row: LastCalls) -> str:
    if row.exception:
        return f"raised {row.exception}"
    if any(is_pending for _, is_pending in row.calls):
        return "waiting"
    state = "ended" if row.has_ended else "last stood still here" if row.line.label else "in no collective"
    return f"never arrived; {state}" if row.is_absent else state


def _last_calls(row: LastCalls) -> dict[str, Any]:
    return {
        "ranks": pack_numbers(row.ranks),
        "is_at_fault": row.is_at_fault,
        "state": clean(_state(row)),
        "source": clean(row.line.label),
        "code": clean(row.line.text),
        "calls": [(call.step, clean(call.describe()), is_pending) for call, is_pending in row.calls],
        "stack": [(frame.is_users, clean(frame.text)) for frame in job_frames(row.stack)],
    }


def _step_map(step_map: StepMap, table: ValueTable) -> dict[str, Any]:
    return {
        **stretches(step_map.steps, step_map.steps_each),
        "world_size": step_map.world_size,
        "ranks_each": step_map.ranks_each,
        "cells": [(*cell, state, table.number(value)) for cell, (state, value) in step_map.cells.items()],
    }


def _words(outcome: Outcome, findings: text.Findings) -> dict[str, Any]:
    warnings = filter(None, [text.never_agreed(findings), *outcome.warnings])
    notes = [*weight_map.lines(outcome.weight_map, True), *text.notes(outcome), *text.ledger(outcome)]
    return {
        "verdict": outcome.verdict.value,
        "word": text.lead_word(outcome),
        "summary": clean(text.summary(outcome, findings)),
        "filters": clean(text.filters(outcome)),
        "sides": list(map(clean, outcome.sides)),
        "footer": clean(text.footer(outcome)),
        "inexact": clean(outcome.inexact),
        "unjudged": list(map(clean, outcome.unjudged[:_MOST_LINES])),
        "warnings": list(map(clean, warnings))[:_MOST_LINES],
        "notes": list(map(clean, filter(None, notes)))[:_MOST_LINES],
        "checks": [
            {"code": code, "status": status.value, "reason": reason and clean(reason)}
            for code, status, reason, applies in outcome.checks
            if applies or status is not Status.SKIPPED or outcome.lists_each_fault
        ],
        "rules": {code: {"summary": rule.summary, "causes": rule.causes} for code, rule in all_rules().items()},
    }


def contents(outcome: Outcome, findings: text.Findings, most_values: int) -> dict[str, Any]:
    charts = outcome.charts
    linked = [each.value for each in (*outcome.findings, *outcome.suspicions)]
    linked += [each.value for each in charts.caught] + [value for _, value in charts.map.cells.values()]
    table = ValueTable(charts.values, linked, most_values)
    return {
        **_words(outcome, findings),
        **table.contents(),
        "is_one_run": len(outcome.sides) == 1,
        "is_verify": outcome.lists_each_fault,
        "findings": list(_findings(outcome, table)),
        "total_findings": outcome.total_findings,
        "suspicions": [_finding(each, False, outcome, table) for each in outcome.suspicions],
        "map": _step_map(charts.map, table) if charts.map.steps else None,
        "course": charts.course and over_time(charts.course),
        "caught": [{"ranks": pack_numbers(ranks), "value": table.number(value)} for ranks, value in charts.caught],
        "spared": pack_numbers(charts.spared),
        "collectives": list(map(_last_calls, charts.last_calls)),
    }
