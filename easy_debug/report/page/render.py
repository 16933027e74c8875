"""The report as one HTML page. Users' text reaches the script only as data, and the page only as text nodes."""

from __future__ import annotations

import base64
import gzip
import hashlib
import html
import json
from importlib import resources

from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.report import text
from easy_debug.report.page.contents import contents
from easy_debug.report.page.plain import clean

# In the order in which they run. They share one scope.
_SCRIPTS = "dom model address plot grid picture panel errors step_map course layers names ranks findings main"
# With the script and the styles, this keeps the page under 5 MB. A browser opens so many values in about a second.
_MOST_BYTES, _MOST_VALUES = 4_700_000, 120_000
_MOST_QUOTED = 50
_UNPACK = """const packed = Uint8Array.from(atob(document.getElementById("data").textContent), (char) => char.charCodeAt(0));
const data = await new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).json();"""


def _asset(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def _script() -> str:
    views = "\n".join(_asset(f"script/{name}.js") for name in _SCRIPTS.split())
    library = f"/* uPlot\n\n{_asset('uplot/LICENSE')}*/\n{_asset('uplot/uPlot.iife.min.js')}"
    return f'{library}\n(async () => {{\n"use strict";\n{_UNPACK}\n{views}}})();'


def _packed(outcome: Outcome, findings: text.Findings) -> str:
    most = _MOST_VALUES
    while True:
        data = json.dumps(contents(outcome, findings, most), separators=(",", ":"), allow_nan=False)
        packed = base64.b64encode(gzip.compress(data.encode(), 6, mtime=0)).decode()
        if len(packed) <= _MOST_BYTES or not most:
            return packed
        most //= 2


def _without_script(outcome: Outcome, findings: text.Findings) -> str:
    """A preview may block scripts, and grep cannot read what is compressed."""
    shown = (*(each for each in findings if not each.consequence), *text.suspicions(outcome))
    quoted = dict.fromkeys(clean(f"{each.source}   {each.source_text}") for each in shown if each.source_text)
    return "\n".join([text.render(outcome, findings), "", *list(quoted)[:_MOST_QUOTED]])


def render(outcome: Outcome, findings: text.Findings) -> str:
    script = _script()
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
 content="default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src 'sha256-{digest}'">
<link rel="icon" href="data:,"><title>Easy Debug: {text.lead_word(outcome)}</title>
<style>{_asset("uplot/uPlot.min.css")}{_asset("page.css")}</style></head>
<body><main></main><noscript><pre>{html.escape(_without_script(outcome, findings), quote=False)}</pre></noscript>
<script type="text/plain" id="data">{_packed(outcome, findings)}</script><script>{script}</script></body></html>
"""
