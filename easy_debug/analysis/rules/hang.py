"""Names the rank that a hang, or a mix-up of collectives, comes from."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from easy_debug.analysis.findings.finding import Finding, Outcome
from easy_debug.analysis.matching.collectives import Line, Meeting, RankLog, Slot, read_calls, what_must_match
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline import completeness as health
from easy_debug.base.selection import name_ranks, pack_numbers
from easy_debug.base.text import tensor_type
from easy_debug.store.runs import collective_log
from easy_debug.store.runs.run import Run
from easy_debug.tensors.digest import odd_ranks

_MOST_LINES = 5
# A straggler keeps the others waiting this long, this often, for this share of the run.
_LATE_SECONDS, _LATE_TIMES, _LATE_SHARE = 0.02, 5, 0.25
Found = tuple[tuple[Any, ...], Finding]


def describe_call(line: Line, source: str | None = None) -> str:
    tensors = [
        tensor_type(dtype, shape) for dtype, shape in zip(line.get("dtypes") or (), line.get("shapes") or ())
    ]
    words = [line["op"], ", ".join(tensors[:2]) + ", ..." * (len(tensors) > 2), line.get("reduce")]
    if "tag" in line:
        peer = "any rank" if line.get("peer") is None else f"rank {line['peer']}"
        words.append(f"{'to' if line['op'] == 'send' else 'from'} {peer}")
    elif line.get("root") is not None:
        words.append(f"with root {line['root']}")
    words += [line.get("by") and f"by {line['by']}", f"at {source or line.get('source')}"]
    return " ".join(filter(None, words))


def _finding(headline: str, line: Line, ranks: Any, cause: str, details: list[str]) -> Finding:
    finding = Finding("collective", headline, line["op"], "", "collective", line["step"], sorted(ranks))
    finding.source, finding.cause = line.get("source"), cause
    finding.details = details[:_MOST_LINES] + [f"and {len(details) - _MOST_LINES} more"] * (
        len(details) > _MOST_LINES
    )
    return finding


def _by_text(texts: dict[int, str]) -> list[str]:
    """Ranks in the same state share a line."""
    groups: dict[str, list[int]] = {}
    for rank, text in sorted(texts.items()):
        groups.setdefault(text, []).append(rank)
    return [
        f"{name_ranks(ranks)}: {text}" for text, ranks in sorted(groups.items(), key=lambda item: len(item[1]))
    ]


def _mismatch(slot: Slot, meeting: Meeting) -> Finding | None:
    lines = {rank: line for line, ranks in meeting.calls.values() for rank in ranks}
    wanted = [what_must_match(line) for line, _ in meeting.calls.values()]
    differing = [key for key in wanted[0] if any(its[key] != wanted[0][key] for its in wanted)]
    if not differing:
        return None
    odd = odd_ranks({rank: repr(what_must_match(line)) for rank, line in lines.items()})
    what = {"op": "call", "shapes": "shape", "dtypes": "dtype", "root": "root", "reduce": "reduction"}[
        differing[0]
    ]
    line = lines[odd[0]]
    who = f"{name_ranks(odd)} {'has' if len(odd) == 1 else 'have'} another {what} than the rest"
    if len(odd) == len(lines):
        who = f"{name_ranks(odd)} disagree on the {what}"
    headline = f"{who} in call {slot.number} of the group of {name_ranks(meeting.members)}, at step {line['step']}"
    return _finding(
        headline, line, odd, "mismatch", _by_text({rank: describe_call(its) for rank, its in lines.items()})
    )


def _crossed_lines(meetings: dict[Slot, Meeting], outcome: Outcome) -> Finding | None:
    """Calls that matched though they come from different places. A branch on rank does that every time."""
    users: dict[Any, set[int]] = {}
    for meeting in meetings.values():
        for line, ranks in meeting.calls.values():
            users.setdefault(tuple(line.get("stack", ())), set()).update(ranks)
    warned: set[Any] = set()
    for slot, meeting in meetings.items():
        calls = list(meeting.calls.values())
        if len(calls) < 2 or slot.channel or any(line.get("by") for line, _ in calls) or _mismatch(slot, meeting):
            continue
        stacks = [tuple(line.get("stack", ())) for line, _ in calls]
        depth = next((n for n, frames in enumerate(zip(*stacks)) if len(set(frames)) > 1), 0)
        places = {rank: (stack or ("?",))[depth] for stack, (_, ranks) in zip(stacks, calls) for rank in ranks}
        line = calls[0][0]
        shared = any(users[stack] & (places.keys() - set(ranks)) for stack, (_, ranks) in zip(stacks, calls))
        if shared and line.get("root") is None and line["op"] != "barrier":
            odd = odd_ranks(places)
            headline = f"one {line['op']} joins calls from different source lines at step {line['step']}"
            details = _by_text({rank: describe_call(line, at) for rank, at in places.items()})
            finding = _finding(
                headline, line, odd, "crossed_lines", [*details, "unrelated values may have been combined"]
            )
            finding.source = places[odd[0]]
            return finding
        if frozenset(places.values()) not in warned and len(warned) < 5:
            warned.add(frozenset(places.values()))
            where = "; ".join(_by_text(places)[:3])
            outcome.warn(
                f"one {line['op']} at step {line['step']} comes from different source lines ({where}), as with a branch on rank"
            )
    return None


def _whereabouts(log: RankLog) -> str:
    end = log.index.end or {}
    if "exception" in end:
        return f"raised {end['exception']} at {end.get('source')}"
    if log.index.ended:
        state = f"ended at step {end.get('step')}"
    else:
        state = f"is at {log.stalled_at}" if log.stalled_at else "is not in any collective"
    last = (
        f"its last call was {describe_call(log.recent[-1])}, step {log.recent[-1]['step']}"
        if log.recent
        else "it made no call"
    )
    recorded = health.last_act(log.index)
    return f"{state}; {last}" + (f"; it last recorded {recorded}" if recorded != "nothing" else "")


def _awaited(rank: int, slot: Slot, meeting: Meeting, logs: dict[int, RankLog]) -> set[int]:
    """Return the members that have not come to a call."""
    if slot.channel:
        return (set(logs) - {rank} if slot.channel[0] is None else set(meeting.members)) - meeting.arrived
    return {r for r in meeting.members if r not in logs or logs[r].reached.get(slot[:2], -1) < slot.number}


def _unreceived(sender: int, line: Line, details: list[str]) -> Finding:
    headline = f"rank {line['peer']} never receives the send of rank {sender} at step {line['step']}"
    return _finding(headline, line, {sender, line["peer"]}, "unmatched", details)


def _hang(meetings: dict[Slot, Meeting], logs: dict[int, RankLog], outcome: Outcome) -> Finding | None:
    waits: dict[int, tuple[Line, set[int]]] = {}
    for rank, log in logs.items():
        for slot, line in log.pending.values():
            awaited = _awaited(rank, slot, meetings[slot], logs)
            over = [r for r in awaited if r in logs and logs[r].index.ended]
            if awaited and (log.is_stuck or over):
                waits[rank] = (line, awaited)
                break
    if not waits:
        if stuck := [rank for rank, log in logs.items() if log.is_stuck and log.waited and not log.index.ended]:
            line = next(iter(logs[stuck[0]].pending.values()))[1]
            outcome.cannot_judge(
                f"every member came to {describe_call(line)}, and it did not complete on {name_ranks(stuck)}"
            )
        return None
    texts = {
        rank: f"waiting in {describe_call(line)}, for {name_ranks(awaited)}"
        for rank, (line, awaited) in waits.items()
    }
    culprits = set().union(*(awaited for _, awaited in waits.values())) - waits.keys()
    if not culprits:
        # Those who merely wait for the cycle are not waited for in turn.
        cycle = set(waits)
        while (smaller := cycle & set().union(*(waits[rank][1] for rank in cycle))) != cycle:
            cycle = smaller
        if senders := [rank for rank in sorted(cycle) if waits[rank][0]["op"] == "send"]:
            line = waits[senders[0]][0]
            if waits[line["peer"]][0]["op"] != "send":
                return _unreceived(senders[0], line, _by_text(texts))
        line = waits[min(cycle)][0]
        headline = f"{name_ranks(cycle)} wait for each other in a cycle at step {line['step']}"
        return _finding(headline, line, cycle, "cycle", _by_text(texts))
    known = culprits & logs.keys()
    if not known:
        outcome.cannot_judge(f"{name_ranks(waits)} wait for {name_ranks(culprits)}, whose calls were not recorded")
        return None
    unmatched = [
        (rank, line) for rank, (line, awaited) in waits.items() if line["op"] == "send" and awaited & known
    ]
    line = unmatched[0][1] if unmatched else next(line for line, awaited in waits.values() if awaited & known)
    details = [*_by_text({rank: _whereabouts(logs[rank]) for rank in known}), *_by_text(texts)]
    if unmatched:
        return _unreceived(*unmatched[0], details)
    finding = _finding(
        f"{name_ranks(known)} never arrived at {line['op']} at step {line['step']}", line, known, "absent", details
    )
    if "exception" in (end := logs[min(known)].index.end or {}):
        finding.source, finding.cause = end.get("source"), "exception"
    return finding


def _send_without_receive(meetings: dict[Slot, Meeting], logs: dict[int, RankLog]) -> Finding | None:
    """A small send may complete by itself, into a buffer that nobody reads."""
    anywhere = {slot.channel[1] for slot in meetings if slot.channel and slot.channel[0] is None}
    for slot, meeting in meetings.items():
        line = meeting.line
        if line["op"] == "send" and len(meeting.arrived) == 1 and line["peer"] not in anywhere:
            sender, log = slot.channel[0], logs.get(line["peer"])
            if (
                log
                and log.reached.get(slot[:2], -1) < slot.number
                and log.index.ended
                and "exception" not in (log.index.end or {})
            ):
                details = [f"rank {sender}: {describe_call(line)}", f"rank {line['peer']}: {_whereabouts(log)}"]
                return _unreceived(sender, line, details)
    return None


def _first_failure(logs: dict[int, RankLog]) -> Finding | None:
    """A rank that raised by itself, with the others ended before they could wait for it."""
    raised = {rank: log for rank, log in logs.items() if "exception" in (log.index.end or {}) and not log.pending}
    if not raised or len(raised) == len(logs):
        return None
    end = raised[min(raised)].index.end or {}
    line = {"op": "exception", "step": end.get("step", 0), "source": end.get("source")}
    details = _by_text({rank: _whereabouts(log) for rank, log in raised.items()})
    return _finding(
        f"{name_ranks(raised)} failed first, at step {line['step']}", line, raised, "exception", details
    )


def _stragglers(meetings: dict[Slot, Meeting], logs: dict[int, RankLog], outcome: Outcome) -> None:
    late: Counter[int] = Counter()
    lost: dict[int, float] = {}
    for slot, meeting in meetings.items():
        if (
            len(meeting.waits) == 2
            and not slot.channel
            and (gap := meeting.waits[1] - meeting.waits[0]) >= _LATE_SECONDS
        ):
            late[meeting.quickest] += 1
            lost[meeting.quickest] = lost.get(meeting.quickest, 0.0) + gap
    for rank, times in late.most_common(1):
        if times >= max(_LATE_TIMES, 0.9 * late.total()) and lost[rank] >= _LATE_SHARE * logs[rank].span:
            outcome.warn(
                f"rank {rank} is a straggler: it came last to {times:,} of the {late.total():,} collectives that had to "
                f"wait, and cost the others {lost[rank]:.1f} s"
            )


def _for_the_page(logs: dict[int, RankLog]) -> list[dict[str, Any]]:
    groups: dict[Any, list[int]] = {}
    for rank, log in logs.items():
        calls = tuple((line["step"], describe_call(line), line["id"] in log.pending) for line in log.recent)
        end = log.index.end or {}
        groups.setdefault((calls, end.get("exception") or ("ended" if log.index.ended else "")), []).append(rank)
    rows = []
    for (calls, state), ranks in sorted(groups.items(), key=lambda item: len(item[1]))[:50]:
        index = logs[ranks[0]].index
        stack = (index.end or {}).get("traceback") or collective_log.read_stacks(index)
        rows.append({"ranks": pack_numbers(ranks), "calls": calls, "state": state, "stack": stack[-6000:]})
    return rows


def examine(run: Run, options: Options, outcome: Outcome) -> list[Found]:
    newest = run.newest()
    indexes = [
        i
        for i in run.indexes
        if not i.worker and (i is newest[i.rank] if options.attempt is None else i.attempt == options.attempt)
    ]
    damage: list[str] = []
    meetings, logs = read_calls(indexes, damage)
    for message in damage:
        outcome.cannot_judge(message)
    if not logs or damage:
        return []
    meetings = dict(sorted(meetings.items(), key=lambda item: item[1].position))
    outcome.compared += sum(len(meeting.arrived) > 1 for meeting in meetings.values())
    mismatch = next(filter(None, (_mismatch(*item) for item in meetings.items() if len(item[1].calls) > 1)), None)
    stop = (
        mismatch or _hang(meetings, logs, outcome) or _send_without_receive(meetings, logs) or _first_failure(logs)
    )
    crossed = _crossed_lines(meetings, outcome)
    _stragglers(meetings, logs, outcome)
    found = [finding for finding in (crossed, stop) if finding]
    if found:
        outcome.charts["collectives"] = _for_the_page(logs)
    for finding in found:
        finding.code = next(
            filter(None, (health.code_at(log.index, finding.source) for log in logs.values())), None
        )
    return [((finding.step, -3 if finding is crossed else math.inf), finding) for finding in found]
