"""What the two halves of one pass share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.analysis.resharding.recipes import How
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.recorded.passes import Boundary, Pass
from easy_debug.replay.referee import Doubt, Judgement, Referee, Spot
from easy_debug.schema.leaf import Signature
from easy_debug.store.runs.stored_record import StoredRecord

MOVED = Doubt("the job calls the model again within a step, and may have changed its weights in between")


def signatures(records: Iterable[StoredRecord], path: str) -> list[Signature]:
    return [leaf.signature for stored in records for leaf in stored.leaves if leaf.path == path]


@dataclass
class Setup:
    """How the reference computes."""

    # None stands for the job's own dtypes.
    dtype: torch.dtype | None
    allows_autocast: bool = False
    goes_back: bool = True
    # Each pass's choices between near-ties, by its first boundary: those to follow, and those that were made.
    choices: dict[Boundary, list[torch.Tensor]] = field(default_factory=dict)
    made_choices: dict[Boundary, list[torch.Tensor]] = field(default_factory=dict)
    # Is shown each call as it begins: the module's name, the module, and its arguments.
    on_call: Callable[[str, torch.nn.Module, Any, Any], None] | None = None


@dataclass
class PassContext:
    step: ModelStep
    recorded: Pass
    referee: Referee
    # What explains a difference in a parameter's gradient, by the parameter's id. All passes of a step add to it.
    excuses: dict[int, Judgement | Doubt]
    noise: float
    # What explains all later differences, as the job's ranks no longer compute one thing.
    explains_rest: Judgement | Doubt | None = None
    # How the shards of some modules' weights are known to lie.
    cuts: Mapping[str, tuple[How, int]] = field(default_factory=dict)
    ranks: list[int] = field(init=False)
    _judged: int = 0

    def __post_init__(self) -> None:
        self.ranks = self.recorded.ranks

    def spot(self, stored: StoredRecord, leaf: str, cause: Cause, module: str) -> Spot:
        self._judged += 1
        order = self.recorded.number, self._judged, self.recorded.share
        return Spot(stored, leaf, cause, (self.step.model, cause is Cause.BACKWARD, module), order, module)

    def note_failure(self, judgement: Judgement, whole: Assembly) -> None:
        """No value that is handed over can stand for replicas that disagree, and nothing comes after a NaN."""
        if self.recorded.may_have_moved and judgement.spot.cause is not Cause.BACKWARD:
            self.explains_rest = self.explains_rest or MOVED
        judgement.excuse = self.explains_rest or judgement.excuse
        if self.explains_rest is None and (whole.variants > 1 or whole.op or judgement.difference.nonfinite):
            self.explains_rest = judgement
