from __future__ import annotations

from easy_debug.analysis.engine.check_rule import CheckRule
from easy_debug.analysis.findings.evidence import CallsDisagree
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.analysis.matching.collectives import must_match
from easy_debug.schema.roles import Role
from easy_debug.tensors.digest import odd_ranks


class CollectiveMismatch(CheckRule):
    code = "collective-mismatch"
    kind = Kind.COLLECTIVE
    roles = frozenset({Role.COLLECTIVE})
    summary = "The members of a collective differ in its op, shape, dtype, root or reduction."
    causes = "One rank makes an extra call or skips one, or has a batch of another size."
    ignore_if = "The backend accepts the difference, as with equal bytes in other shapes."

    def finish(self) -> None:
        for meeting in self.check.collectives.meetings:
            if part := meeting.disagreement():
                calls = meeting.calls
                odd = odd_ranks({rank: tuple(must_match(call).values()) for rank, call in calls.items()})
                finding = self.finding_on_call(calls[odd[0]], odd, Cause.MISMATCH)
                finding.evidence.append(CallsDisagree(part, meeting.members, calls))
                # After one, the ranks' calls are usually out of step for good.
                if self.report(finding):
                    return
