"""One captured value, and the key by which it pairs with others."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec import Struct, field

from easy_debug.schema.layouts import Layout
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.levels import Level
from easy_debug.schema.roles import PASS_ROLES, Role, place

EVAL_LANE = "eval"
# The leaves of an optimizer's state that are no moments.
MASTER, STEP_COUNTER = "master", "step"
# What `Record.root` says of the model's own input.
WITH_GRADIENTS, WITHOUT_GRADIENTS = "train", "eval"
_THINNED = PASS_ROLES | {
    Role.PARAM,
    Role.BUFFER,
    Role.RNG,
    Role.LOCAL_GRAD,
    Role.GRAD,
    Role.OPTIMIZER_STATE,
    Role.UPDATE,
}


class Site(NamedTuple):
    """What makes records of one step counterparts, on any rank of any run."""

    role: Role
    name: str
    # Sets a DataLoader worker's records, or an evaluation's, apart from those of training.
    lane: str = ""
    micro: int = 0
    call: int = 0


def is_inside(name: str, module: str) -> bool:
    """Whether a name lies under a module's. The whole model's name is empty."""
    return name.startswith(f"{module}.") if module else bool(name)


def parent_of(name: str) -> str:
    return name.rpartition(".")[0]


def ancestors_of(name: str) -> Iterator[str]:
    """Yield the modules around a name, from the innermost to the whole model."""
    while name:
        yield (name := parent_of(name))


class SourceLine(NamedTuple):
    # Such as `model.py:12`.
    label: str | None = None
    # Tells lines apart that have the same label in different folders.
    variant: int = 0


class OpInput(Struct, omit_defaults=True, gc=False):
    dtype: str
    shape: tuple[int, ...]
    # The `number` of the op that wrote it, or whether a collective did.
    op: int | None = None
    received: bool = False
    # Looked at only when the op's output is not finite.
    nonfinite: bool | None = None


class Record(Struct, kw_only=True, omit_defaults=True, gc=False):
    # First, so that readers find a step without parsing.
    step: int
    # Second, for the same reason: `run.records()` leaves it out, unless asked for a phase whose role is extra.
    extra: bool = False
    # The line's number in its index. The writer sets it, and the time.
    seq: int = -1
    role: Role = field(name="phase")
    name: str
    time: float = 0.0
    micro: int = 0
    call: int = 0
    is_eval: bool = field(default=False, name="eval")
    # Whether that evaluation is a call of `generate()`. These are counted apart from the others.
    generating: bool = False
    # The pipeline stage of its model. A rank may run several.
    stage: int | None = None
    # The job's training does not rest on it, so a run or a rank that lacks it is not at fault.
    incidental: bool = False

    function: str | None = None
    source: str | None = None
    source_variant: int = 0
    # The class of the module or optimizer.
    owner_type: str = field(default="", name="type")
    # Of the model's own input, whether gradients were on. Of a collective, its root rank.
    root: str | int | None = None
    layout: Layout | None = None
    # The ranks that it was meant for, if not all.
    ranks: str | None = None
    # Autocast's dtype.
    arithmetic: str | None = None
    # The number of the `SettingsInForce` under which it was made. 0 stands for the header's.
    settings: int = 0
    # Whether the module was in eval mode, and whether the parameter needs no gradient.
    eval_mode: bool = False
    frozen: bool = False
    # Whether the module is a dropout or a batch norm, or hides one, so that its mode changes what it computes.
    modal: bool = False
    # Whether `generate()` drew random numbers.
    sampled: bool = False
    # The number of the optimizer that is stepping. A gradient has it only if that optimizer holds the parameter.
    optimizer: int | None = None
    # Of a term of a gradient, how often any optimizer has stepped since its model's first backward pass of the step.
    interruptions: int = 0
    # The structure and the plain values of a call's arguments.
    arguments: dict[str, Any] | None = None
    # Whether a loss scaler skipped the step.
    skipped: bool = False
    # Whether its step has the records of only some tensors. Whether it is of the step that was kept for a replay.
    partial: bool = False
    kept: bool = False
    # Of a kept input: the modules that were in eval mode.
    eval_modules: tuple[str, ...] = ()
    # Only a reader sets these: the step's other records have been deleted; the tensor has nothing but a size.
    thinned: bool = False
    stands_in: bool = False
    # The root mean square of each of the process's columns.
    norms: str | None = None

    level: Level = Level.TENSOR
    # A dump's file, its size, and the digest of the bytes that no leaf covers.
    file: str | None = None
    size: int | None = None
    frame: str | None = None
    # Why the value was not kept, and why it could not be recorded at all.
    dropped: str | None = None
    gap: str | None = None

    # Of an op or a collective, counted in the process or in the group.
    number: int | None = None
    inputs: list[OpInput] | None = None
    # For the weight of a model that is never called, that model's prefix. For a kept input, its model's first weight.
    module: str | None = None
    device: str | None = None
    # The autograd node that ran the op, or made the dump.
    backward: str | None = None
    # The types of outputs that have no values of their own.
    view: list[str] | None = None

    group: str | None = None
    members: str | None = None
    peer: int | None = None
    tag: int | None = None
    reduce: str | None = None
    by: str | None = None
    # A digest of the names of all functions on the stack, by which two runs' calls are known to be the same.
    callers: str | None = None
    strided: bool = False

    leaves: list[Leaf]

    @property
    def source_line(self) -> SourceLine:
        return SourceLine(self.source, self.source_variant)

    @property
    def is_model_input(self) -> bool:
        return self.root in (WITH_GRADIENTS, WITHOUT_GRADIENTS)

    @property
    def is_lasting(self) -> bool:
        """Whether it stays when its step is thinned."""
        is_for_tokens = self.role is Role.RNG and self.partial
        return self.role not in _THINNED or self.is_model_input or is_for_tokens or self.kept or bool(self.gap)

    @property
    def is_alarm(self) -> bool:
        """A step's first such record outlasts thinning. If the job throws its gradients away, no norm shows the NaN."""
        return self.role is Role.LOCAL_GRAD and any(leaf.is_harmful for leaf in self.leaves)

    def describe(self) -> str:
        source = f", {self.source}" if self.source else ""
        return f"{place(self.role, self.name)} at step {self.step}{source}"

    def layout_of(self, leaf: Leaf) -> Layout | None:
        return leaf.layout or self.layout
