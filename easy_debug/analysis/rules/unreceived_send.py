from __future__ import annotations

from easy_debug.analysis.engine.check_rule import CheckRule
from easy_debug.analysis.findings.evidence import CallsAt, NeverReceived, RanksElsewhere
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.schema.roles import Role


class UnreceivedSend(CheckRule):
    code = "unreceived-send"
    kind = Kind.COLLECTIVE
    roles = frozenset({Role.COLLECTIVE})
    summary = "A send completed into a buffer, and its peer ended without ever receiving it."
    causes = "A wrong peer or tag, or one message more than the receiver expects."
    ignore_if = "The last messages are dropped on purpose, as when a producer runs ahead."
    finishes_after = ("collective-mismatch", "hang")

    def finish(self) -> None:
        if self.ranking.count(*self.finishes_after):
            return
        collectives = self.check.collectives
        routes = [(meeting, route) for meeting in collectives.meetings if (route := meeting.channel.route)]
        # These ranks take messages from anyone, so theirs cannot be counted.
        open_to_all = {route.receiver for _, route in routes if route.sender is None}
        for meeting, (sender, receiver, _) in routes:
            if sender is None or receiver is None or receiver in open_to_all or receiver not in collectives.logs:
                continue
            log = collectives.logs[receiver]
            if log.has_reached(meeting) or not log.index.ended or log.index.failure:
                continue
            send = meeting.calls[sender]
            finding = self.finding_on_call(send, [sender, receiver], Cause.UNMATCHED)
            finding.evidence = [
                NeverReceived(sender, receiver),
                CallsAt({sender: (send, None)}),
                RanksElsewhere({receiver: log.whereabouts()}),
            ]
            if self.report(finding):
                return
