"""Recomputes each side's update on the sampled elements, from its own gradient and moments.

The gradient's rounding drops out of that. No class of optimizer is trusted: a formula counts only if it gives one
side's update, and then the other side's must follow it too.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.judging.ruling import Measurement
from easy_debug.analysis.judging.update_formulas import FORMULAS, Formula, Given, Settings
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.step_of_one_run import Side, Sides
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.base.errors import DamagedError
from easy_debug.schema.layouts import MeshShard
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import MASTER, STEP_COUNTER, Site
from easy_debug.schema.roles import Role
from easy_debug.tensors import dtypes, samples

# Fused kernels compute 1 - beta**step in float32, which is off by 6e-5. Half moments are rounded after each op.
_LEAST_SLACK, _ROUNDINGS_OF_MOVE = 3e-4, 8.0
# A weight is rounded when it decays and when it steps, and one that follows a master was rounded before.
_ROUNDINGS_OF_WEIGHT = 2.0


class Audit(NamedTuple):
    # The side that does not follow the formula, if one does not, and the share of the formula's move that it made.
    stray: Which | None = None
    share: float = 1.0
    # Whether it follows the settings of another group instead, so that either side may be at fault.
    has_other_settings: bool = False


class _Precision(NamedTuple):
    """What rounding explains: a share of the weight, an amount near zero, and a share of the move."""

    of_weight: float
    least: float
    of_move: float


class _Update(NamedTuple):
    given: Given
    after: np.ndarray
    precision: _Precision

    @property
    def moments(self) -> set[str]:
        return {key for key, values in self.given.state.items() if key != STEP_COUNTER and values.any()}

    def follows(self, formula: Formula, settings: Settings, beside: _Precision | None = None) -> bool:
        """`beside` is the precision to which the other side was seen to follow it."""
        try:
            move = formula(self.given, settings)
        except (KeyError, ArithmeticError):
            return False
        of_weight, least, of_move = map(sum, zip(self.precision, beside)) if beside else self.precision
        before, after = self.given.weight, self.after
        rounding = of_weight * np.maximum(np.abs(before), np.abs(after)) + of_move * move.size
        return bool((np.abs(after - before - move.by) <= rounding + least).all())

    def share_made(self, formula: Formula, settings: Settings) -> float:
        by = formula(self.given, settings).by
        return float(np.dot(self.after - self.given.weight, by) / (np.dot(by, by) or np.nan))


def _is_term(leaf: Leaf) -> bool:
    """Whether the optimizer has yet to add up the ranks' parts of it."""
    return isinstance(leaf.layout, MeshShard) and any(cut.op for cut in leaf.layout.parsed_placements())


def _leaves(side: Side, rank: int, role: Role, name: str) -> dict[str, Leaf]:
    records = side.by_rank.get(rank, {})
    # A weight that was updated twice in a step moved by the sum.
    stored = None if Site(role, name, call=1) in records else records.get(Site(role, name))
    return {leaf.path: leaf for leaf in stored.leaves} if stored else {}


def _update_on(side: Side, rank: int, pair: Pair, after: Leaf) -> _Update | None:
    """`side` is of the step that made the update. None if the rank lacks something."""
    name, state = pair.site.name, _leaves(side, rank, Role.OPTIMIZER_STATE, pair.site.name)
    master, counter = state.pop(MASTER, None), state.pop(STEP_COUNTER, None)
    before = master if pair.leaf == MASTER else _leaves(side, rank, Role.PARAM, name).get("")
    gradient = _leaves(side, rank, Role.GRAD, name).get("")
    if before is None or gradient is None or _is_term(gradient):
        return None
    leaves = [after, before, gradient, *state.values()]
    if any(leaf.samples is None or samples.whole_shape(leaf) != samples.whole_shape(after) for leaf in leaves):
        return None
    positions, values = zip(*map(samples.decode, leaves))
    if any(where is not positions[0] for where in positions):
        shared = functools.reduce(np.intersect1d, positions)
        values = tuple(each[np.isin(where, shared)] for where, each in zip(positions, values))
    moments = dict(zip(state, values[3:]))
    if counter is not None:
        moments[STEP_COUNTER] = np.array([counter.inline_value() if counter.value else counter.stats.norm or 0])
    unit, smallest = dtypes.rounding(after.dtype)
    slack = max(_LEAST_SLACK, *(_ROUNDINGS_OF_MOVE * dtypes.rounding(leaf.dtype)[0] for leaf in leaves[2:]))
    precision = _Precision(_ROUNDINGS_OF_WEIGHT * unit, _ROUNDINGS_OF_WEIGHT * smallest, slack)
    return _Update(Given(values[1], values[2], moments), values[0], precision) if len(values[0]) else None


def _updates(side: Side, pair: Pair, whole: Assembly, variant: int) -> list[_Update]:
    """Return one for each shard. Under ZeRO a replica has the moments of only some weights."""
    copies = {id(copy): copy for copy in (tile.copy(variant) for tile in whole.tiles)}.values()
    found = (
        next(filter(None, (_update_on(side, rank, pair, copy.stored.leaf) for rank in copy.ranks)), None)
        for copy in copies
    )
    return list(filter(None, found))


def _groups(side: Side) -> Iterator[dict[str, float]]:
    """Yield the settings of each group of each optimizer."""
    for site, stored in (item for records in side.by_rank.values() for item in records.items()):
        if site.role is Role.OPTIMIZER:
            groups: dict[str, dict[str, float]] = {}
            for leaf in stored.leaves:
                number, _, key = leaf.path.partition(".")
                groups.setdefault(number, {})[key] = leaf.inline_value() if leaf.value else leaf.stats.norm or 0.0
            yield from groups.values()


class UpdateAudit:
    """Of the update that one step made."""

    def __init__(self, sides: Sides):
        self._sides = sides

    @functools.cached_property
    def _candidates(self) -> list[tuple[Formula, Settings]]:
        distinct = {tuple(group.items()): group for side in self._sides for group in _groups(side)}
        return list(itertools.product(FORMULAS, distinct.values()))

    def of(self, pair: Pair, measured: Measurement) -> Audit | None:
        """Return None if no formula gives either side's update, or the sides cannot be held to the same one."""
        try:
            both = [
                _updates(side, pair, *its) for side, its in zip(self._sides, zip(measured.fit, measured.variants))
            ]
        except DamagedError:  # The index's checksums report that.
            return None
        if not all(both):
            return None
        with np.errstate(all="ignore"):
            followed = []
            for candidate in self._candidates:
                follows = [all(update.follows(*candidate) for update in side) for side in both]
                if all(follows):
                    return Audit()
                followed += [(candidate, Which(follows.index(False)))] if any(follows) else []
            verdicts = [_held_to(*candidate, both, stray) for candidate, stray in followed]
        if not verdicts or None in verdicts or verdicts[0] is None:
            return None
        (_, settings), stray = followed[0]
        own = [other for (_, other), which in followed if which is not stray]
        return verdicts[0]._replace(has_other_settings=bool(own) and settings not in own)


def _held_to(formula: Formula, settings: Settings, both: list[list[_Update]], stray: Which) -> Audit | None:
    """A coarse dtype follows many formulas, so the other side is held to one only as closely."""
    follower = both[stray.other][0]
    has_moved = any((update.after != update.given.weight).any() for update in both[stray.other])
    if not has_moved or follower.moments != both[stray][0].moments:
        return None
    update = next((each for each in both[stray] if not each.follows(formula, settings, follower.precision)), None)
    try:
        return None if update is None else Audit(stray, update.share_made(formula, settings))
    except (KeyError, ArithmeticError):
        return None
