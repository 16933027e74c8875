"""Joins the job's weights from any layout, and hands them to the reference."""

from __future__ import annotations

import math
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
from easy_debug.schema.record import is_inside, parent_of
from easy_debug.schema.roles import Role

# How plain shards lie within a share's ranks, and across the shares, whatever the dim.
Cut = tuple[How, int, How, int]
# Takes a weight's name and its dtype in the job, and returns the reference's.
DtypeChoice = Callable[[str, torch.dtype], torch.dtype]
# How many values of a pass differ, and by how much in all.
Badness = tuple[int, float]
# Unrelated weights are 1.4 apart. This much leaves room for a cast, and for some steps of training.
_SAME_WEIGHT = 0.3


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

        # By each module whose cut the reference's own weights have shown: how its ranks' shards lie, in how many blocks.
        self.known: dict[str, tuple[How, int]] = {}
        # The modules whose cut rests on nothing but the outputs.
        self.guessed: dict[str, None] = {}

    def _wholes(self, step: ModelStep, role: Role, name: str, path: str = "") -> dict[Cut, Assembly]:
        """Return each way in which the pieces make the weight's shape, the plainest first."""
        ways = joining.ways_of_state(step, step.records(role, self._reference.names[name]), path)
        fitting = [
            (_cut(way), way.build_plainly()) for way in joining.of_shape(ways, self._reference.shapes[name])
        ]
        # Pieces that differ are shards sooner than replicas.
        fewest = min((whole.variants for _, whole in fitting), default=0)
        wholes = {cut: whole for cut, whole in reversed(fitting) if whole.variants == fewest}
        return {cut: wholes[cut] for cut in dict(fitting) if cut in wholes}

    def _error_from_built(self, name: str, whole: Assembly) -> float:
        """Return how far the job's samples are from the weight that the reference was built with."""
        built, sampled = self._reference.held[name].tensor, joining.sampled(whole)
        if sampled is None or not len(sampled[0]) or not isinstance(built, torch.nn.Parameter) or built.is_meta:
            return math.inf
        if type(built.data) is not torch.Tensor or tuple(built.shape) != whole.shape:
            return math.inf
        own = built.detach().reshape(-1)[torch.from_numpy(sampled[0])].double().cpu()
        return float((own - torch.from_numpy(sampled[1])).norm() / own.norm()) if own.any() else math.inf

    def learn_cuts(self, step: ModelStep) -> None:
        """A reference with the job's own seed or checkpoint shows how the shards were cut. Ask before its weights are freed.

        The outputs cannot always tell: a job that pairs its heads wrongly computes what another cut would make right.
        """
        for name in self._reference.weights:
            wholes = {} if _layer_of(name) in self._cuts else self._wholes(step, Role.PARAM, name)
            errors = {cut: self._error_from_built(name, whole) for cut, whole in wholes.items() if len(wholes) > 1}
            least = min(errors.values(), default=math.inf)
            nearest = [cut for cut, error in errors.items() if error <= 2 * least]
            if least < _SAME_WEIGHT and len(nearest) < len(errors):
                self._cuts[_layer_of(name)], *self._untried[_layer_of(name)] = nearest
        layers = {name: _layer_of(name) for name in self._reference.weights}
        self.known = {
            parent_of(name): self._cuts[layer][:2] for name, layer in layers.items() if layer in self._cuts
        }

    def whole(self, step: ModelStep, role: Role, name: str, path: str = "") -> Assembly | None:
        """Return a weight, or what is cut as it is."""
        wholes, layer = self._wholes(step, role, name, path), _layer_of(name)
        cuts = list(wholes)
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
        changed = {layer for layer in layers if self._cuts[layer] != before[layer]}
        self.guessed |= {parent_of(name): None for name in self._reference.weights if _layer_of(name) in changed}
        return self._cuts != before
