"""What a dumped value tells of itself: what it is, what it was computed from, and in which arithmetic."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from easy_debug.capture.probes import graph, live_tensors
from easy_debug.capture.probes.producers import new_descent, producers
from easy_debug.capture.recording.recorder import Descent
from easy_debug.capture.runtime import autograd
from easy_debug.device.isolation import unobserved
from easy_debug.schema.leaf import Leaf, Use
from easy_debug.schema.record import Record
from easy_debug.tensors import dtypes
from easy_debug.tensors.trees import flatten, normalise

_MOST_NODES, _MOST_REMEMBERED = 500, 20_000


class Told(NamedTuple):
    """The fields of `Leaf` that a dumped value tells of itself."""

    use: Use | None = None
    arithmetic: str | None = None
    descent: Descent = Descent(0)
    traced: bool = False

    def write_into(self, leaf: Leaf) -> None:
        leaf.use, leaf.traced = self.use, self.traced
        leaf.id, leaf.producers, leaf.maybe, leaf.kinked = self.descent
        if dtypes.noise(self.arithmetic) > dtypes.noise(leaf.dtype):
            leaf.arithmetic = self.arithmetic


class _Known:
    """The points of earlier dumps, and those that a watcher has recorded."""

    def __init__(self) -> None:
        self.dumps: dict[graph.Point, int] = {}

    def leaf_at(self, point: graph.Point) -> int | None:
        return self.dumps.get(point) or producers.leaf_at(point)

    def __contains__(self, point: object) -> bool:
        return self.leaf_at(point) is not None


class DumpedFacts:
    """Of one run."""

    def __init__(self, writer: str):
        self.writer = writer
        self._step: int | None = None
        self._known, self._live = _Known(), live_tensors.LiveTensors()
        # What each leaf turned out to be when it was first dumped, and the lines that have had a search.
        self._uses: dict[Hashable, Use | None] = {}
        self._searched: set[str | None] = set()

    def of(self, record: Record, value: Any, said: Use | None) -> dict[str, Told]:
        """Return the facts by the path of their leaf. `said` is the role that the user gave."""
        if record.step != self._step or len(self._known.dumps) > _MOST_REMEMBERED:
            self._step, self._known = record.step, _Known()
        if len(self._uses) > _MOST_REMEMBERED:
            self._uses.clear()
        leaves = flatten(normalise(value, on_tensor=lambda tensor: tensor))
        tensors = {
            path: leaf
            for path, leaf in leaves.items()
            if isinstance(leaf, torch.Tensor) and leaf.is_floating_point()
        }
        self._look_up(record, tensors)
        if said is Use.GRADIENT:
            self._search(record)
        told = {
            path: self._of_tensor(tensor, said or self._uses.get((record.name, path)))
            for path, tensor in tensors.items()
        }
        numbers = [path for path, leaf in leaves.items() if type(leaf) is float and dtypes.narrowest_half(leaf)]
        if numbers:
            self._search(record)
        dtype = self._live.scalar_dtype
        return told | {path: Told(arithmetic=dtype) for path in numbers if dtypes.fits(leaves[path], dtype)}

    def _search(self, record: Record) -> None:
        if record.source not in self._searched:
            self._searched.add(record.source)
            self._live.search()

    @unobserved
    def _look_up(self, record: Record, tensors: dict[str, torch.Tensor]) -> None:
        new = {
            path: tensor
            for path, tensor in tensors.items()
            if (record.name, path) not in self._uses
            and not tensor.requires_grad
            and live_tensors.is_shared(tensor)
        }
        if new:
            self._search(record)
            uses = self._live.uses()
            self._uses |= {(record.name, path): live_tensors.use_of(tensor, uses) for path, tensor in new.items()}

    @unobserved
    def _of_tensor(self, tensor: torch.Tensor, use: Use | None) -> Told:
        if isinstance(tensor, torch.nn.Parameter):
            use = Use.WEIGHT
        point = graph.point_of(tensor)
        if point is None:
            return Told(use, self._live.arithmetic if use is Use.GRADIENT else None)
        if (same := self._known.leaf_at(point)) is not None:
            behind = graph.Behind([point], [], True)
        else:
            behind = graph.walk(tensor, self._known, _MOST_NODES)
        descent = new_descent(filter(None, map(self._known.leaf_at, behind.points)))
        self._known.dumps[point] = same or descent.id
        return Told(use, behind.coarsest_dtype, descent._replace(kinked=behind.has_kink), behind.is_whole)


_facts: list[DumpedFacts] = []


def facts_of(record: Record, value: Any, said: Use | None, writer: str) -> dict[str, Told]:
    if not _facts or _facts[0].writer != writer:
        _facts[:] = [DumpedFacts(writer)]
    record.backward = type(autograd.current_node()).__name__ if autograd.is_recomputing() else None
    return _facts[0].of(record, value, said)
