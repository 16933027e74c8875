"""The logs of all ranks' collectives, lined up by group and number."""

from __future__ import annotations

import os
import socket
import time
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from easy_debug.analysis.findings.evidence import CallPart, Whereabouts
from easy_debug.base.errors import DamagedError
from easy_debug.base.selection import unpack_numbers
from easy_debug.schema.collectives import Call, Ended, Ending, LogLine, Stalled, Started, Waiting
from easy_debug.store.runs import collective_log
from easy_debug.store.runs.index import Index

# A live job may wait this long for an honest reason.
_PATIENCE_LIVE, _PATIENCE_DEAD = 2.0, 0.5
_RECENT_CALLS = 6


class Route(NamedTuple):
    """Of a send and its receive. A receive from any rank has no sender."""

    sender: int | None
    receiver: int | None
    tag: int | None


class Channel(NamedTuple):
    """Within one of these, calls are numbered."""

    group: str
    members: str
    route: Route | None


def channel_of(call: Call, rank: int) -> Channel:
    route = None
    if call.is_point_to_point:
        route = Route(rank, call.peer, call.tag) if call.is_send else Route(call.peer, rank, call.tag)
    return Channel(call.group, call.members, route)


def must_match(call: Call) -> dict[CallPart, Hashable]:
    return {
        CallPart.OP: "send" if call.is_point_to_point else call.op,
        CallPart.MODULE: call.module,
        # A dim of size 1 moves no element: a number and a list of one number meet without harm.
        CallPart.SHAPES: tuple(tuple(size for size in shape if size != 1) for shape in call.shapes),
        CallPart.DTYPES: call.dtypes,
        CallPart.ROOT: call.root,
        CallPart.REDUCTION: call.reduce,
    }


@dataclass
class Meeting:
    """One collective, or one send with its receive."""

    channel: Channel
    number: int
    # How many calls had gone before it, on the first rank that was read.
    order: int
    # Each different call, with the ranks that made it from the same place.
    variants: dict[Hashable, tuple[Call, list[int]]] = field(default_factory=dict)
    # The two shortest waits, and the rank of the shortest.
    waits: list[float] = field(default_factory=list)
    quickest: int = -1
    # The ranks that have launched it, and whose devices have not come to it.
    held: set[int] = field(default_factory=set)
    is_done_anywhere: bool = False

    @property
    def members(self) -> tuple[int, ...]:
        route = self.channel.route
        if route is None:
            return unpack_numbers(self.channel.members)
        return tuple(rank for rank in (route.sender, route.receiver) if rank is not None)

    @property
    def calls(self) -> dict[int, Call]:
        return {rank: call for call, ranks in self.variants.values() for rank in ranks}

    def disagreement(self) -> CallPart | None:
        """Return the first thing that should be equal in all calls and is not."""
        if len(self.variants) < 2:
            return None
        first, *others = (must_match(call) for call, _ in self.variants.values())
        # A rank that does not watch the model cannot name its modules.
        if any(call[CallPart.MODULE] is None for call in (first, *others)):
            del first[CallPart.MODULE]
        return next((part for part in first if any(other[part] != first[part] for other in others)), None)

    def note_wait(self, rank: int, waited: float) -> None:
        if not self.waits or waited < self.waits[0]:
            self.quickest = rank
        self.waits = sorted([*self.waits, waited])[:2]


