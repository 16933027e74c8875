"""The logs of all ranks' collectives, lined up by group and number."""

from __future__ import annotations

import os
import socket
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from easy_debug.base.selection import unpack_numbers
from easy_debug.store.runs import collective_log
from easy_debug.store.runs.index import Index

# A live job may wait this long for an honest reason.
_PATIENCE_LIVE, _PATIENCE_DEAD = 2.0, 0.5
Line = dict[str, Any]


class Slot(NamedTuple):
    """What the calls that belong together have in common. `channel` is sender, receiver and tag."""

    group: str
    channel: tuple[Any, ...]
    number: int


@dataclass
class Meeting:
    """One collective, or one send with its receive."""

    members: tuple[int, ...]
    # Ranks that made the same call from the same place share a line.
    calls: dict[Any, tuple[Line, list[int]]] = field(default_factory=dict)
    # The two shortest waits, and the rank of the shortest.
    waits: list[float] = field(default_factory=list)
    quickest: int = -1
    # How many calls had gone before it, on the rank with the fewest.
    position: int = 0

    @property
    def arrived(self) -> set[int]:
        return {rank for _, ranks in self.calls.values() for rank in ranks}

    @property
    def line(self) -> Line:
        return max(self.calls.values(), key=lambda call: len(call[1]))[0]


@dataclass
class RankLog:
    index: Index
    recent: list[Line] = field(default_factory=list)
    # Calls that were launched and not seen to complete, by id.
    pending: dict[int, tuple[Slot, Line]] = field(default_factory=dict)
    # The last number that it reached in each group and channel.
    reached: dict[Any, int] = field(default_factory=dict)
    waited: float = 0.0
    heard: float = 0.0
    failed: bool = False
    stalled_at: str | None = None
    span: float = 0.0

    @property
    def is_stuck(self) -> bool:
        """Whether it waits longer than a job that is merely busy would."""
        if not self.pending or self.failed or self.waited >= _PATIENCE_LIVE:
            return bool(self.pending)
        return self.waited >= _PATIENCE_DEAD and not self._is_alive()

    def _is_alive(self) -> bool:
        header = self.index.header
        if header.get("host") == socket.gethostname() and not os.path.exists(f"/proc/{header.get('pid')}"):
            return False
        # It says that it still waits each time the wait has doubled.
        return time.time() - self.heard < self.waited + 1


def slot_of(line: Line, rank: int) -> Slot:
    channel: tuple[Any, ...] = ()
    if "tag" in line:
        channel = (
            (rank, line.get("peer"), line["tag"])
            if line["op"] == "send"
            else (line.get("peer"), rank, line["tag"])
        )
    return Slot(f"{line['group']} {line['members']}", channel, line["number"])


def what_must_match(line: Line) -> dict[str, Any]:
    op = "send" if "tag" in line else line["op"]
    return {"op": op, **{key: line.get(key) for key in ("shapes", "dtypes", "root", "reduce")}}


def read_calls(indexes: list[Index], damage: list[str]) -> tuple[dict[Slot, Meeting], dict[int, RankLog]]:
    meetings: dict[Slot, Meeting] = {}
    logs: dict[int, RankLog] = {}
    for index in indexes:
        log, rank, first, last_id = RankLog(index), index.rank, None, -1
        for line in collective_log.read_log(index):
            if "op" in line:
                if line["id"] != last_id + 1:  # The middle of a long log is gone, and with it their ends.
                    log.pending.clear()
                first, last_id = first or line["time"], line["id"]
                slot = slot_of(line, rank)
                if slot not in meetings:
                    members = tuple(r for r in slot.channel[:2] if r is not None) or unpack_numbers(
                        line["members"]
                    )
                    meetings[slot] = Meeting(members, position=line["id"])
                key = repr((what_must_match(line), line["op"], line.get("stack")))
                meetings[slot].calls.setdefault(key, (line, []))[1].append(rank)
                log.pending[line["id"]], log.reached[slot[:2]] = (slot, line), slot.number
                log.recent = [*log.recent[-5:], line]
                log.span, log.stalled_at = line["time"] - first, None
            elif "done" in line and line["done"] in log.pending:
                slot, _ = log.pending.pop(line["done"])
                log.waited = log.waited if log.pending else 0.0
                _note_wait(meetings[slot], rank, line.get("waited"))
            elif "unseen" in line:
                log.pending.pop(line["unseen"], None)
            elif "waiting" in line:
                log.waited, log.heard = line["waited"], line["time"]
            elif "failed" in line:
                log.failed = True
            elif "stalled" in line:
                log.stalled_at = line["stalled"]
            elif "damaged" in line:
                damage.append(f"{line['damaged']} is damaged: a line cannot be read")
        if any(event["event"] == "collectives" for event in index.events):
            logs[rank] = log
    return meetings, logs


def _note_wait(meeting: Meeting, rank: int, waited: float | None) -> None:
    if waited is not None:
        if not meeting.waits or waited < meeting.waits[0]:
            meeting.quickest = rank
        meeting.waits = sorted([*meeting.waits, waited])[:2]
