"""Pairs the modules of two code bases: by their weights, by the weights under them, or by their inputs."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from easy_debug.analysis.by_value.lines import COLUMNS, ROWS
from easy_debug.analysis.by_value.origins import Origin
from easy_debug.analysis.by_value.weights import WeightMap, by_module
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record, ancestors_of, is_inside, parent_of
from easy_debug.schema.roles import Role
from easy_debug.tensors import dtypes

# The inputs of counterparts have about the same size, even if the ranks' batches are others.
_MOST_GAP = 0.1


@dataclass
class Called:
    """The first call of a module."""

    type: str
    inputs: list[Leaf] = field(default_factory=list)
    outputs: list[Leaf] = field(default_factory=list)

    @property
    def widths(self) -> tuple[tuple[int, ...], ...]:
        return tuple(leaves[0].shape[-1:] if leaves else () for leaves in (self.inputs, self.outputs))

    @property
    def size_of_input(self) -> float:
        return (self.inputs[0].stats.norm or 0) / math.sqrt(self.inputs[0].size or 1)

    @property
    def computes(self) -> bool:
        return bool(self.inputs and self.outputs) and self.inputs[0].signature != self.outputs[0].signature


def first_calls(records: Iterable[Record]) -> dict[str, Called]:
    calls: dict[str, Called] = {}
    for record in records:
        if record.role in (Role.INPUT, Role.OUTPUT):
            called = calls.setdefault(record.name, Called(record.owner_type))
            leaves = called.inputs if record.role is Role.INPUT else called.outputs
            leaves += [] if leaves else record.leaves
    return calls


class Counterpart(NamedTuple):
    """The other side's modules whose inputs, or whose outputs, make a module's."""

    modules: list[str]
    # How their last dims do, unless there is one and it is the same.
    origin: Origin | None = None


def _containers(keys: dict[str, set[str]]) -> dict[frozenset[str], str]:
    """Take what each weight stands for. Return the innermost module around each set of them."""
    under: dict[str, set[str]] = {}
    for name, own in keys.items():
        for module in ancestors_of(name):
            under.setdefault(module, set()).update(own)
    return {frozenset(under[module]): module for module in sorted(under, key=len)}


class ModuleMap:
    """`calls` are those of the target and of the other side. A reference that has not run has none."""

    def __init__(self, weights: WeightMap, calls: tuple[dict[str, Called], dict[str, Called]]):
        self._weights, self._calls = weights, calls
        self._held = by_module(weights.target), by_module(weights.other)
        self._parents = [
            {parent_of(name) for name in (*held, *own) if name} for held, own in zip(self._held, calls)
        ]
        self.inputs: dict[str, Counterpart] = {}
        self.outputs: dict[str, Counterpart] = {}
        # Those whose counterparts may compute something else by design.
        self.guessed: set[str] = set()
        around = self._around()
        for own, other in around.items():
            weights.pair_constants(*map(self._inside, (0, 1), (own, other)))
        for module, names in self._held[0].items():
            self._pair_layer(module, names)
        for own, other in around.items():
            if own not in self.outputs and (not own or own in self._parents[0]) and (own or not other):
                self._pair(own, other, is_guess=bool(own))
            self._pair_by_inputs(own, other)

    def _pair(self, own: str, other: str, is_guess: bool) -> None:
        self.inputs[own] = self.outputs[own] = Counterpart([other])
        self.guessed.update([own] * is_guess)

    def _around(self) -> dict[str, str]:
        """Return the modules that have the same weights under them, the innermost first."""
        origins = self._weights.origins
        own = _containers({name: {piece.name for piece in origin.pieces} for name, origin in origins.items()})
        others = _containers({piece.name: {piece.name} for origin in origins.values() for piece in origin.pieces})
        pairs = {module: others[key] for key, module in own.items() if key in others and module and others[key]}
        return dict(sorted(pairs.items(), key=lambda pair: -pair[0].count("."))) | {"": ""}

    def _inside(self, side: int, module: str) -> list[str]:
        """Return the weights under a module, in the order in which they are used, or else were made."""
        order = {name: number for number, name in enumerate(self._calls[side])}
        held = [name for name in self._held[side] if name == module or is_inside(name, module)]
        return [
            name
            for each in sorted(held, key=lambda each: order.get(each, len(order)))
            for name in self._held[side][each]
        ]

    def _axis_of_outputs(self, module: str) -> int:
        """Square matrices do not show it, but others of their class do. Torch's layers have a row for each output."""
        calls = self._calls[1]
        for name, called in calls.items() if module in calls else ():
            shapes = [self._weights.other[each].shape for each in self._held[1].get(name, ())]
            for shape in shapes if called.type == calls[module].type else ():
                if len(shape) == 2 and shape[0] != shape[1] and called.widths[1] in ((shape[0],), (shape[1],)):
                    return ROWS if called.widths[1] == shape[:1] else COLUMNS
        return ROWS

    def _pair_layer(self, module: str, names: list[str]) -> None:
        """Take a module with weights of its own."""
        origins = [self._weights.origins[name] for name in names if name in self._weights.origins]
        matrices = [origin for origin in origins if len(origin.shape) > 1]
        if not origins or len(matrices) > 1 or module in self._parents[0] or not module:
            return
        origin = (matrices or origins)[0]
        others = [parent_of(piece.name) for piece in origin.pieces]
        if any(other in self._parents[1] or not other for other in others):
            return
        used = {piece.name for each in origins for piece in each.pieces}
        held = {name for other in others for name in self._held[1][other]}
        if len(origins) < len(names) or used != held:
            self.guessed.add(module)
        if origin.keeps_lines:
            self._pair(module, others[0], is_guess=False)
        elif len(origin.shape) == 2 and origin.pieces[0].axis == self._axis_of_outputs(others[0]):
            self.inputs[module], self.outputs[module] = Counterpart(others[:1]), Counterpart(others, origin)
        elif len(origin.shape) == 2:
            self.inputs[module] = Counterpart(others, origin)
            # The output of a part of the inputs is one term of a sum.
            if len(others) == 1 and len(origin.pieces[0].lines) == origin.pieces[0].total:
                self.outputs[module] = Counterpart(others)

    def _unpaired(self, side: int, module: str, taken: Iterable[str]) -> list[str]:
        gone = {*taken, *self._parents[side]}
        return [
            name
            for name, called in self._calls[side].items()
            if is_inside(name, module) and name not in gone and called.computes
        ]

    def _pair_by_inputs(self, own: str, other: str) -> None:
        taken = (name for each in (*self.inputs.values(), *self.outputs.values()) for name in each.modules)
        free = self._unpaired(1, other, taken)
        for name in self._unpaired(0, own, self.inputs):
            called = self._calls[0][name]
            gaps = {
                each: abs(self._calls[1][each].size_of_input - called.size_of_input)
                for each in free
                if self._calls[1][each].widths == called.widths
            }
            if gaps and gaps[nearest := min(gaps, key=gaps.__getitem__)] <= _MOST_GAP * called.size_of_input:
                free.remove(nearest)
                self._pair(name, nearest, is_guess=True)

    def paths(self, module: str, role: Role, leaves: Sequence[Leaf], width: int | None) -> dict[str, str]:
        """Return the target's paths for the leaves of a counterpart. `width` is that of a leaf that is put together."""
        if not self._calls[0]:
            return {leaf.path: leaf.path for leaf in (leaves[:1] if width else leaves)}
        called = self._calls[0].get(module, Called(""))
        own = called.inputs if role is Role.INPUT else called.outputs
        if module:  # Further arguments and results follow each code base's own conventions.
            own, leaves = own[:1], leaves[:1]
        paths: dict[str, str] = {}
        for wanted in sorted(own, key=lambda each: all(leaf.path != each.path for leaf in leaves)):
            alike = [leaf for leaf in leaves if leaf.path not in paths and (width or _are_alike(wanted, leaf))]
            if alike:
                paths[min(alike, key=lambda leaf: leaf.path != wanted.path).path] = wanted.path
        return paths


def _are_alike(a: Leaf, b: Leaf) -> bool:
    is_float = [bool(dtypes.noise(leaf.dtype)) for leaf in (a, b)]
    return is_float[0] == is_float[1] and (a.shape[-1:] == b.shape[-1:] or not is_float[0])