@dataclass
class RankLog:
    index: Index
    recent: deque[Call] = field(default_factory=lambda: deque(maxlen=_RECENT_CALLS))
    # Calls that were launched and not seen to complete, by id.
    pending: dict[int, tuple[Meeting, Call]] = field(default_factory=dict)
    # The last number that it reached in each channel.
    reached: dict[Channel, int] = field(default_factory=dict)
    # What it last said of the wait for each of them, and when it last said any.
    waits: dict[int, float] = field(default_factory=dict)
    heard: float = 0.0
    # The calls that raised, and the first that timed out or was aborted on a device.
    failed: set[int] = field(default_factory=set)
    aborted: Call | None = None
    stalled: Stalled | None = None
    first_time: float | None = None

    @property
    def duration(self) -> float:
        return 0.0 if self.first_time is None else self.recent[-1].time - self.first_time

    @property
    def waited(self) -> float:
        return max(self.waits.values(), default=0.0)

    def has_reached(self, meeting: Meeting) -> bool:
        return self.reached.get(meeting.channel, -1) >= meeting.number

    @property
    def is_stuck(self) -> bool:
        """Whether it waits longer than a job that is merely busy would."""
        if not self.pending:
            return False
        if self.failed or self.aborted or self.waited >= _PATIENCE_LIVE:
            return True
        return self.waited >= _PATIENCE_DEAD and not self._is_alive()

    def _is_alive(self) -> bool:
        header = self.index.header
        if header.host == socket.gethostname() and not os.path.exists(f"/proc/{header.pid}"):
            return False
        # It says that it still waits each time the wait has doubled.
        return time.time() - self.heard < self.waited + 1

    def whereabouts(self) -> Whereabouts:
        last_call = self.recent[-1] if self.recent else None
        index = self.index
        held = next((call for meeting, call in self.pending.values() if index.rank in meeting.held), None)
        return Whereabouts(
            index.end,
            index.ended,
            self.stalled.source if self.stalled else None,
            last_call,
            index.last_record(),
            held,
        )

    def begin(self, meeting: Meeting, call: Call) -> None:
        # The middle of a long log is gone, and with it the ends of the calls before.
        if self.recent and call.id != self.recent[-1].id + 1:
            for earlier, _ in self.pending.values():
                earlier.held.discard(self.index.rank)
            self.pending.clear()
            self.waits.clear()
        self.pending[call.id] = meeting, call
        if call.queued:
            meeting.held.add(self.index.rank)
        self.reached[meeting.channel] = call.number
        self.recent.append(call)
        self.stalled = None
        if self.first_time is None:
            self.first_time = call.time

    def start(self, number: int) -> None:
        # An abort frees the streams, so what starts or ends after one says nothing of the hang.
        if number in self.pending and not self.aborted:
            self.pending[number][0].held.discard(self.index.rank)

    def wait(self, waiting: Waiting) -> None:
        self.heard = waiting.time
        if waiting.id in self.pending:
            self.waits[waiting.id] = waiting.waited

    def end(self, ended: Ended) -> None:
        if ended.how is Ending.FAILED:
            self.failed.add(ended.id)
        if ended.id not in self.pending:
            return
        meeting, call = self.pending[ended.id]
        if ended.how is Ending.ABORTED:
            self.aborted = self.aborted or call
        self.start(ended.id)
        if ended.how is Ending.FAILED or (call.queued and self.aborted):
            return
        del self.pending[ended.id]
        self.waits.pop(ended.id, None)
        if ended.how is Ending.DONE:
            meeting.is_done_anywhere = True
            if ended.waited is not None:
                meeting.note_wait(self.index.rank, ended.waited)


class Collectives:
    """Empty if any log is damaged, since a lost line would look like a rank that never came."""

    def __init__(self, indexes: Iterable[Index]):
        self.logs = {index.rank: RankLog(index) for index in indexes if collective_log.has_log(index)}
        self.damage = [loss for log in self.logs.values() if (loss := collective_log.loss(log.index))]
        self._meetings: dict[tuple[Channel, int], Meeting] = {}
        for log in self.logs.values():
            for line in collective_log.read_log(log.index):
                self._take(log, line)
        self.meetings = sorted(self._meetings.values(), key=lambda meeting: meeting.order)
        if self.damage:
            self.logs, self.meetings = {}, []

    def _take(self, log: RankLog, line: LogLine | DamagedError) -> None:
        if isinstance(line, Call):
            log.begin(self._join(log.index.rank, line), line)
        elif isinstance(line, Ended):
            log.end(line)
        elif isinstance(line, Waiting):
            log.wait(line)
        elif isinstance(line, Started):
            log.start(line.id)
        elif isinstance(line, Stalled):
            log.stalled = line
        else:
            self.damage.append(str(line))

    def _join(self, rank: int, call: Call) -> Meeting:
        key = channel_of(call, rank), call.number
        if key not in self._meetings:
            self._meetings[key] = Meeting(*key, order=call.id)
        meeting = self._meetings[key]
        variant = call.op, call.shapes, call.dtypes, call.root, call.reduce, call.stack, call.module
        meeting.variants.setdefault(variant, (call, []))[1].append(rank)
        return meeting

    def source_text(self, source: str | None) -> str | None:
        return next(filter(None, (log.index.source_text(source) for log in self.logs.values())), None)
