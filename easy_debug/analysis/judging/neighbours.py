"""The size of the tensors around one, for those whose own size says nothing, such as a bias that starts at zero."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from easy_debug.analysis.matching.pair import Pair
from easy_debug.schema.roles import Role

_ROLES = (Role.PARAM, Role.GRAD, Role.DUMP, Role.FILE)


class Matrix(NamedTuple):
    size: int = 0
    rms: float = 0.0


def module_of(pair: Pair) -> str:
    return pair.path.rpartition(".")[0]


class Neighbours:
    def __init__(self, pairs: Sequence[Pair] = ()):
        self._largest: dict[tuple[Role, str], Matrix] = {}
        sizes: dict[Role, list[float]] = {}
        for pair in pairs:
            differences = [result.difference for result in pair.results if result.difference]
            size = sum(difference.size for difference in differences)
            if pair.role in _ROLES and size and pair.dims > 1:
                rms = math.hypot(*(difference.norm for difference in differences)) / math.sqrt(size)
                self._largest[pair.role, module_of(pair)] = max(self.sibling(pair), Matrix(size, rms))
                sizes.setdefault(pair.role, []).append(rms)
        self._typical = {role: statistics.median(values) for role, values in sizes.items()}

    def sibling(self, pair: Pair) -> Matrix:
        """Return the largest matrix of the pair's role in its module."""
        return self._largest.get((pair.role, module_of(pair)), Matrix())

    def typical_rms(self, role: Role) -> float:
        return self._typical.get(role, 0.0)
