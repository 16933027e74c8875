"""The size of the tensors around one, for those whose own size says nothing, such as a bias that starts at zero."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from easy_debug.analysis.matching.pair import Pair
from easy_debug.schema.roles import Role

_ROLES = (Role.PARAM, Role.GRAD, Role.LOCAL_GRAD, Role.DUMP, Role.FILE)


class Matrix(NamedTuple):
    size: int = 0
    rms: float = 0.0


def module_of(pair: Pair) -> str:
    return pair.path.rpartition(".")[0]


class Neighbours:
    """Equal runs never ask, so nothing is worked out before it is needed."""

    def __init__(self, pairs: Sequence[Pair] = ()):
        self._pairs = pairs

    @functools.cached_property
    def _matrices(self) -> list[tuple[Pair, Matrix]]:
        matrices = []
        for pair in self._pairs:
            differences = [result.difference for result in pair.results if result.difference]
            size = sum(difference.size for difference in differences)
            if pair.role in _ROLES and size and pair.dims > 1:
                rms = math.hypot(*(difference.norm for difference in differences)) / math.sqrt(size)
                matrices.append((pair, Matrix(size, rms)))
        return matrices

    @functools.cached_property
    def _largest(self) -> dict[tuple[Role, str], Matrix]:
        largest: dict[tuple[Role, str], Matrix] = {}
        for pair, matrix in self._matrices:
            key = pair.role, module_of(pair)
            largest[key] = max(largest.get(key, Matrix()), matrix)
        return largest

    @functools.cached_property
    def _typical(self) -> dict[Role, float]:
        sizes: dict[Role, list[float]] = {}
        for pair, matrix in self._matrices:
            sizes.setdefault(pair.role, []).append(matrix.rms)
        return {role: statistics.median(values) for role, values in sizes.items()}

    def sibling(self, pair: Pair) -> Matrix:
        """Return the largest matrix of the pair's role in its module."""
        return self._largest.get((pair.role, module_of(pair)), Matrix())

    def typical_rms(self, role: Role) -> float:
        return self._typical.get(role, 0.0)

    @functools.cached_property
    def loss_scale(self) -> float:
        """How far the loss moves for each unit of relative rounding in an output. Its terms may cancel, as GRPO's do."""
        leaves = {
            (pair.role, pair.site.name, leaf.path): leaf
            for pair in self._pairs
            if pair.role in (Role.OUTPUT, Role.GRAD_OUTPUT) and pair.counterpart
            for leaf in pair.counterpart.leaves
        }
        sensitivities = (
            (gradient.stats.norm or 0) * (output.stats.norm or 0) / math.sqrt(output.size or 1)
            for (role, *rest), gradient in leaves.items()
            if role is Role.GRAD_OUTPUT and (output := leaves.get((Role.OUTPUT, rest[0], rest[1])))
        )
        return max(sensitivities, default=0.0)
