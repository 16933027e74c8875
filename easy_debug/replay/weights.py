"""Joins the job's weights from any layout, and hands them to the reference."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

import torch

from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.analysis.resharding.recipes import How, Recipe
from easy_debug.base.errors import NoValueError
from easy_debug.replay import values
from easy_debug.replay.recorded import joining
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.reference.model import Reference
from easy_debug.schema.record import is_inside
from easy_debug.schema.roles import Role

# How plain shards lie within a share's ranks, and across the shares, whatever the dim.
Cut = tuple[How, int, How, int]
# Takes a weight's name and its dtype in the job, and returns the reference's.
DtypeChoice = Callable[[str, torch.dtype], torch.dtype]
# How many values of a pass differ, and by how much in all.
Badness = tuple[int, float]


def _layer_of(name: str) -> str:
    """The same layer of all blocks is cut alike, and a bias as its weight is."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "", name.rpartition(".")[0], count=1)


def _cut(way: Recipe) -> Cut:
    return way.inner.how, way.inner.blocks, way.outer.how, way.outer.blocks


class Weights:
    def __init__(self, reference: Reference):
        self._reference = reference
        # Of the layers whose plain shards fit in several ways: the one that is taken, and those not yet tried.
        self._cuts: dict[str, Cut] = {}
        self._untried: dict[str, list[Cut]] = {}

    def whole(self, step: ModelStep, role: Role, name: str, path: str = "") -> Assembly | None:
        """Return a weight, or what is cut as it is."""
        ways = joining.ways_of_state(step, step.records(role, self._reference.names[name]), path)
        fitting = [
            (_cut(way), way.build_plainly()) for way in joining.of_shape(ways, self._reference.shapes[name])
        ]
        # Pieces that differ are shards sooner than replicas.
        fewest = min((whole.variants for _, whole in fitting), default=0)
        wholes = {cut: whole for cut, whole in reversed(fitting) if whole.variants == fewest}
        cuts, layer = [cut for cut in dict(fitting) if cut in wholes], _layer_of(name)
        if role is Role.PARAM and len(cuts) > 1 and layer not in self._cuts:
            self._cuts[layer], *self._untried[layer] = cuts
        return wholes.get(self._cuts.get(layer, cuts[0]), wholes[cuts[0]]) if cuts else None

    def weight(self, step: ModelStep, name: str) -> Assembly:
        whole = self.whole(step, Role.PARAM, name)
        if whole is None:
            raise NoValueError(f"the recorded pieces of {name} do not make the whole weight")
        return whole

    def load_one(self, name: str, whole: Assembly, dtype: torch.dtype, ranks: Sequence[int]) -> None:
        parameter, variant = self._reference.weights[name], joining.variant_on(whole, ranks)
        dtype = dtype if parameter.is_floating_point() else parameter.dtype
        key = tuple(leaf.leaf.signature for leaf in whole.leaves(variant)), self._cuts.get(_layer_of(name)), dtype
        if self._reference.loaded.pop(name, None) != key:
            if (parameter.shape, parameter.dtype) != (whole.shape, dtype):
                parameter.grad = None
                parameter.data = torch.empty(whole.shape, dtype=dtype, device=self._reference.device)
            values.fill(parameter, whole, variant)
        self._reference.loaded[name] = key

    def load(self, step: ModelStep, choose_dtype: DtypeChoice, ranks: Sequence[int]) -> None:
        """Replicas that have come apart are each replayed with their own weights."""
        for name, parameter in self._reference.weights.items():
            whole = self.weight(step, name)
            self.load_one(name, whole, choose_dtype(name, values.dtype_of(whole)), ranks)
            if parameter.is_floating_point():
                parameter.requires_grad_(not step.is_frozen(self._reference.names[name]))

    def _layers_in(self, modules: set[str]) -> Iterator[str]:
        names = (name for name in self._reference.weights if any(is_inside(name, module) for module in modules))
        return iter(dict.fromkeys(layer for layer in map(_layer_of, names) if self._untried.get(layer)))

    def find_better_cuts(self, modules: set[str], badness: Callable[[], Badness]) -> bool:
        """Try the other ways in which plain shards may fit, in the modules that differed. Return whether one is better.

        A projection's own output fits under any of them, so it takes a whole pass to tell.
        """
        before, layers = dict(self._cuts), list(self._layers_in(modules))
        least = badness() if layers else (0, 0.0)
        for layer in layers:
            best = self._cuts[layer]
            for cut in self._untried.pop(layer) if least[0] else ():
                self._cuts[layer] = cut
                count, errors = badness()
                if count < least[0] or (count == least[0] and 2 * errors < least[1]):
                    least, best = (count, errors), cut
            self._cuts[layer] = best
        return self._cuts != before
