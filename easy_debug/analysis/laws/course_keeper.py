"""Follows the loss, the gradient, the rate, the update and each layer's size from step to step, for the page."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from easy_debug.analysis.findings.course import Course
from easy_debug.analysis.laws.audit import Audit, rates_of
from easy_debug.analysis.laws.process_step import ProcessStep, Turn
from easy_debug.analysis.laws.sampled import slots
from easy_debug.base.errors import DamagedError
from easy_debug.schema.layouts import FlatShard, Layout, MeshShard, Shard
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.tensors import samples

_MAPPED = (Role.OUTPUT, Role.GRAD, Role.PARAM, Role.DUMP)


def _is_cut(layout: Layout | None) -> bool:
    if isinstance(layout, MeshShard):
        return any(placement.dim is not None for placement in layout.parsed_placements())
    return isinstance(layout, (Shard, FlatShard))


def _size(leaf: Leaf) -> float | None:
    """Return the root mean square, infinity if a NaN or an infinity spoils it, or None if it has none."""
    stats = leaf.stats
    if (stats.nan_count or stats.inf_count or leaf.value) and leaf.is_harmful:
        return math.inf
    if leaf.tensor_shape is None:
        return abs(leaf.inline_value()) if leaf.dtype == "float" else None
    is_measure = stats.norm is not None and ("float" in leaf.dtype or "complex" in leaf.dtype)
    return (stats.norm or 0.0) / math.sqrt(leaf.size or 1) if is_measure else None


def _is_constant(leaf: Leaf) -> bool:
    return leaf.stats.min is not None and leaf.stats.min == leaf.stats.max and leaf.size > 1


def _loss(process: ProcessStep) -> float | None:
    """The gradients of a step's passes add up, and so do their losses."""
    leaves = [leaf for record in process.losses for leaf in record.leaves if leaf.size == 1]
    parts = [math.inf if leaf.counts.nonfinite else leaf.stats.mean for leaf in leaves]
    return None if not parts or None in parts else sum(filter(None, parts)) / (process.loss_scale or 1.0)


def _sampled_update(process: ProcessStep, turn: Turn) -> Iterator[tuple[Leaf, float, float]]:
    """Yield each weight with estimates of the sums of squares of its move, and of itself before that."""
    befores, afters = [], []
    for after in (leaf for record in turn.updates for leaf in record.leaves if leaf.samples):
        before = process.before_update(after)
        if (
            before
            and len(slots(after))
            and (before.tensor_shape, before.layout) == (after.tensor_shape, after.layout)
        ):
            befores.append(before)
            afters.append(after)
    if not afters:
        return
    counts = np.array([len(slots(leaf)) for leaf in afters])
    starts, each = np.cumsum(counts) - counts, [leaf.size for leaf in afters] / counts
    old, new = samples.values(befores), samples.values(afters)
    with np.errstate(all="ignore"):
        moved, weighed = ((np.add.reduceat(part**2, starts) * each).tolist() for part in (new - old, old))
    yield from zip(afters, moved, weighed)


