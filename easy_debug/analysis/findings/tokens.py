"""Evidence on tokens and on the experts that they were sent to."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from easy_debug.analysis.findings.evidence import Evidence, Which


class Token(NamedTuple):
    # Both count from 0. Sequences are numbered as the baseline was given them in the step.
    sequence: int
    position: int
    id: int | None
    # Where it lies: the rank, the call of the model in that step, and the row and column of its ids.
    rank: int
    call: int
    row: int
    column: int


@dataclass
class WorstToken(Evidence):
    token: Token
    # How many tokens were compared, if the value was given one row for each.
    rows: int | None = None
    # Whether the value has one row for each sequence, which counts as its last token's.
    is_pooled: bool = False


class Lone(Enum):
    """Why tokens have no counterparts."""

    # The other side has no such sequence, or has it less often.
    ALONE = auto()
    REPEATED = auto()
    # The other side's sequence ends earlier, or has another token that it was given or that it chose.
    TAIL = auto()
    CHANGED = auto()
    SAMPLED = auto()


@dataclass
class LoneTokens(Evidence):
    kind: Lone
    which: Which
    # The first of them.
    token: Token
    count: int
    # What the other side has in the place of the first.
    other_id: int | None
    # In how many other sequences the same is so.
    more: int
    # Whether `generate()` drew random numbers.
    was_drawn: bool = False


class Aspect(Enum):
    """What of a value was compared, where that is not its elements."""

    VISIBLE = auto()
    LABELS = auto()
    CHOICES = auto()
    ROUTED_ROWS = auto()


@dataclass
class ComparedAs(Evidence):
    aspect: Aspect


class LedToDifference(Evidence):
    """The value only describes the batch, and an output that it led to differs."""


@dataclass
class Rerouted(Evidence):
    """Tokens went to other experts, and were not excused."""

    count: int
    total: int
    are_near_ties: bool


class DrawsRandomly(Evidence):
    """Dropout or sampling may be why the runs part here."""
