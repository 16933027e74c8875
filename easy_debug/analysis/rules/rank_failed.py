from __future__ import annotations

from easy_debug.analysis.engine.check_rule import CheckRule
from easy_debug.analysis.findings.evidence import RanksElsewhere
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.base.selection import pack_numbers
from easy_debug.schema.collectives import Call
from easy_debug.schema.roles import Role


class RankFailed(CheckRule):
    code = "rank-failed"
    kind = Kind.COLLECTIVE
    roles = frozenset({Role.COLLECTIVE})
    summary = "Some ranks raised by themselves, and the launcher ended the others before they could wait."
    causes = "Whatever the exception says: often a bad sample, or too little memory, on one rank."
    ignore_if = "You know of the exception, and want to see what else the run shows. The run still cannot pass."
    headline = "{ranks} failed first, at step {step}"
    finishes_after = ("collective-mismatch", "hang", "unreceived-send")

    def finish(self) -> None:
        logs = self.check.collectives.logs
        failures = {rank: log.index.failure for rank, log in logs.items() if log.index.failure and not log.pending}
        if not failures or len(failures) == len(logs) or self.ranking.count(*self.finishes_after):
            return
        first = failures[min(failures)]
        stand_in = Call(
            op="exception",
            group="",
            members=pack_numbers(sorted(failures)),
            number=0,
            step=first.step or 0,
            source=first.source,
        )
        finding = self.finding_on_call(stand_in, list(failures), Cause.EXCEPTION)
        finding.evidence.append(RanksElsewhere({rank: logs[rank].whereabouts() for rank in failures}))
        self.report(finding)