class CourseKeeper:
    def __init__(self, steps: Sequence[int], audit: Audit):
        self.course, self._at, self._audit = Course(steps), 0, audit
        # Whether each gradient is a shard. A light step shows that only of those whose turn it is.
        self._is_shard: dict[str, bool] = {}
        # The size that each constant output had. A light step shows only whether it still has it.
        self._constant: dict[str, float] = {}
        # Each weight's sum of squares and its number of elements, as they were last sampled.
        self._weights: dict[str, tuple[float, int]] = {}
        # The parameters with a gradient that no rank's optimizer was given. A light step has their norms among the rest.
        self._unheld: set[str] = set()
        self._held: set[str] = set()
        self._begin_step()

    def _begin_step(self) -> None:
        self._sizes: dict[Role, dict[str, float]] = {role: {} for role in _MAPPED}
        self._losses: list[float] = []
        # Replicas of a gradient, or of a shard of it, have the very same norm, and so count once.
        self._norms: dict[str, set[float]] = defaultdict(set)
        # Where replicas have come apart, one rank speaks for all: the norm of all its gradients, and of this one.
        self._of_largest: dict[str, tuple[float, float]] = {}
        self._rates: dict[str, set[float]] = defaultdict(set)
        self._moved, self._moved_elements = 0.0, 0
        self._stages: set[int | None] = set()

    def take(self, process: ProcessStep, records: list[Record]) -> None:
        turns = [turn for turn in process.turns.values() if not turn.skipped]
        gradients = [record for turn in turns for record in turn.gradients.values()]
        for record in gradients:
            if record.leaves and record.name not in self._norms:
                self._is_shard[record.name] = _is_cut(record.layout_of(record.leaves[0]))
        self._take_holders(process)
        if process.is_partial:
            self._take_norms(self._take_light_sizes(process, is_skipped=len(turns) < len(process.turns)))
        else:
            self._take_norms(self._take_gradients(gradients))
            self._take_sizes(Role.GRAD, [each for each in process.other_gradients if each.name in self._unheld])
            self._take_sizes(Role.OUTPUT, process.outputs)
            self._take_sizes(Role.PARAM, process.weights.values())
        self._take_sizes(Role.DUMP, [record for record in records if record.role is Role.DUMP])
        if (loss := _loss(process)) is not None:
            self._losses.append(loss)
        for turn in turns:
            self._take_rates(turn)
        # One rank of each stage gives an estimate, and decoding samples is slow.
        if turns and process.index.facts.stage not in self._stages:
            self._stages.add(process.index.facts.stage)
            for turn in turns:
                self._take_update(process, turn)

    def _take_holders(self, process: ProcessStep) -> None:
        held = {name for turn in process.turns.values() for name in turn.gradients}
        # One that joins an optimizer counts at once, and not only when its turn comes.
        for optimizer in process.turns if self._unheld else ():
            held.update(self._audit.holdings(process, optimizer))
        self._held |= held
        self._unheld -= held
        self._unheld.update(record.name for record in process.other_gradients if record.name not in self._held)

    def _take_sizes(self, role: Role, records: Iterable[Record]) -> None:
        sizes = self._sizes[role]
        for record in records:
            for leaf in record.leaves:
                size = _size(leaf)
                if role is Role.OUTPUT and size and size < math.inf and _is_constant(leaf):
                    self._constant[record.name], size = size, 0.0
                if size is not None and size > sizes.get(record.name, -1.0):
                    sizes[record.name] = size

    def _take_gradients(self, records: list[Record]) -> dict[str, float]:
        """Return their norms."""
        sizes, norms = self._sizes[Role.GRAD], {}
        for record in records:
            name = record.name
            for leaf in record.leaves:
                if (size := _size(leaf)) is not None:
                    sizes[name] = max(size, sizes.get(name, 0.0))
                    norms[name] = size * math.sqrt(leaf.size)
        return norms

    def _take_light_sizes(self, process: ProcessStep, is_skipped: bool) -> dict[str, float]:
        """Return the norms of the gradients."""
        norms = {}
        for column, size in zip(process.index.columns, () if process.sizes is None else process.sizes.tolist()):
            role, name = column.role, column.name
            is_masked = size == math.inf and column.may_be_masked
            if (
                size < 0
                or is_masked
                or column.is_eval
                or role not in _MAPPED
                or (is_skipped and role is Role.GRAD)
            ):
                continue
            size = size if size == size else math.inf
            if role is Role.GRAD:
                norms[name] = size * math.sqrt(math.prod(column.shape))
            elif name in self._constant and math.isclose(size, self._constant[name], rel_tol=1e-4):
                size = 0.0
            if size > self._sizes[role].get(name, -1.0):
                self._sizes[role][name] = size
        return {name: norm for name, norm in norms.items() if name not in self._unheld}

    def _take_norms(self, norms: dict[str, float]) -> None:
        total = math.hypot(*norms.values())
        for name, norm in norms.items():
            self._norms[name].add(norm)
            if name not in self._of_largest or total > self._of_largest[name][0]:
                self._of_largest[name] = total, norm

    def _take_rates(self, turn: Turn) -> None:
        of_optimizer = f" of optimizer {turn.optimizer}" if turn.optimizer else ""
        for group, rate in rates_of(turn):
            self._rates[f"group {group}{of_optimizer}"].add(rate)

    def _take_update(self, process: ProcessStep, turn: Turn) -> None:
        with contextlib.suppress(DamagedError):  # The curve has a gap, and the laws say why.
            for leaf, moved, weighed in _sampled_update(process, turn):
                self._weights[leaf.path] = weighed, leaf.size
                self._moved, self._moved_elements = self._moved + moved, self._moved_elements + leaf.size

    def _update_share(self) -> float | None:
        """A light step moves only some of the sampled weights. They stand for all."""
        if not self._moved_elements:
            return None
        weighed, elements = map(sum, zip(*self._weights.values()))
        return math.sqrt(self._moved / self._moved_elements * elements / weighed) if weighed else None

    def end_step(self) -> None:
        course, at = self.course, self._at
        if self._losses:
            course.add_point(at, "loss", sum(self._losses) / len(self._losses))
        if self._norms and all(len(own) == 1 or name in self._is_shard for name, own in self._norms.items()):
            norms = (
                math.hypot(*own) if self._is_shard.get(name) else self._of_largest[name][1]
                for name, own in self._norms.items()
            )
            course.add_point(at, "gradient", math.hypot(*norms))
        for which, rates in self._rates.items():
            course.add_point(at, "rate", max(rates), which)
        # These come last, since a chart has room for only so many curves.
        for which, rates in self._rates.items():
            if len(rates) > 1:
                course.add_point(at, "rate", min(rates), f"{which}, the lowest of the ranks")
        if (share := self._update_share()) is not None:
            course.add_point(at, "update", share)
        for role, sizes in self._sizes.items():
            if sizes:
                course.add_layers(at, role, sizes)
        self._at += 1
        self._begin_step()
