"""The tensors around one whose own size says little, such as a bias that starts at zero."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from easy_debug.analysis.judging.facts import Nature
from easy_debug.analysis.matching.pair import Pair
from easy_debug.schema.roles import Role
from easy_debug.tensors import dtypes


class Extent(NamedTuple):
    size: int = 0
    rms: float = 0.0


def owner_of(pair: Pair) -> str:
    """Return the module that holds a watched parameter or buffer."""
    return pair.site.name.rpartition(".")[0]


def _extent(pair: Pair) -> Extent:
    differences = [result.difference for result in pair.results if result.difference]
    size = sum(difference.size for difference in differences)
    return Extent(size, math.hypot(*(difference.norm for difference in differences)) / math.sqrt(size or 1))


class Neighbours:
    """Of one step. Equal runs never ask, so nothing is worked out before it is needed."""

    def __init__(self, pairs: Sequence[Pair], nature: Callable[[Pair], Nature]):
        self._pairs, self._nature = pairs, nature

    @functools.cached_property
    def _matrices(self) -> list[tuple[Pair, Extent]]:
        pairs = (
            pair for pair in self._pairs if pair.results and (pair.role.traits.gradient or pair.role is Role.DUMP)
        )
        matrices = (pair for pair in pairs if pair.role is not Role.GRAD_OUTPUT and pair.dims > 1)
        return [(pair, _extent(pair)) for pair in matrices]

    @functools.cached_property
    def _siblings(self) -> dict[Hashable, Extent]:
        """By a watched parameter's module. No dump has one, so there it is the matrix that came last."""
        siblings: dict[Hashable, Extent] = {}
        extents = {id(pair): extent for pair, extent in self._matrices}
        last: Pair | None = None
        for pair in self._pairs:
            if pair.role is not Role.DUMP and id(pair) in extents:
                key = pair.role, owner_of(pair)
                siblings[key] = max(siblings.get(key, Extent()), extents[id(pair)])
            elif id(pair) in extents:
                last = pair
            elif pair.role is Role.DUMP and pair.tasks and last and self._goes_with(pair, last):
                siblings[id(pair)] = extents[id(last)]
        return siblings

    def _goes_with(self, vector: Pair, matrix: Pair) -> bool:
        return set(vector.shape) <= set(matrix.shape) and self._nature(vector) is self._nature(matrix)

    def sibling(self, pair: Pair) -> Extent:
        """Return the matrix that a vector goes with."""
        return self._siblings.get(id(pair) if pair.role is Role.DUMP else (pair.role, owner_of(pair)), Extent())

    @functools.cached_property
    def _typical(self) -> dict[Role, float]:
        sizes: dict[Role, list[float]] = {}
        for pair, extent in self._matrices:
            if self._nature(pair) is Nature.PARAMETER_GRADIENT:
                sizes.setdefault(pair.role, []).append(extent.rms)
        return {role: statistics.median(values) for role, values in sizes.items()}

    def typical_gradient(self, role: Role) -> float:
        """Return the root mean square of the median matrix among the parameters' gradients."""
        return self._typical.get(role, 0.0)

    @functools.cached_property
    def common_slope(self) -> float:
        """That of the median matrix among the parameters' gradients."""
        gradients = (pair for pair, _ in self._matrices if self._nature(pair) is Nature.PARAMETER_GRADIENT)
        slopes = [result.difference.slope for pair in gradients for result in pair.results if result.difference]
        return abs(statistics.median(slopes)) if len(slopes) > 1 else 0.0

    @functools.cached_property
    def _outputs(self) -> dict[str, list[Pair]]:
        outputs: dict[str, list[Pair]] = {}
        for pair in self._pairs:
            if pair.role is Role.OUTPUT and pair.results:
                outputs.setdefault(pair.site.name, []).append(pair)
        return outputs

    def output_of_owner(self, pair: Pair) -> Extent:
        """Return the largest output of the module that holds a parameter."""
        outputs = self._outputs.get(owner_of(pair), ()) if pair.role.traits.of_parameter else ()
        return max(map(_extent, outputs), default=Extent())

    @functools.cached_property
    def _given_floats(self) -> set[str]:
        inputs = (pair for pair in self._pairs if pair.role is Role.INPUT and pair.tasks)
        return {pair.site.name for pair in inputs if dtypes.noise(pair.tasks[0].fits[0][1].leaf.dtype)}

    def is_of_product(self, pair: Pair) -> bool:
        """Whether a parameter's module multiplies by a matrix. A norm has none, and an embedding is given integers."""
        return bool(self.sibling(pair).size) and owner_of(pair) in self._given_floats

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
