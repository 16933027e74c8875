"""How each rank's log of collectives ends, for the page."""

from __future__ import annotations

from easy_debug.analysis.findings.charts import LastCalls
from easy_debug.analysis.findings.finding import Cause, Finding
from easy_debug.analysis.findings.values import Line
from easy_debug.analysis.matching.collectives import Collectives, RankLog
from easy_debug.store.runs import collective_log

_MOST_GROUPS = 50


def _line(log: RankLog) -> Line:
    """A rank that has ended may have stood still long before, and gone on."""
    if failure := log.index.failure:
        return Line(failure.source, log.index.source_text(failure.source))
    return Line(log.stalled.source, log.stalled.code) if log.stalled and not log.index.ended else Line(None, None)


def last_calls(collectives: Collectives, finding: Finding) -> list[LastCalls]:
    """Ranks that ended alike share a row. Those at fault come first, and then the smallest group."""
    at_fault = set(finding.ranks)
    groups: dict[object, list[RankLog]] = {}
    for rank, log in collectives.logs.items():
        calls = tuple((call.step, call.describe(), call.id in log.pending) for call in log.recent)
        failure = log.index.failure
        key = calls, failure and failure.exception, log.index.ended, _line(log), rank in at_fault
        groups.setdefault(key, []).append(log)
    rows = []
    for group in sorted(groups.values(), key=lambda logs: (logs[0].index.rank not in at_fault, len(logs)))[
        :_MOST_GROUPS
    ]:
        first, index = group[0], group[0].index
        failure = index.failure
        stack = failure.traceback if failure else "" if index.ended else collective_log.read_stacks(index)
        rows.append(
            LastCalls(
                ranks=[log.index.rank for log in group],
                is_at_fault=index.rank in at_fault,
                is_absent=index.rank in at_fault and finding.cause is Cause.ABSENT,
                calls=[(call, call.id in first.pending) for call in first.recent],
                exception=failure.exception if failure else None,
                has_ended=index.ended,
                line=_line(first),
                stack=stack or "",
            )
        )
    return rows
