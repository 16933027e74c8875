"""What a value is, and how finely it was computed. All of it was recorded, and none is read from a name."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.resharding.assembly import Fit
from easy_debug.schema.leaf import Leaf, Use
from easy_debug.schema.record import MASTER, STEP_COUNTER
from easy_debug.schema.roles import Role
from easy_debug.tensors import dtypes

# A Python float in a run is usually a float32 that went through item(). One in a file was printed, or is a setting.
_FLOAT_IN_RUN, _FLOAT_IN_FILE = dtypes.noise("float32"), 3e-6


class Nature(Enum):
    """Each is judged in its own way."""

    ACTIVATION = auto()
    GRADIENT = auto()
    PARAMETER_GRADIENT = auto()
    # A loss or a score. Its error feeds nothing.
    METRIC = auto()
    WEIGHT = auto()
    BUFFER = auto()
    MOMENT = auto()
    SETTING = auto()
    # A tensor of a checkpoint.
    STORED = auto()

    __hash__ = object.__hash__


GRADIENTS = (Nature.GRADIENT, Nature.PARAMETER_GRADIENT)
FORWARD = (Nature.ACTIVATION, Nature.METRIC)
COMPUTED = (*FORWARD, *GRADIENTS, Nature.BUFFER)
_OF_ROLE = {
    Role.PARAM: Nature.WEIGHT,
    Role.UPDATE: Nature.WEIGHT,
    Role.RESULT: Nature.WEIGHT,
    Role.BUFFER: Nature.BUFFER,
    Role.LOSS: Nature.METRIC,
    Role.GRAD_OUTPUT: Nature.GRADIENT,
    Role.LOCAL_GRAD: Nature.PARAMETER_GRADIENT,
    Role.GRAD: Nature.PARAMETER_GRADIENT,
    Role.OPTIMIZER: Nature.SETTING,
    Role.OPTIMIZER_STATE: Nature.MOMENT,
}
_OF_STATE = {MASTER: Nature.WEIGHT, STEP_COUNTER: Nature.SETTING}
OF_USE = {
    Use.ACTIVATION: Nature.ACTIVATION,
    Use.GRADIENT: Nature.PARAMETER_GRADIENT,
    Use.WEIGHT: Nature.WEIGHT,
    Use.METRIC: Nature.METRIC,
}


class Facts(NamedTuple):
    nature: Nature
    # The noise of the coarser side's dtype, and that of the coarsest arithmetic, which is no less.
    storage: float
    arithmetic: float
    is_kinked: bool = False


def noise_of(leaf: Leaf, in_a_run: bool = True) -> float:
    if leaf.dtype in ("float", "complex"):
        return _FLOAT_IN_RUN if in_a_run else _FLOAT_IN_FILE
    return dtypes.noise(leaf.dtype)


def nature_of_role(role: Role) -> Nature:
    return _OF_ROLE.get(role, Nature.ACTIVATION)


def nature_of(pair: Pair, fit: Fit) -> Nature:
    role = pair.role
    if role is Role.DUMP:
        if use := fit[0].leaf.use or fit[1].leaf.use:
            return OF_USE[use]
        return Nature.GRADIENT if pair.stored and pair.stored.record.backward else Nature.ACTIVATION
    if role is Role.OPTIMIZER_STATE:
        return _OF_STATE.get(pair.leaf, Nature.MOMENT)
    return Nature.STORED if pair.is_stored else nature_of_role(role)


def facts_of(pair: Pair, fit: Fit) -> Facts:
    a, b, in_a_run = fit[0].leaf, fit[1].leaf, pair.step is not None
    storage = max(noise_of(a, in_a_run), noise_of(b, in_a_run))
    arithmetic = max(storage, pair.arithmetic)
    if a.arithmetic or b.arithmetic:
        arithmetic = max(arithmetic, dtypes.noise(a.arithmetic), dtypes.noise(b.arithmetic))
    return Facts(nature_of(pair, fit), storage, arithmetic, a.kinked or b.kinked)
