from __future__ import annotations

import itertools

from easy_debug.analysis.engine.check_rule import CheckRule
from easy_debug.analysis.findings.evidence import CallsAt
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.analysis.findings.position import Moment
from easy_debug.analysis.matching.collectives import Meeting
from easy_debug.base.selection import lines_by_rank
from easy_debug.schema.roles import Role
from easy_debug.tensors.digest import odd_ranks

_MOST_WARNINGS = 5


def _comes_from_several_lines(meeting: Meeting) -> bool:
    calls = [call for call, _ in meeting.variants.values()]
    is_users_own = not any(call.by or call.is_point_to_point for call in calls)
    return len({call.stack for call in calls}) > 1 and is_users_own and meeting.disagreement() is None


def _lines_that_differ(meeting: Meeting) -> dict[int, str]:
    """Return each rank's innermost frame that is not the same on all of them."""
    levels = list(itertools.zip_longest(*(call.stack for call, _ in meeting.variants.values()), fillvalue="?"))
    frames = next(level for level in levels if len(set(level)) > 1)
    return {rank: frame for frame, (_, ranks) in zip(frames, meeting.variants.values()) for rank in ranks}


class CrossedCollectives(CheckRule):
    code = "crossed-collectives"
    kind = Kind.COLLECTIVE
    roles = frozenset({Role.COLLECTIVE})
    summary = "One collective joins calls from different source lines, though the ranks use each other's lines elsewhere."
    causes = "Ranks reduce different sets of metrics, or in another order. Lines that always differ by rank are only a warning."
    ignore_if = "The lines take turns on purpose, and hold the same quantity."
    headline = "one {name} joins calls from different source lines at step {step}"
    advice = "unrelated values may have been combined"

    def finish(self) -> None:
        meetings = self.check.collectives.meetings
        users: dict[tuple[str, ...], set[int]] = {}
        for meeting in meetings:
            for call, ranks in meeting.variants.values():
                users.setdefault(call.stack, set()).update(ranks)
        warned: set[frozenset[str]] = set()
        for meeting in filter(_comes_from_several_lines, meetings):
            lines, variants = _lines_that_differ(meeting), list(meeting.variants.values())
            first = variants[0][0]
            is_shared = any(users[call.stack] & (lines.keys() - set(ranks)) for call, ranks in variants)
            # Calls with a root, and barriers, are often written once for each side of a branch.
            if is_shared and first.root is None and first.op != "barrier":
                odd = odd_ranks(lines)
                finding = self.finding_on_call(
                    first, odd, Cause.CROSSED_LINES, lines[odd[0]], Moment.BEFORE_RECORDS
                )
                finding.evidence.append(CallsAt({rank: (first, line) for rank, line in lines.items()}))
                if self.report(finding):
                    return
            elif (
                frozenset(lines.values()) not in warned
                and len(warned) < _MOST_WARNINGS
                and self.check.admits_meeting(meeting)
            ):
                warned.add(frozenset(lines.values()))
                where = "; ".join(lines_by_rank(lines)[:3])
                self.warn(
                    f"one {first.op} at step {first.step} comes from different source lines ({where}), as with a branch on rank"
                )
