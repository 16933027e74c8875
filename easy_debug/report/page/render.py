"""The report as one HTML page. Users' text reaches it only as JSON, and the script only as text nodes."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from typing import Any

from easy_debug.analysis.findings.charts import Charts, LastCalls
from easy_debug.analysis.findings.evidence import Picture
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.base.selection import pack_numbers
from easy_debug.base.text import escape, number, shorten
from easy_debug.report import text
from easy_debug.report.finding_view import FindingView

_MOST_FINDINGS, _MOST_WARNINGS = 200, 100
_LARGEST_ERROR = 1e6


def _clean(line: str | None, width: int = 500) -> str:
    return escape(shorten(line or "", width))


def _picture(picture: Picture) -> dict[str, Any]:
    return vars(picture) | {"range": [number(end) for end in picture.range]}


def _finding(finding: FindingView) -> dict[str, Any]:
    return {
        "headline": _clean(finding.headline),
        "place": _clean(finding.place),
        "tensor": _clean(finding.tensor),
        "source": _clean(finding.source),
        "code": _clean(finding.source_text),
        "rule": finding.code,
        "details": [_clean(line) for line in [*finding.lines(detailed=True), finding.rerecording] if line],
        "picture": finding.picture and _picture(finding.picture),
    }


def _drawable(error: float) -> float:
    return float(f"{min(error, _LARGEST_ERROR):.3g}")


def _last_calls(row: LastCalls) -> dict[str, Any]:
    return {
        "ranks": pack_numbers(row.ranks),
        "calls": [(call.step, call.describe(), is_pending) for call, is_pending in row.calls],
        "state": row.exception or ("ended" if row.has_ended else ""),
        "stack": row.stack,
    }


def _charts(charts: Charts) -> dict[str, Any]:
    step_map = {
        "steps": charts.column_steps,
        "steps_each": charts.steps_per_column,
        "ranks_each": charts.ranks_per_row,
        "cells": charts.cells,
    }
    return {
        "errors": [
            (p.step, shorten(p.label), _drawable(p.error), _drawable(p.limit), bool(p.wrong))
            for p in charts.points
        ],
        "errors_each": charts.values_per_point,
        "names": [(shorten(name, 200), _drawable(row.error), row.findings) for name, row in charts.names.items()],
        "map": step_map if charts.column_steps else None,
        "collectives": list(map(_last_calls, charts.last_calls)) or None,
    }


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def render(outcome: Outcome, findings: text.Findings) -> str:
    verdict = outcome.verdict.value
    shown = [finding for finding in findings if not finding.consequence][:_MOST_FINDINGS]
    warnings = [text.never_agreed(findings), *outcome.unjudged, *outcome.warnings]
    notes = [*text.notes(outcome), *text.ledger(outcome), *text.skipped(outcome), text.footer(outcome)]
    data = {
        "verdict": verdict,
        "word": text.lead_word(outcome),
        "summary": _clean(text.summary(outcome, findings)),
        "filters": _clean(text.filters(outcome)),
        "findings": list(map(_finding, shown)),
        "suspicions": list(map(_finding, text.suspicions(outcome))),
        "unlisted": outcome.total_findings - len(shown),
        "warnings": [_clean(line) for line in filter(None, warnings)][:_MOST_WARNINGS],
        "notes": list(map(_clean, notes)),
        "inexact": _clean(outcome.inexact),
        **_charts(outcome.charts),
    }
    script = _asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'">
<link rel="icon" href="data:,"><title>Easy Debug: {verdict}</title><style>{_asset("page.css")}</style></head>
<body><main></main><noscript>This report needs JavaScript. Its verdict is: {verdict}.</noscript>
<script type="application/json" id="data">{embedded}</script><script>{script}</script></body></html>
"""
