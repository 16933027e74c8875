"""Which recorded values each one was computed from.

Autograd's graph says so for what has gradients. For the rest, such as masks, frozen layers and inference, it is the
value in the same memory, or else all that the enclosing call has seen.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from easy_debug.adapters.registry import local_part
from easy_debug.capture.probes.graph import Point, point_of, walk
from easy_debug.capture.recording.drafts import Descent

_MOST_NODES, _MOST_MARKS = 5000, 200_000
_ids = itertools.count(1)


# The outputs and weights whose gradients are made from a value's, each with whether a kink lies on the way.
Upstream = dict[Point, bool]


class _Mark(NamedTuple):
    leaf: int
    upstream: Upstream


class _Consumer(NamedTuple):
    """An output that a value went into."""

    point: Point
    producers: tuple[int, ...]
    is_behind_kink: bool


@dataclass
class _Call:
    owner: Any = None
    # The module's own weights and buffers, and its inputs.
    given: list[int] = field(default_factory=list)
    # What the graph cannot follow, and the outputs of the calls within since the last guess.
    loose: list[int] = field(default_factory=list)
    recent: list[int] = field(default_factory=list)
    has_children: bool = False
    # The marks that its inputs hide while it runs.
    hidden: list[tuple[Point, _Mark | None]] = field(default_factory=list)


def _memory(tensor: torch.Tensor) -> tuple[Any, int] | None:
    plain = local_part(tensor)[0]
    if plain.layout is not torch.strided or type(plain) not in (torch.Tensor, torch.nn.Parameter):
        return None
    return plain.untyped_storage(), 0 if plain.is_inference() else plain._version


class Producers:
    """One for the process, since values pass from model to model. It keeps no tensor and no node alive."""

    def __init__(self) -> None:
        # A watcher, and its model. The watcher outlives the model until the garbage collector runs.
        self._leader: list[weakref.ref[Any]] = []
        self._writer = ""
        # A model may convolve through a function, with no module to show it.
        self.has_seen_cudnn = False
        self._forget()

    def _forget(self) -> None:
        self._marks: dict[Point, _Mark] = {}
        self._in_memory: dict[int, tuple[weakref.ref[Any], int, int]] = {}
        self._consumers: dict[Point, list[_Consumer]] = {}
        self._gradients: dict[Point, int] = {}
        self._last_gradient: tuple[int, ...] = ()
        self._calls = [_Call()]

    def begin_step(self, watcher: Any, model: Any, writer: str) -> None:
        """Models may count their steps apart, so only one of them says when the graphs are old."""
        leader = [part() for part in self._leader]
        is_stale = writer != self._writer or len(self._marks) + len(self._calls[0].recent) > _MOST_MARKS
        self.has_seen_cudnn &= writer == self._writer
        if is_stale or any(part is None or part is watcher for part in leader):
            self._leader, self._writer = [weakref.ref(watcher), weakref.ref(model)], writer
            self._forget()

    def weight(self, tensor: torch.Tensor | None) -> Descent:
        """Take a parameter or a buffer, or None where the model holds none that a graph could lead to."""
        leaf = next(_ids)
        if tensor is not None:
            self.same_weight(tensor, leaf)
            self._remember(tensor, leaf)
        return Descent(leaf)

    def same_weight(self, tensor: torch.Tensor, leaf: int) -> None:
        self._marks[-id(tensor)] = _Mark(leaf, {leaf: False})

    def _remember(self, tensor: torch.Tensor, leaf: int) -> None:
        if not tensor.requires_grad and (memory := _memory(tensor)):
            self._in_memory[id(memory[0])] = weakref.ref(memory[0]), memory[1], leaf

    def _in_same_memory(self, tensor: torch.Tensor) -> int | None:
        memory = _memory(tensor)
        known = memory and self._in_memory.get(id(memory[0]))
        return known[2] if memory and known and known[0]() is memory[0] and known[1] == memory[1] else None

    def leaf_at(self, point: Point) -> int | None:
        return self._marks[point].leaf if point in self._marks else None

    def _nearest_marks(self, tensor: torch.Tensor, point: Point) -> tuple[list[_Mark], bool]:
        """Return them, and whether a kink lies on the way."""
        if point in self._marks:
            return [self._marks[point]], False
        behind = walk(tensor, self._marks, _MOST_NODES)
        self.has_seen_cudnn = self.has_seen_cudnn or behind.uses_cudnn
        return [self._marks[earlier] for earlier in behind.points], behind.has_kink

    def _trace(self, tensor: torch.Tensor, point: Point | None) -> tuple[Descent, Upstream]:
        """Return a new leaf's descent as the present call sees it, and what lies upstream of it."""
        call, leaf = self._calls[-1], next(_ids)
        if point is not None:
            marks, is_kinked = self._nearest_marks(tensor, point)
            upstream = {earlier: kink or is_kinked for mark in marks for earlier, kink in mark.upstream.items()}
            maybe = () if point in self._marks else tuple(call.loose)
            return Descent(leaf, tuple(dict.fromkeys(mark.leaf for mark in marks)), maybe, is_kinked), upstream
        if (same := self._in_same_memory(tensor)) is not None:
            return Descent(leaf, (same,)), {}
        if call.owner is None:  # Outside all modules, it is data.
            return Descent(leaf), {}
        # Later guesses reach these through this leaf.
        maybe, call.recent = (*call.given, *call.recent), [leaf]
        return Descent(leaf, (), maybe), {}

    # Forward

    def inputs(
        self, owner: Any, tensors: Iterable[torch.Tensor], weights: list[int], fixed: list[int]
    ) -> list[Descent]:
        """Begin a module's call. `weights` are its own, and `fixed` those of them that get no gradient."""
        traced = [(tensor, point := point_of(tensor), *self._trace(tensor, point)) for tensor in tensors]
        self._calls[-1].has_children = True
        call = _Call(owner, list(weights), list(fixed))
        self._calls.append(call)
        for tensor, point, descent, upstream in traced:
            call.given.append(descent.id)
            if point is None:
                call.loose.append(descent.id)
                if not descent.producers:
                    self._remember(tensor, descent.id)
            else:
                call.hidden.append((point, self._marks.get(point)))
                self._marks[point] = _Mark(descent.id, upstream)
        return [descent for _, _, descent, _ in traced]

    def _leave(self, owner: Any) -> None:
        """Calls that raised are left too."""
        while any(call.owner is owner for call in reversed(self._calls)):
            call = self._calls.pop()
            for point, mark in reversed(call.hidden):
                if mark is None:
                    self._marks.pop(point, None)
                else:
                    self._marks[point] = mark
            if call.owner is owner:
                return

    def outputs(self, owner: Any, tensors: Iterable[torch.Tensor], weights: list[int]) -> list[Descent]:
        """End a module's call. `weights` are those under it that no call within has accounted for."""
        traced = [(tensor, point := point_of(tensor), *self._trace(tensor, point)) for tensor in tensors]
        call = self._calls[-1]
        is_innermost = call.owner is owner and not call.has_children
        self._leave(owner)
        descents = []
        for tensor, point, descent, upstream in traced:
            if is_innermost:
                given = tuple(dict.fromkeys((*descent.producers, *call.given, *weights)))
                descent = Descent(descent.id, given, (), descent.kinked)
                upstream = dict.fromkeys(weights, descent.kinked) | upstream
            elif descent.maybe or point not in self._marks:
                maybe = (leaf for leaf in (*descent.maybe, *weights) if leaf not in descent.producers)
                descent = descent._replace(maybe=tuple(dict.fromkeys(maybe)))
            self._add_output(tensor, point, descent, upstream)
            descents.append(descent)
        return descents

    def _add_output(self, tensor: torch.Tensor, point: Point | None, descent: Descent, upstream: Upstream) -> None:
        outer = self._calls[-1]
        outer.recent.append(descent.id)
        if point is None:
            outer.loose.append(descent.id)
            self._remember(tensor, descent.id)
            return
        for earlier, kink in upstream.items():
            if earlier != point:
                self._consumers.setdefault(earlier, []).append(_Consumer(point, descent.producers, kink))
        self._marks[point] = mark = _Mark(descent.id, {point: False})
        # After a view is changed in place, the graph leads past it to its base.
        base = tensor._base if type(tensor) is torch.Tensor else None
        if base is not None and base.grad_fn is not None:
            self._marks.setdefault(point_of(base), mark)

    # Backward

    def loss(self, tensor: torch.Tensor, targets: Iterable[int]) -> Descent:
        point = point_of(tensor)
        descent, upstream = self._trace(tensor, point)
        descent = descent._replace(producers=(*descent.producers, *targets))
        self._gradients[point], self._last_gradient = descent.id, (descent.id,)
        for earlier, kink in upstream.items():
            self._consumers.setdefault(earlier, []).append(_Consumer(point, descent.producers, kink))
        return descent

    def gradient(self, point: Point | None) -> Descent:
        """Take the point of an output, or a weight's leaf. Its gradient comes from those of what it went into."""
        consumers = [later for later in self._consumers.get(point, ()) if later.point in self._gradients]
        gradients = [self._gradients[later.point] for later in consumers]
        saved = [leaf for later in consumers for leaf in later.producers]
        descent = Descent(
            next(_ids),
            tuple(dict.fromkeys((*gradients, *saved))),
            () if gradients else self._last_gradient,
            any(later.is_behind_kink for later in self._consumers.get(point, ())),
        )
        self._gradients[point], self._last_gradient = descent.id, (descent.id,)
        return descent


def new_descent(producers: Iterable[int] = ()) -> Descent:
    return Descent(next(_ids), tuple(producers))


producers = Producers()
