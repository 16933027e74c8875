"""What a record can be, and what follows from that. The format and the interface call a role a phase."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import suggestion


class Role(str, Enum):
    PARAM = "param"
    BUFFER = "buffer"
    RNG = "rng"
    INPUT = "input"
    OUTPUT = "output"
    RECOMPUTE = "recompute"
    GRAD_OUTPUT = "grad_output"
    GRAD = "grad"
    OPTIMIZER = "optimizer"
    DUMP = "dump"
    OP = "op"
    COLLECTIVE = "collective"
    # A value in a file that is compared by itself. No run holds one.
    FILE = ""

    @property
    def traits(self) -> Traits:
        return TRAITS[self]


class StepPart(Enum):
    """The part of a training step in which a record is made."""

    START = "start"
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"
    ANY = "any"


@dataclass(frozen=True)
class Traits:
    # What stands before the name in a report.
    label: str
    part: StepPart
    # One of the model's own tensors, or its gradient. All of them exist at once, so none follows from another.
    model_state: bool = False
    # Ranks must hold the same bits, unless a layout says otherwise.
    replicated: bool = False
    # It belongs to the whole batch, so ranks may hold shards of it, but never terms of a sum.
    reduced: bool = False
    gradient: bool = False
    # The user chose and named it, so nothing says what fed it.
    freeform: bool = False
    # It lies in the flow of the forward pass, and so may inherit a NaN from an earlier value.
    flows: bool = False
    # A NaN here is a fault. In other roles it is one only if it reaches such a value.
    must_be_finite: bool = False


TRAITS = {
    Role.PARAM: Traits(
        "param ", StepPart.START, model_state=True, replicated=True, reduced=True, must_be_finite=True
    ),
    Role.BUFFER: Traits("buffer ", StepPart.START, model_state=True, replicated=True, reduced=True),
    Role.RNG: Traits("rng ", StepPart.START),
    Role.INPUT: Traits("input of ", StepPart.FORWARD, flows=True),
    Role.OUTPUT: Traits("output of ", StepPart.FORWARD, flows=True, must_be_finite=True),
    Role.RECOMPUTE: Traits("recompute of ", StepPart.BACKWARD),
    Role.GRAD_OUTPUT: Traits("grad_output of ", StepPart.BACKWARD, gradient=True, must_be_finite=True),
    Role.GRAD: Traits(
        "grad of ",
        StepPart.UPDATE,
        model_state=True,
        replicated=True,
        reduced=True,
        gradient=True,
        must_be_finite=True,
    ),
    Role.OPTIMIZER: Traits("optimizer ", StepPart.UPDATE, replicated=True, reduced=True),
    Role.DUMP: Traits("", StepPart.ANY, replicated=True, freeform=True, flows=True, must_be_finite=True),
    Role.OP: Traits("op ", StepPart.ANY),
    Role.COLLECTIVE: Traits("collective ", StepPart.ANY),
    Role.FILE: Traits("", StepPart.ANY, freeform=True),
}

# These look up every role, so one without a row fails at import.
WATCHED_ROLES = tuple(role for role in Role if role.traits.part is not StepPart.ANY)
# Made at each call of a module, and so once for each micro-batch.
PASS_ROLES = frozenset(role for role in Role if role.traits.part in (StepPart.FORWARD, StepPart.BACKWARD))
REPLICATED_ROLES = frozenset(role for role in Role if role.traits.replicated)


def parse_phases(phases: str | Iterable[str] | None) -> frozenset[Role]:
    """Take the phases that a user asks of `watch`: a list, text with commas, or None for all."""
    if phases is None:
        return frozenset(WATCHED_ROLES)
    names = [name.strip() for name in phases.split(",")] if isinstance(phases, str) else list(phases)
    known = [role.value for role in WATCHED_ROLES]
    for name in names:
        if name not in known:
            raise EasyDebugError(f"unknown phase {name!r}; use {', '.join(known)}.{suggestion(str(name), known)}")
    return frozenset(map(Role, names))


def place(role: Role, name: str, leaf: str = "") -> str:
    """Return what a leaf is called in messages, such as `output of layers.0 > 1`."""
    if role.traits.label and name != role.value:
        name = role.traits.label + (name or "the model")
    return " > ".join(part for part in (name, leaf) if part)
