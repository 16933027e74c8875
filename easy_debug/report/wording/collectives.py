"""Who waits for whom, and whose calls do not fit."""

from __future__ import annotations

from collections.abc import Mapping

from easy_debug.analysis.findings import evidence as facts
from easy_debug.base.selection import lines_by_rank, name_ranks
from easy_debug.report.wording.differences import describe
from easy_debug.report.wording.dispatch import Subject, headline, lines

_MOST_GROUPS = 4


def _by_rank(texts: Mapping[int, str]) -> list[str]:
    groups = lines_by_rank(texts)
    if len(groups) <= _MOST_GROUPS + 1:
        return groups
    return [*groups[:_MOST_GROUPS], f"and {len(groups) - _MOST_GROUPS:,} more"]


@headline.register
def _disagree(evidence: facts.CallsDisagree, subject: Subject) -> str:
    odd, what = subject.finding.ranks, evidence.part.value
    if len(odd) == len(evidence.calls):
        who = f"{name_ranks(odd)} disagree on the {what}"
    else:
        who = f"{name_ranks(odd)} {'has' if len(odd) == 1 else 'have'} another {what} than the rest"
    number = evidence.calls[odd[0]].number
    return f"{who} in call {number} of the group of {name_ranks(evidence.members)}, at step {subject.finding.step}"


@lines.register
def _calls_disagree(evidence: facts.CallsDisagree, subject: Subject) -> list[str]:
    return _by_rank({rank: call.describe() for rank, call in evidence.calls.items()})


@lines.register
def _calls_at(evidence: facts.CallsAt, subject: Subject) -> list[str]:
    return _by_rank({rank: call.describe(source) for rank, (call, source) in evidence.calls.items()})


def _whereabouts(rank: facts.Whereabouts) -> str:
    if rank.end and rank.end.exception is not None:
        return f"raised {rank.end.exception} at {rank.end.source}"
    if rank.held and not rank.has_ended:
        return f"has launched {rank.held.describe()}, step {rank.held.step}, but its device has not come to it"
    if rank.end and rank.has_ended:
        state = "ended" if rank.end.step is None else f"ended at step {rank.end.step}"
    else:
        state = f"is at {rank.stalled_at}" if rank.stalled_at else "is not in any collective"
    call = (
        f"its last call was {rank.last_call.describe()}, step {rank.last_call.step}"
        if rank.last_call
        else "it made no call"
    )
    record = f"; it last recorded {rank.last_record.describe()}" if rank.last_record else ""
    return f"{state}; {call}{record}"


@lines.register
def _ranks_elsewhere(evidence: facts.RanksElsewhere, subject: Subject) -> list[str]:
    return _by_rank({rank: _whereabouts(whereabouts) for rank, whereabouts in evidence.ranks.items()})


@lines.register
def _ranks_waiting(evidence: facts.RanksWaiting, subject: Subject) -> list[str]:
    waits = evidence.ranks.items()
    return _by_rank(
        {rank: f"waiting in {wait.call.describe()}, for {name_ranks(wait.awaited)}" for rank, wait in waits}
    )


@headline.register
def _wait_in_cycle(evidence: facts.WaitInCycle, subject: Subject) -> str:
    return f"{name_ranks(subject.finding.ranks)} wait for each other in a cycle at step {subject.finding.step}"


@headline.register
def _never_received(evidence: facts.NeverReceived, subject: Subject) -> str:
    return f"rank {evidence.receiver} never receives the send of rank {evidence.sender} at step {subject.finding.step}"


@lines.register
def _wrong_result(evidence: facts.WrongResult, subject: Subject) -> list[str]:
    expected = f"the {evidence.reduction} of the inputs" if evidence.reduction else "what was sent"
    return [f"the output is not {expected}: {describe(evidence.measured)}"]


@lines.register
def _not_contiguous(evidence: facts.NotContiguous, subject: Subject) -> list[str]:
    return ["the tensor is not contiguous, which this backend ignores; pass tensor.contiguous()"]
