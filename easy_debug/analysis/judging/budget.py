"""How far a value may be off, and the allowances that make that up. docs/tolerances.md has their measurements."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum


class Allowance(Enum):
    """A reason for which correct runs differ: its name, and the most relative error that it ever explains."""

    ARITHMETIC = "own arithmetic", 0.5
    ONE_ROUNDING = "one rounding", 0.125
    INPUTS = "errors of its inputs", 0.8
    WEIGHTS = "errors of its weights", 0.8
    GRADIENTS = "errors of the gradients behind it", 2.0
    UNKNOWN_PRODUCERS = "earlier errors, as its producers are not known", 0.8
    EARLIER_STEPS = "errors of earlier steps", 2.0
    LONG_SUM = "a long sum in a half dtype on a CPU", 0.4
    CLIPPING = "a rounded factor that clipping gives it", 0.02
    CLAMP = "errors that clipping by value does not shorten", 1.0
    KINKS = "elements that tip at a kink", 0.45
    REROUTED = "tokens that went to other experts at near-ties", 1.0
    OUTLYING_CHANNELS = "a few outlying channels", 1.0
    UPDATE = "what the gradient's error does to the update", 2.5
    SIGN_FLIPS = "a few elements that step the other way", 4.0
    SCATTER = "chance, at this scatter", 0.5
    FEW_LARGE = "a few huge elements, which a fingerprint cannot rule out", 0.5
    THIRD_RUN = "its error in the run given as --noise", 0.45
    OWN_ROUNDING = "what the job's dtype does to the reference here", 0.45
    TOLERANCE = "--tolerance", math.inf

    # `Enum` would hash them in Python, several times for each value.
    __hash__ = object.__hash__

    def __init__(self, words: str, ceiling: float):
        self.words, self.ceiling = words, ceiling


@dataclass(slots=True)
class Budget:
    # Relative errors.
    parts: dict[Allowance, float] = field(default_factory=dict)
    # What the limit is multiplied by, because the error is only estimated.
    margin: float = 1.0

    def allow(self, allowance: Allowance, amount: float) -> Budget:
        if amount and amount > self.parts.get(allowance, 0.0):
            self.parts[allowance] = min(amount, allowance.ceiling)
        return self

    @property
    def limit(self) -> float:
        """Errors of different origins are independent, so their squares add up."""
        return self.margin * math.hypot(*self.parts.values())
