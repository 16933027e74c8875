"""The commands, as functions."""

from __future__ import annotations

import os
from typing import Any

from easy_debug.analysis.commands import compare_runs as runs
from easy_debug.analysis.commands.check_run import check_run
from easy_debug.analysis.commands.compare_files import compare_trees
from easy_debug.analysis.options import Options
from easy_debug.report.report import Report
from easy_debug.store.runs.run import Run, open_run
from easy_debug.tensors.trees import normalise

RunLike = str | os.PathLike[str] | Run


def _finished(report: Report, html: Any) -> Report:
    if html is not None:
        report.write_html(html)
    return report


def compare_values(
    a: Any,
    b: Any,
    detailed: bool = False,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    exact: bool = False,
) -> tuple[bool, str]:
    """Return whether two values are equal or differ by rounding alone, and a text that says how. `b` is the baseline."""
    options = Options.of(rtol=rtol, atol=atol, exact=exact)
    report = Report(compare_trees(normalise(a), normalise(b), options), detailed)
    return report.ok, str(report)


def compare_runs(
    source: RunLike,
    baseline: RunLike,
    *,
    noise: RunLike | None = None,
    detailed: bool = False,
    html: Any = None,
    **flags: Any,
) -> Report:
    """Compare a run with a baseline of any layout. The keywords are the flags of `easy-debug compare`."""
    options = Options.of(**flags)
    a, b = (open_run(run, allow_pickle=options.allow_pickle) for run in (source, baseline))
    third = None if noise is None else open_run(noise, allow_pickle=options.allow_pickle)
    return _finished(Report(runs.compare_runs(a, b, third, options), detailed), html)


def verify(
    run: RunLike, model: Any, optimizer: Any = None, *, detailed: bool = False, html: Any = None, **flags: Any
) -> Report:
    """Replay a run on a model, and judge each module by itself. The keywords are the flags of `easy-debug verify`.

    `model` and `optimizer` may be lists, and `model` a dict. They are left as they were.
    """
    from easy_debug.replay import verification
    from easy_debug.replay.request import Request

    models = model if isinstance(model, dict) else {str(at): each for at, each in enumerate(_listed(model))}
    outcome = verification.verify(Request(run, **flags), models, _listed(optimizer))
    return _finished(Report(outcome, detailed), html)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (list, tuple)) else [] if given is None else [given]


def _examine(run: RunLike, everything: bool, detailed: bool, html: Any, flags: dict[str, Any]) -> Report:
    options = Options.of(**flags)
    outcome = check_run(open_run(run, allow_pickle=options.allow_pickle), options, everything)
    return _finished(Report(outcome, detailed), html)


def compare_ranks(run: RunLike, *, detailed: bool = False, html: Any = None, **flags: Any) -> Report:
    """Compare the ranks of one run with each other."""
    return _examine(run, False, detailed, html, flags)


def check(run: RunLike, *, detailed: bool = False, html: Any = None, **flags: Any) -> Report:
    """Report all that one run can show: broken laws of a step, replicas that part, NaNs, hangs and damage."""
    return _examine(run, True, detailed, html, flags)
