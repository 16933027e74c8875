from __future__ import annotations

from easy_debug.analysis.engine.check_rule import CheckRule
from easy_debug.schema.roles import Role

# A straggler keeps the others waiting this long, this often, in this share of the late calls and of the run's time.
_SECONDS, _TIMES, _SHARE_OF_CALLS, _SHARE_OF_TIME = 0.02, 5, 0.9, 0.25


class Straggler(CheckRule):
    code = "straggler"
    kind = None
    roles = frozenset({Role.COLLECTIVE})
    summary = "One rank comes last to nearly every collective, and the others lose much of their time waiting."
    causes = "A slow or throttled device, longer samples, a slow disk, or logging on one rank."
    ignore_if = "That rank is meant to do more work."

    def finish(self) -> None:
        collectives = self.check.collectives
        # The rank that waits the least came last.
        delays: dict[int, list[float]] = {}
        for meeting in collectives.meetings:
            if len(meeting.waits) < 2 or meeting.channel.route:
                continue
            delay = meeting.waits[1] - meeting.waits[0]
            if delay >= _SECONDS and self.check.admits_meeting(meeting):
                delays.setdefault(meeting.quickest, []).append(delay)
        late_calls = sum(map(len, delays.values()))
        for rank, caused in delays.items():
            is_habit = len(caused) >= max(_TIMES, _SHARE_OF_CALLS * late_calls)
            if (
                is_habit
                and rank in self.check.ranks
                and sum(caused) >= _SHARE_OF_TIME * collectives.logs[rank].duration
            ):
                self.warn(
                    f"rank {rank} is a straggler: it came last to {len(caused):,} of the {late_calls:,} collectives "
                    f"that had to wait, and cost the others {sum(caused):.1f} s"
                )
