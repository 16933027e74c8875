"""Something wrong, as data. `report` words it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum

from easy_debug.analysis.findings.evidence import Evidence, Picture
from easy_debug.analysis.findings.position import Position
from easy_debug.analysis.findings.values import Value
from easy_debug.schema.record import Site
from easy_debug.schema.roles import place


class Kind(str, Enum):
    """Of two findings at one position, the kind that stands first here says more."""

    NONFINITE = "nonfinite"
    COLLECTIVE = "collective"
    SHAPE = "shape"
    VALUE = "value"
    REPLICA = "replica"
    DUPLICATE = "duplicate"
    MISSING = "missing"
    TRAINING = "training"


class Cause(str, Enum):
    DATA = "data"
    WEIGHTS = "weights"
    GENERATOR = "generator"
    MODULE = "module"
    BETWEEN_MODULES = "between_modules"
    OP = "op"
    RECOMPUTE = "recompute"
    BACKWARD = "backward"
    GRADIENT = "gradient"
    LEARNING_RATE = "learning_rate"
    OPTIMIZER = "optimizer"
    LOSS = "loss"
    UPDATE = "update"
    SAMPLING = "sampling"
    # Of collectives.
    ABSENT = "absent"
    EXCEPTION = "exception"
    MISMATCH = "mismatch"
    CYCLE = "cycle"
    UNMATCHED = "unmatched"
    CROSSED_LINES = "crossed_lines"
    WRONG_RESULT = "wrong_result"


@dataclass
class Finding:
    # That of the rule that made it.
    code: str
    kind: Kind
    position: Position
    site: Site
    leaf: str = ""
    # Files have no steps and no ranks.
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    # Of a collective: all who take part, at fault or not.
    members: Sequence[int] = ()
    source: str | None = None
    source_text: str | None = None
    type_name: str = ""
    cause: Cause | None = None
    rel_error: float | None = None
    # Whether it rests on fingerprints or statistics, not on whole values.
    estimated: bool = False
    last_equal: int | None = None
    evidence: list[Evidence] = field(default_factory=list)
    # Where two ranks were compared: the one that stands for the source, and the one for the baseline.
    compared_ranks: tuple[int, int] | None = None
    picture: Picture | None = field(default=None, repr=False)
    # What the page shows of its tensor. Ranking makes one if there is none.
    value: Value | None = field(default=None, repr=False, compare=False)
    # Whether an earlier finding explains it. Ranking sets this.
    is_consequence: bool = False

    @property
    def place(self) -> str:
        return place(self.site.role, self.site.name, self.leaf)
