"""What a dumped value tells of itself: what it is, what it was computed from, and in which arithmetic."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from easy_debug.capture.probes import graph
from easy_debug.capture.probes.live_tensors import Range, Training, live, range_of, readable
from easy_debug.capture.probes.producers import new_descent, producers
from easy_debug.capture.recording.recorder import Descent
from easy_debug.capture.runtime import autograd
from easy_debug.device.isolation import unobserved
from easy_debug.schema.leaf import Leaf, Use
from easy_debug.schema.record import Record
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.trees import flatten, normalise

_MOST_NODES, _MOST_REMEMBERED, _MOST_SEARCHES = 500, 20_000, 16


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


def _shape_and_range(value: Any) -> tuple[tuple[int, ...], Range] | None:
    """Return None for what holds no floats."""
    if type(value) is float:
        return (), (value, value)
    if isinstance(value, Dense) and value.raw.dtype.kind == "f" and value.size:
        return value.shape, (float(value.raw.min()), float(value.raw.max()))
    if isinstance(value, torch.Tensor) and (plain := readable(value)) is not None:
        return tuple(plain.shape), range_of(plain)
    return None


class DumpedFacts:
    """Of one run."""

    def __init__(self, writer: str):
        self.writer = writer
        self._step: int | None = None
        self._known = _Known()
        # What each leaf without a graph turned out to be, and what the search for each source line found.
        self._copies: dict[Hashable, Told] = {}
        self._searches: dict[str | None, Training] = {}

    def of(self, record: Record, value: Any, said: Use | None) -> dict[str, Told]:
        """Return the facts by the path of their leaf. `said` is the role that the user gave."""
        if record.step != self._step or len(self._known.dumps) > _MOST_REMEMBERED:
            self._step, self._known = record.step, _Known()
            live.begin_step()
        if len(self._copies) > _MOST_REMEMBERED:
            self._copies.clear()
        told = {}
        for path, leaf in flatten(normalise(value, on_tensor=lambda tensor: tensor)).items():
            facts = self._by_graph(leaf) if isinstance(leaf, torch.Tensor) else None
            facts = facts or self._copies.get((record.name, path)) or self._by_values(record, path, leaf, said)
            if facts:
                told[path] = facts
        return told

    def _search(self, record: Record) -> Training:
        if record.source not in self._searches and len(self._searches) < _MOST_SEARCHES:
            self._searches[record.source] = live.search()
        return self._searches.get(record.source, Training())

    def _by_values(self, record: Record, path: str, value: Any, said: Use | None) -> Told | None:
        """Take a value that has no graph. Return None while it is a constant, which may be anything."""
        shape, (low, high) = _shape_and_range(value) or ((), (0.0, 0.0))
        if low == high and (shape or not low):
            return None
        if shape and not said and live.is_stale:
            self._search(record)
        use = said or (live.use_of(shape, (low, high)) if shape else None)
        told = Told(use)
        if use in (Use.WEIGHT, Use.GRADIENT):
            training = self._search(record)
            told = Told(use, training.arithmetic, Descent(0, kinked=training.has_kink and use is Use.GRADIENT))
        elif (half := dtypes.narrowest_half(np.array([low, high]))) and not _has_dtype(value, half):
            # It was widened, if the job computes in that dtype. The numbers alone would only be a guess.
            is_in_use = self._search(record).arithmetic == half or half in live.dtypes()
            told = Told(use, half if is_in_use else None)
        # One number may fit by chance, or be too round to tell.
        if shape:
            self._copies[record.name, path] = told
        return told

    @unobserved
    def _by_graph(self, tensor: torch.Tensor) -> Told | None:
        point, is_parameter = graph.point_of(tensor), isinstance(tensor, torch.nn.Parameter)
        if point is None:
            return Told(Use.WEIGHT) if is_parameter else None
        if (same := self._known.leaf_at(point)) is not None:
            behind = graph.Behind([point], [], True)
        else:
            behind = graph.walk(tensor, self._known, _MOST_NODES)
        descent = new_descent(filter(None, map(self._known.leaf_at, behind.points)))
        self._known.dumps[point] = same or descent.id
        use = Use.WEIGHT if is_parameter else None
        return Told(use, behind.coarsest_dtype, descent._replace(kinked=behind.has_kink), behind.is_whole)


def _has_dtype(value: Any, dtype: str) -> bool:
    return str(getattr(value, "dtype", "")).removeprefix("torch.") == dtype


_facts: list[DumpedFacts] = []


def facts_of(record: Record, value: Any, said: Use | None, writer: str) -> dict[str, Told]:
    if not _facts or _facts[0].writer != writer:
        _facts[:] = [DumpedFacts(writer)]
    record.backward = type(autograd.current_node()).__name__ if autograd.is_recomputing() else None
    return _facts[0].of(record, value, said)
