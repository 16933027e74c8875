"""The facts that the laws of a training step give. `report.wording.training` has the words for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from easy_debug.analysis.findings.evidence import Evidence


@dataclass
class Extent(Evidence):
    """All that shares one finding. The rule goes on counting after it has reported."""

    names: Sequence[str]
    noun: str = "parameter"
    later_steps: int = 0


@dataclass(frozen=True)
class HoldsEarlier(Evidence):
    step: int
    # Its norm over the gradient's, and whether it is there as a gradient that was left in place would be.
    share: float
    is_whole: bool


@dataclass(frozen=True)
class SomeRanks(Evidence):
    """One rank's gradient holds only the terms of `kept`, in these of its backward passes."""

    holder: int
    kept: Sequence[int]
    group: Sequence[int]
    passes: Sequence[int]
    all_passes: int


@dataclass(frozen=True)
class LostPasses(Evidence):
    lost: Sequence[int]
    all_passes: int


@dataclass(frozen=True)
class UnevenPasses(Evidence):
    # By the backward pass, as shares of the largest.
    weights: Mapping[int, float]


@dataclass(frozen=True)
class UnevenShards(Evidence):
    # By the rank.
    factors: Mapping[int, float]


@dataclass(frozen=True)
class UnevenParameters(Evidence):
    factor: float
    other: str
    other_factor: float
    # Where the other parameter is, if on none of the same ranks.
    other_ranks: Sequence[int]


@dataclass(frozen=True)
class Unexplained(Evidence):
    # Whether the step before it was there, but was not recorded or was filtered out.
    lacks_earlier: bool
    # What the best multiple leaves, as a share of the gradient.
    residual: float


@dataclass(frozen=True)
class Factor(Evidence):
    """What backward made was divided by `ranks` and `scale`, and multiplied by `rest`."""

    ranks: int
    scale: float
    rest: float


@dataclass(frozen=True)
class ClippedTo(Evidence):
    size: float
    scale: float
    by_value: bool


@dataclass(frozen=True)
class NeverReached(Evidence):
    updates: int
    module: str


@dataclass(frozen=True)
class NotHeld(Evidence):
    optimizer: str
    # How many tensors the optimizer holds that no model has, and whether one of them has this one's shape.
    idle: int
    is_replaced: bool


@dataclass(frozen=True)
class OffFormula(Evidence):
    formula: str
    optimizer: str
    # The name of a moment, or None for the weight.
    moment: str | None
    # How much of the expected change was made, and the error as a share of that change.
    applied: float
    error: float


@dataclass(frozen=True)
class RoundedAway(Evidence):
    dtype: str
    applied: float
    rate: float


@dataclass(frozen=True)
class MasterApart(Evidence):
    error: float
    # Whether the next step's weight was the master's, the old one, or is not known.
    overwrites: bool | None


@dataclass(frozen=True)
class StateLost(Evidence):
    optimizer: str
    # Its counter before and now, where it has one.
    was: float | None
    now: float | None
    is_empty: bool
    resumed_at: int | None = None


@dataclass(frozen=True)
class ChangedSince(Evidence):
    step: int
    error: float


@dataclass(frozen=True)
class TrainedBefore(Evidence):
    step: int


@dataclass(frozen=True)
class SeenBefore(Evidence):
    step: int
    # When a batch next came that had not been seen. None if the batch never changes.
    fresh_at: int | None


@dataclass(frozen=True)
class SameSamples(Evidence):
    pass


@dataclass(frozen=True)
class Leap(Evidence):
    """A root mean square that has left its range."""

    place: str
    size: float
    usual: float
    steps: int


@dataclass(frozen=True)
class Constant(Evidence):
    value: float
    steps: int
    has_varied: bool


@dataclass(frozen=True)
class RateChanged(Evidence):
    step: int
    was: float
    now: float


@dataclass(frozen=True)
class WeightChanged(Evidence):
    name: str
    step: int


@dataclass(frozen=True)
class GradientLeapt(Evidence):
    step: int
    ratio: float


@dataclass(frozen=True)
class OnlyBatchChanged(Evidence):
    pass
