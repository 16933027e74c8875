"""What a record can be, and what follows from that. The format and the interface call a role a phase."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import suggestion


class Role(str, Enum):
    PARAM = "param"
    BUFFER = "buffer"
    RNG = "rng"
    INPUT = "input"
    OUTPUT = "output"
    TOKENS = "tokens"
    LOSS = "loss"
    RECOMPUTE = "recompute"
    GRAD_OUTPUT = "grad_output"
    LOCAL_GRAD = "local_grad"
    GRAD = "grad"
    OPTIMIZER = "optimizer"
    OPTIMIZER_STATE = "optimizer_state"
    UPDATE = "update"
    RESULT = "result"
    DUMP = "dump"
    OP = "op"
    COLLECTIVE = "collective"
    # At level auto: the sizes of a step's tensors, and where its records that will be thinned away lie.
    NORMS = "norms"
    DETAIL = "detail"
    # A value in a file that is compared by itself. No run holds one.
    FILE = ""

    # Roles are looked up several times for each record, and `Enum` would hash them in Python.
    __hash__ = str.__hash__

    @property
    def traits(self) -> Traits:
        return TRAITS[self]

    @property
    def carries_loss_scale(self) -> bool:
        """Whether a loss scaler multiplies it, so that it may overflow by design."""
        return self.traits.gradient or self is Role.LOSS

    @property
    def phase(self) -> str:
        """Users know generated tokens and final weights as one phase, though they are judged in different ways."""
        return Role.RESULT.value if self is Role.TOKENS else self.value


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
    # It belongs to one call of a module, whose number it has.
    of_call: bool = False
    # It has the name and the shape of a parameter, and its sampled elements are recorded.
    of_parameter: bool = False
    # Each backward pass on each rank makes one, and only their sum means anything.
    is_term: bool = False
    # `run.records()` lists it only when asked for its phase.
    extra: bool = False


_WEIGHT = Traits(
    "param ",
    StepPart.START,
    model_state=True,
    replicated=True,
    reduced=True,
    must_be_finite=True,
    of_parameter=True,
)
TRAITS = {
    Role.PARAM: _WEIGHT,
    Role.BUFFER: Traits("buffer ", StepPart.START, model_state=True, replicated=True, reduced=True),
    Role.RNG: Traits("rng ", StepPart.START),
    Role.INPUT: Traits("input of ", StepPart.FORWARD, flows=True, of_call=True),
    Role.OUTPUT: Traits("output of ", StepPart.FORWARD, flows=True, must_be_finite=True, of_call=True),
    Role.TOKENS: Traits("result of ", StepPart.FORWARD, extra=True),
    Role.LOSS: Traits("loss ", StepPart.BACKWARD, must_be_finite=True, extra=True),
    Role.RECOMPUTE: Traits("recompute of ", StepPart.BACKWARD, of_call=True),
    Role.GRAD_OUTPUT: Traits(
        "grad_output of ", StepPart.BACKWARD, gradient=True, must_be_finite=True, of_call=True
    ),
    Role.LOCAL_GRAD: Traits(
        "local_grad of ",
        StepPart.BACKWARD,
        gradient=True,
        must_be_finite=True,
        of_parameter=True,
        is_term=True,
        extra=True,
    ),
    Role.GRAD: replace(_WEIGHT, label="grad of ", part=StepPart.UPDATE, gradient=True),
    Role.OPTIMIZER: Traits("optimizer ", StepPart.UPDATE, replicated=True, reduced=True),
    Role.OPTIMIZER_STATE: replace(_WEIGHT, label="optimizer_state of ", part=StepPart.UPDATE, extra=True),
    Role.UPDATE: Traits("update of ", StepPart.UPDATE, extra=True),
    Role.RESULT: replace(_WEIGHT, label="final ", part=StepPart.UPDATE, extra=True),
    Role.DUMP: Traits("", StepPart.ANY, replicated=True, freeform=True, flows=True, must_be_finite=True),
    Role.OP: Traits("op ", StepPart.ANY),
    Role.COLLECTIVE: Traits("collective ", StepPart.ANY),
    Role.NORMS: Traits("", StepPart.ANY, extra=True),
    Role.DETAIL: Traits("", StepPart.ANY, extra=True),
    Role.FILE: Traits("", StepPart.ANY, freeform=True),
}

# These look up every role, so one without a row fails at import.
WATCHED_ROLES = tuple(role for role in Role if role.traits.part is not StepPart.ANY)
STEP_ORDER = {role: place for place, role in enumerate(WATCHED_ROLES)}
PASS_ROLES = frozenset(role for role in Role if role.traits.of_call)
PARAMETER_GRADIENTS = frozenset(role for role in Role if role.traits.gradient and role.traits.of_parameter)
REPLICATED_ROLES = frozenset(role for role in Role if role.traits.replicated)


class Phases(NamedTuple):
    roles: frozenset[Role]
    # Whether the user named them, as against taking all.
    are_named: bool


def known_phases(names: Iterable[str] | None, roles: Iterable[Role] = Role) -> list[str]:
    """Return the names, once it is sure that each is the phase of one of these roles."""
    names, known = list(names or ()), list(dict.fromkeys(role.phase for role in roles if role.phase))
    for name in names:
        if name not in known:
            raise EasyDebugError(f"unknown phase {name!r}; use {', '.join(known)}.{suggestion(str(name), known)}")
    return names


def parse_phases(phases: str | Iterable[str] | None) -> Phases:
    """Take the phases that a user asks of `watch`: a list, text with commas, or None for all."""
    if phases is None:
        return Phases(frozenset(WATCHED_ROLES), False)
    names = [name.strip() for name in phases.split(",")] if isinstance(phases, str) else list(phases)
    known_phases(names, WATCHED_ROLES)
    return Phases(frozenset(role for role in WATCHED_ROLES if role.phase in names), True)


def place(role: Role, name: str, leaf: str = "") -> str:
    """Return what a leaf is called in messages, such as `output of layers.0 > 1`."""
    if role.traits.label and name != role.value:
        name = role.traits.label + (name or "the model")
    return " > ".join(part for part in (name, leaf) if part)
