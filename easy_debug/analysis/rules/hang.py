from __future__ import annotations

from easy_debug.analysis.engine.check_rule import CheckRule
from easy_debug.analysis.findings.evidence import NeverReceived, RanksElsewhere, RanksWaiting, Wait, WaitInCycle
from easy_debug.analysis.findings.finding import Cause, Finding, Kind
from easy_debug.analysis.matching.collectives import Meeting, RankLog
from easy_debug.base.selection import name_ranks
from easy_debug.schema.collectives import Call
from easy_debug.schema.roles import Role

Logs = dict[int, RankLog]


def _not_launched(rank: int, meeting: Meeting, logs: Logs) -> set[int]:
    """Return the members that have not made a call."""
    route = meeting.channel.route
    if route is None:
        return {
            member for member in meeting.members if member not in logs or not logs[member].has_reached(meeting)
        }
    candidates = logs.keys() - {rank} if route.sender is None else set(meeting.members)
    return candidates - meeting.calls.keys()


def _wait_in_vain(rank: int, logs: Logs, gone: set[int]) -> Wait | None:
    """Of the ranks in `gone`, every call that was launched counts as arrived at."""
    is_stuck = logs[rank].is_stuck
    for meeting, call in logs[rank].pending.values():
        # Where its own device has not come yet, it waits only for those who never will.
        is_waiting = is_stuck and rank not in meeting.held
        awaited = _not_launched(rank, meeting, logs)
        if is_waiting:
            awaited |= meeting.held - gone
        if awaited and (is_waiting or any(other in logs and logs[other].index.ended for other in awaited)):
            return Wait(call, awaited)
    return None


def _waits_in_vain(logs: Logs) -> dict[int, Wait]:
    """A device works on after the log has ended, unless it was waiting in vain itself."""
    gone: set[int] = set()
    while True:
        waits = {rank: wait for rank in logs if (wait := _wait_in_vain(rank, logs, gone))}
        left = {rank for rank, log in logs.items() if log.index.ended and log.pending and rank not in waits}
        if left <= gone:
            return waits
        gone |= left


def _left_unfinished(log: RankLog) -> Call | None:
    """Return a queued call that no member saw complete, though this one has ended."""
    for meeting, call in log.pending.values() if log.index.ended else ():
        if call.queued and not meeting.is_done_anywhere and call.id not in log.failed:
            return call
    return None


def _awaited_by(ranks: set[int], waits: dict[int, Wait]) -> set[int]:
    return {other for rank in ranks for other in waits[rank].awaited}


class Hang(CheckRule):
    code = "hang"
    lead_word = "HANG"
    kind = Kind.COLLECTIVE
    roles = frozenset({Role.COLLECTIVE})
    summary = "Ranks wait in a collective for one that never comes, or for each other."
    causes = (
        "A rank raised, ran out of batches or is stuck in its loader; a branch that only some ranks take; groups "
        "entered in different orders; a send that nobody receives."
    )
    ignore_if = "The job is live, and a rank is known to be busy for long, as while it saves a checkpoint."
    headline = "{ranks} never arrived at {name} at step {step}"
    finishes_after = ("collective-mismatch",)

    def finish(self) -> None:
        if self.ranking.count(*self.finishes_after):
            return
        logs = self.check.collectives.logs
        waits = _waits_in_vain(logs)
        culprits = _awaited_by(set(waits), waits) - waits.keys()
        if not waits:
            self._say_if_all_are_stuck(logs)
        elif not culprits:
            self.report(self._cycle(waits))
        elif known := culprits & logs.keys():
            self.report(self._absence(known, waits, logs))
        else:
            self.cannot_judge(
                f"{name_ranks(waits)} wait for {name_ranks(culprits)}, whose calls were not recorded"
            )

    def _say_if_all_are_stuck(self, logs: Logs) -> None:
        if stuck := [rank for rank, log in logs.items() if log.is_stuck and log.waited and not log.index.ended]:
            _, call = next(iter(logs[stuck[0]].pending.values()))
            self.cannot_judge(
                f"every member came to {call.describe()}, and it did not complete on {name_ranks(stuck)}"
            )
        elif aborted := {rank: log.aborted for rank, log in logs.items() if log.aborted}:
            self.cannot_judge(
                f"{aborted[min(aborted)].describe()} timed out or was aborted on {name_ranks(aborted)}"
            )
        elif left := {rank: last for rank, log in logs.items() if (last := _left_unfinished(log))}:
            self.cannot_judge(f"{name_ranks(left)} ended before {left[min(left)].describe()} was seen to complete")

    def _unreceived(self, sender: int, send: Call) -> Finding:
        assert send.peer is not None
        finding = self.finding_on_call(send, list({sender, send.peer}), Cause.UNMATCHED)
        finding.evidence.append(NeverReceived(sender, send.peer))
        return finding

    def _cycle(self, waits: dict[int, Wait]) -> Finding:
        # Those who merely wait for the cycle are not waited for in turn.
        cycle = set(waits)
        while (smaller := cycle & _awaited_by(cycle, waits)) != cycle:
            cycle = smaller
        sender = next((rank for rank in sorted(cycle) if waits[rank].call.is_send), None)
        if sender is not None and not any(waits[peer].call.is_send for peer in waits[sender].awaited):
            finding = self._unreceived(sender, waits[sender].call)
        else:
            finding = self.finding_on_call(waits[min(cycle)].call, list(cycle), Cause.CYCLE)
            finding.evidence.append(WaitInCycle())
        finding.evidence.append(RanksWaiting(waits))
        return finding

    def _absence(self, absent: set[int], waits: dict[int, Wait], logs: Logs) -> Finding:
        calls = {rank: wait.call for rank, wait in waits.items() if wait.awaited & absent}
        # A batch waits for its peers whichever way the messages go, and says nothing against its sender.
        sender = next((rank for rank, call in calls.items() if call.is_send and not call.batched), None)
        first_call, failure = next(iter(calls.values())), logs[min(absent)].index.failure
        if sender is not None:
            finding = self._unreceived(sender, calls[sender])
        elif failure is not None:
            finding = self.finding_on_call(first_call, list(absent), Cause.EXCEPTION, failure.source)
        else:
            finding = self.finding_on_call(first_call, list(absent), Cause.ABSENT)
        finding.evidence += [
            RanksElsewhere({rank: logs[rank].whereabouts() for rank in absent}),
            RanksWaiting(waits),
        ]
        return finding
