"""The report as one HTML page. Users' text reaches it only as JSON, and the script only as text nodes."""

from __future__ import annotations

import base64
import hashlib
import json
from importlib import resources
from typing import Any

from easy_debug.analysis.findings.finding import Finding, Outcome
from easy_debug.base.text import escape, shorten
from easy_debug.report import text

_MOST_FINDINGS, _MOST_WARNINGS = 200, 100


def _clean(line: str | None, width: int = 500) -> str:
    return escape(shorten(line or "", width))


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "headline": _clean(finding.headline),
        "place": _clean(finding.place),
        "tensor": _clean(finding.tensor),
        "source": _clean(finding.source),
        "code": _clean(finding.code),
        "details": [_clean(line) for line in [*finding.details, text.rerecording(finding)] if line],
        "picture": finding.picture,
    }


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def render(outcome: Outcome) -> str:
    causes = [finding for number, finding in enumerate(outcome.findings) if not (number and finding.consequence)]
    shown = causes[:_MOST_FINDINGS]
    warnings = [text.never_agreed(outcome), *outcome.unjudged, *outcome.warnings]
    data = {
        "verdict": outcome.verdict,
        "summary": _clean(text.summary(outcome)),
        "findings": list(map(_finding, shown)),
        "unlisted": outcome.total_findings - len(shown),
        "warnings": [_clean(line) for line in filter(None, warnings)][:_MOST_WARNINGS],
        "notes": [_clean(line) for line in [*outcome.notes, text.footer(outcome)]],
        "inexact": _clean(outcome.inexact),
        **outcome.charts,
    }
    script = _asset("page.js")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    embedded = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'">
<link rel="icon" href="data:,"><title>Easy Debug: {outcome.verdict}</title><style>{_asset("page.css")}</style></head>
<body><main></main><noscript>This report needs JavaScript. Its verdict is: {outcome.verdict}.</noscript>
<script type="application/json" id="data">{embedded}</script><script>{script}</script></body></html>
"""
