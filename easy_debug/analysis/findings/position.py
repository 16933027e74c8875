"""Where a finding stands among the others. The smallest position is the first thing that went wrong."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple


class Tier(IntEnum):
    """How likely a finding is to be the news. Time orders findings only within a tier."""

    FAULT = 0
    # A flaw that the job has all along, and that explains no later fault.
    STANDING = 1
    # An absence that has an explanation: the job was resumed, or a rank left early.
    EXPECTED_ABSENCE = 2
    # A value that the job's training need not rest on, such as a metric or a timing.
    INCIDENTAL = 3
    # An undeclared value on which ranks never agreed, so that it may be meant to differ.
    NEVER_AGREED = 4
    NEVER_AGREED_NOR_MOST = 5


class Moment(IntEnum):
    # The log of collectives does not say where among a step's records a call lies. One that mixed values up
    # is taken to come before all that it may have fed, and one that stopped the job after all that was recorded.
    BEFORE_RECORDS = 0
    RECORDS = 1
    AFTER_RECORDS = 2


class Position(NamedTuple):
    tier: Tier
    step: int
    moment: Moment
    # In the step's order of execution over all ranks.
    order: int

    @classmethod
    def at(cls, step: int, order: int = 0, moment: Moment = Moment.RECORDS) -> Position:
        return cls(Tier.FAULT, step, moment, order)

    def demoted(self, tier: Tier) -> Position:
        return self._replace(tier=tier)
