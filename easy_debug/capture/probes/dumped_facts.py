"""What a dumped value tells of itself: what it is, what it was computed from, and in which arithmetic."""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import torch

from easy_debug.capture.probes import graph
from easy_debug.capture.probes.dumped_copies import Copies
from easy_debug.capture.probes.live_tensors import live
from easy_debug.capture.probes.producers import new_descent, producers
from easy_debug.capture.recording.drafts import Descent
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


def _may_race_training() -> bool:
    """Reading a parameter's gradient while another thread clears it ends the process. Autograd's threads are waited for."""
    return threading.current_thread() is not threading.main_thread() and autograd.current_node() is None


class DumpedFacts:
    """Of one run."""

    def __init__(self, writer: str):
        self.writer = writer
        self._step: int | None = None
        self._known, self._copies = _Known(), Copies()

    def of(self, record: Record, value: Any) -> dict[str, Told]:
        if record.step != self._step or len(self._known.dumps) > _MOST_REMEMBERED:
            self._step, self._known = record.step, _Known()
            live.begin_step()
        leaves = {"": value} if type(value) is torch.Tensor else flatten(normalise(value, lambda tensor: tensor))
        told = {
            path: self._by_graph(leaf)
            for path, leaf in leaves.items()
            if isinstance(leaf, torch.Tensor) and leaf.requires_grad
        }
        if len(told) == len(leaves) or _may_race_training():
            return told
        copies = self._copies.of(record, {path: leaf for path, leaf in leaves.items() if path not in told})
        return told | {
            path: Told(use, arithmetic, Descent(0, kinked=has_kink))
            for path, (use, arithmetic, has_kink) in copies.items()
        }

    @unobserved
    def _by_graph(self, tensor: torch.Tensor) -> Told:
        point = graph.point_of(tensor)
        if (same := self._known.leaf_at(point)) is not None:
            behind = graph.Behind([point], [], True)
        else:
            behind = graph.walk(tensor, self._known, _MOST_NODES)
        descent = new_descent(filter(None, map(self._known.leaf_at, behind.points)))
        self._known.dumps[point] = same or descent.id
        use = Use.WEIGHT if isinstance(tensor, torch.nn.Parameter) else None
        return Told(use, behind.coarsest_dtype, descent._replace(kinked=behind.has_kink), behind.is_whole)


_of_run: list[DumpedFacts] = []


def told_by(record: Record, value: Any, writer: str) -> dict[str, Told]:
    """Return the facts by the path of their leaf."""
    if not _of_run or _of_run[0].writer != writer:
        _of_run[:] = [DumpedFacts(writer)]
    return _of_run[0].of(record, value)
