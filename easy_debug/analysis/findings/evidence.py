"""The facts that a finding rests on. Any rule may use any of them, and `report.wording` has the words for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum

from easy_debug.schema.collectives import Call
from easy_debug.schema.events import End
from easy_debug.schema.header import RecordingFilters
from easy_debug.schema.record import Record, Site
from easy_debug.tensors.difference import Bounds, Difference


class Evidence:
    pass


class Which(IntEnum):
    SOURCE = 0
    BASELINE = 1

    @property
    def other(self) -> Which:
        return Which(1 - self)

    @property
    def noun(self) -> str:
        return self.name.lower()


# How two values differ


@dataclass
class Measured(Evidence):
    difference: Difference
    # Of the worst element in the whole tensor. None for a scalar.
    index: tuple[int, ...] | None


class Test(Enum):
    """What a difference was held to."""

    EXACT = "exact"
    BOUNDS = "bounds"
    NONFINITE = "nonfinite"
    ERROR = "error"
    ELEMENT = "element"
    SLOPE = "slope"
    # The sum of what a gradient's own backward passes made.
    TERMS = "terms"
    # The update that a weight's own gradient and moments give, or else the length of the other side's.
    UPDATE = "update"
    UPDATE_LENGTH = "update length"


@dataclass
class BeyondTolerance(Evidence):
    difference: Difference
    test: Test
    limit: float
    bounds: Bounds | None


@dataclass
class OffSlope(Evidence):
    slope: float
    limit: float


@dataclass
class OffTerms(Evidence):
    """On one side, a gradient was scaled after the backward pass by a factor that the others were not."""

    factor: float
    stray: Which


@dataclass
class OffUpdate(Evidence):
    """One side's weight did not move as its own gradient and moments say, or else not as far as the other's."""

    share: float
    stray: Which | None
    has_other_settings: bool = False


@dataclass
class Allowed(Evidence):
    """The allowances that made up a limit, by their words. Only a detailed report shows it."""

    limit: float
    parts: Mapping[str, float]
    # What they were multiplied by for an estimate, and for terms that cancel.
    margin: float
    cancellation: float


@dataclass
class TypesDiffer(Evidence):
    source: str
    baseline: str
    # Whether only --exact makes that a finding.
    only_if_exact: bool = False


class JobNumber(Enum):
    WORLD_SIZE = "world size"
    DATA_PARALLEL_SIZE = "data-parallel size"
    MICRO_BATCHES = "micro-batches"


@dataclass
class Scaled(Evidence):
    factor: float
    # Where the factor or its inverse is a whole number, that number, and what it is in the job.
    whole: int | None = None
    is_inverse: bool = False
    meaning: JobNumber | None = None


class AllZeros(Evidence):
    pass


@dataclass
class Offset(Evidence):
    amount: float


@dataclass
class Transposed(Evidence):
    dims: tuple[int, int]
    ndim: int


@dataclass
class Rolled(Evidence):
    dim: int
    shift: int


@dataclass
class OnlySlices(Evidence):
    dim: int
    positions: Sequence[int]
    shape: tuple[int, ...]


class SameElements(Evidence):
    """In another shape."""


@dataclass
class FitsHalf(Evidence):
    """All of one side's values fit a narrower dtype than it has."""

    dtype: str


@dataclass
class MayHaveRole(Evidence):
    """A dump that told nothing of itself would have passed in this role."""

    role: str


class MayBeBfloat16(Evidence):
    """The error of a float32 value is of the size that bfloat16 would leave."""


@dataclass
class Picture:
    """Where in the tensor the error lies, and how the two sides' values are spread."""

    shape: tuple[int, ...]
    # The largest finite difference in each cell, and the cells in which the sides disagree on a NaN or an infinity.
    grid: list[list[float]]
    broken: list[list[int]]
    # Between shards, as shares of the rows and of the columns.
    borders: list[list[float]]
    # Whose value it is, and whether its rows are paired tokens in an order of our own.
    ranks: list[int]
    is_by_token: bool
    range: tuple[float, float]
    histograms: list[list[int]]


@dataclass
class InRow(Evidence):
    """Of a table, counted from 0 below the header."""

    row: int
    # Where that is in the sides that are text files.
    lines: Mapping[Which, int]


# Between two runs


@dataclass
class FirstDifference(Evidence):
    # Whether what feeds it was recorded, and so is known to agree.
    inputs_agreed: bool


@dataclass
class OtherMove(Evidence):
    """The job's optimizer moved a weight otherwise than the reference's, from the same state and gradient."""

    # How much of the reference's move it made, and how far the two are apart, relative to that move.
    share: float
    error: float


@dataclass
class OtherMoment(Evidence):
    error: float


@dataclass
class ChangedAfterUpdate(Evidence):
    error: float


