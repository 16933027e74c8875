"""Tells a model that a script made and forgot from a copy that has gone wrong."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

from easy_debug.schema.record import Record
from easy_debug.tensors.difference import Difference

NEVER_USED = "never called and never changed, and initialised with other random numbers"
# Two independent draws are the root of 2 apart.
_UNRELATED = 1.0


class Weight(NamedTuple):
    record: Record
    # Of all ranks or both runs.
    signatures: object
    measure: Callable[[], Difference | None]


class UnusedWeights:
    def __init__(self) -> None:
        self._first: dict[str, object] = {}

    def forgotten(self, weights: Iterable[Weight]) -> set[str]:
        """Take a step's weights, and return the prefixes of such models. A model's largest weight speaks for it."""
        by_size = sorted(weights, key=lambda weight: sum(leaf.size for leaf in weight.record.leaves))
        largest = {weight.record.module: weight for weight in by_size if weight.record.module is not None}
        return {model for model, weight in largest.items() if self._is_forgotten(weight)}

    def _is_forgotten(self, weight: Weight) -> bool:
        if self._first.setdefault(weight.record.name, weight.signatures) != weight.signatures:
            return False
        difference = weight.measure()
        return difference is not None and not difference.nonfinite and difference.error >= _UNRELATED