@dataclass
class Untied(Evidence):
    other: str


@dataclass
class MayBeMeant(Evidence):
    reason: str


@dataclass
class SavedTo(Evidence):
    path: str


@dataclass
class OneSideLacks(Evidence):
    lacking: Which
    # At most one reason that the run itself suggests: its filters, or the later step at which it starts.
    filters: RecordingFilters | None = None
    first_step: int | None = None


@dataclass
class SettingsDiffer(Evidence):
    values: Mapping[str, tuple[str, str]]

    def describe(self, noun: str = "settings") -> str:
        """It is a warning too, with or without a finding."""
        return f"{noun} differ: {', '.join(f'{name} {a} against {b}' for name, (a, b) in self.values.items())}"


@dataclass
class CallsDiffer(Evidence):
    """What a module was called with beside its tensors, and its mode, where the two sides' differ."""

    values: Mapping[str, tuple[object, object]]


@dataclass
class OneSideSkipped(Evidence):
    """Only this side's loss scaler skipped the step."""

    skipping: Which


@dataclass
class RestOnlyScaled(Evidence):
    """The other gradients of the step are right but for one factor."""

    count: int
    factor: float


class SiblingsAgree(Evidence):
    """The ranks hold different values here, and one value at the same place in the other blocks."""


# Between the ranks of a run


@dataclass
class RanksApart(Evidence):
    # The majority. Empty if there is none.
    others: Sequence[int]
    # Which of the name's calls it is on each of the two compared ranks.
    calls: tuple[int, int]


@dataclass
class DigestsDiffer(Evidence):
    """The values were not kept, so there is only an estimate, or the reason why there is none."""

    estimate: Measured | None
    trouble: str = ""


class FirstApart(Evidence):
    """No replicas had come apart before."""


@dataclass
class SameValue(Evidence):
    ranks: Sequence[int]


@dataclass
class EarlierType(Evidence):
    type_name: str


@dataclass
class OthersHaveIt(Evidence):
    ranks: Sequence[int]
    # Whether a layout declares them replicas of the ranks that lack it.
    are_replicas: bool


@dataclass
class WithinRun(Evidence):
    """The finding is between the ranks of one of two compared runs."""

    which: Which
    # Whether the other run has the same finding.
    is_in_both: bool = False


# NaNs and infinities


@dataclass
class Nonfinite(Evidence):
    nan: int
    inf: int
    # None where they were not counted.
    size: int | None


@dataclass
class Origin(Evidence):
    """The last record that was finite, and for an op, where it ran."""

    previous: Site | None = None
    backward_node: str | None = None
    module: str | None = None
    saw_sources: bool = True
    # Of a gradient, the ranks that may have added to it and were not looked at.
    unseen_ranks: Sequence[int] = ()


@dataclass
class KeptForReplay(Evidence):
    command: str
    has_many_ranks: bool = False


@dataclass
class Replayed(Evidence):
    """What a replay of the kept step has shown. Without an op, it was there before any op of the model ran."""

    op: str | None = None
    backward_node: str | None = None
    # Whether the op was given minus infinity on purpose, as a mask is.
    was_masked: bool = False
    # Whether its backward pass started from random gradients, as the job's were too large to hold.
    is_guessed: bool = False


@dataclass
class CameFrom(Evidence):
    """The true origin, which the filters leave out."""

    site: Site


@dataclass
class CaughtLater(Evidence):
    ranks: Sequence[int]


# Collectives


class CallPart(Enum):
    """What must be equal in the members' calls."""

    OP = "call"
    SHAPES = "shape"
    DTYPES = "dtype"
    ROOT = "root"
    REDUCTION = "reduction"
    MODULE = "module"


@dataclass
class CallsDisagree(Evidence):
    part: CallPart
    members: Sequence[int]
    calls: Mapping[int, Call]


@dataclass
class CallsAt(Evidence):
    """Each rank's call, and the line to show for it."""

    calls: Mapping[int, tuple[Call, str | None]]


@dataclass
class Whereabouts:
    end: End | None
    has_ended: bool
    stalled_at: str | None
    last_call: Call | None
    last_record: Record | None
    # The first call that it has launched and its device has not come to.
    held: Call | None = None


@dataclass
class RanksElsewhere(Evidence):
    ranks: Mapping[int, Whereabouts]


@dataclass
class Wait:
    call: Call
    awaited: set[int]


@dataclass
class RanksWaiting(Evidence):
    ranks: Mapping[int, Wait]


class WaitInCycle(Evidence):
    pass


@dataclass
class NeverReceived(Evidence):
    sender: int
    receiver: int


@dataclass
class WrongResult(Evidence):
    # None where the output should be a copy.
    reduction: str | None
    measured: Measured


class NotContiguous(Evidence):
    pass
