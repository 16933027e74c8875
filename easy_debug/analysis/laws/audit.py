"""The update's audit: recomputes SGD, Adam and AdamW on the sampled elements, and compares with what they did."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.findings.training import OffFormula
from easy_debug.analysis.judging.update_formulas import Given, Move, formula_of
from easy_debug.analysis.laws.process_step import Holding, ProcessStep, Turn, holdings, plain_leaf
from easy_debug.analysis.laws.sampled import norm, slots, spacing
from easy_debug.analysis.options import Options
from easy_debug.schema.events import OptimizerFacts
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import MASTER, STEP_COUNTER, Record
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import dtypes, samples

# Fused kernels work out 1 - beta**step in float32, which cancels all but this much precision.
_LEAST_TOLERANCE = 1e-3
# A kernel rounds about so often on its way from the gradient to the move.
_ROUNDINGS = 8
# So large a share of a tensor's samples must be off.
_SHARE_OFF = 0.05
# The names of a batch's weights, each with the number of its samples, and their counter after the update.
_Updated = tuple[tuple[tuple[str, int], ...], float]


class Deviation(NamedTuple):
    stored: StoredRecord
    evidence: OffFormula
    # Whether nothing but torch's own optimizer can have made it.
    is_certain: bool


class Applied(NamedTuple):
    """How much of the moves of some weights was made. Both sums are estimates for the whole tensors."""

    optimizer: int
    dtype: str
    rate: float
    made: float
    meant: float
    # The gradient of the weight that lost the most, and how much that was.
    worst: StoredRecord
    lost: float


class _Row(NamedTuple):
    name: str
    gradient: Record
    before: Leaf
    after: Leaf
    moments: list[Leaf]


@dataclass
class _Batch:
    """Weights that one formula updates with the same numbers, so that they are computed at once."""

    holding: Holding
    counter: float | None
    rows: list[_Row] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.starts = np.empty(0, np.int64)

    def close(self) -> None:
        self.lengths = np.array([len(slots(row.after)) for row in self.rows])
        self.starts = np.cumsum(self.lengths) - self.lengths

    def rows_off(self, is_off: np.ndarray) -> Iterator[tuple[_Row, slice]]:
        if is_off.any():
            counts = np.add.reduceat(is_off.astype(np.int64), self.starts)
            for at in np.flatnonzero(counts > _SHARE_OFF * self.lengths):
                yield self.rows[at], slice(self.starts[at], self.starts[at] + self.lengths[at])


def number_in(leaf: Leaf) -> float | None:
    """Return a setting or a counter, which may be a tensor."""
    if not leaf.is_tensor:
        return float(leaf.inline_value()) if leaf.dtype == "float" else None
    return leaf.stats.mean if leaf.size == 1 else None


def rates_of(turn: Turn) -> Iterator[tuple[str, float]]:
    """Yield each group with its learning rate."""
    for leaf in turn.settings.leaves if turn.settings else ():
        group, _, setting = leaf.path.rpartition(".")
        if setting == "lr" and (rate := number_in(leaf)) is not None:
            yield group, rate


def settings_of(record: Record, group: int) -> dict[str, float]:
    prefix = f"{group}."
    found = ((leaf.path[len(prefix) :], number_in(leaf)) for leaf in record.leaves if leaf.path.startswith(prefix))
    return {key: number for key, number in found if number is not None}


def _row(process: ProcessStep, turn: Turn, after: Leaf) -> tuple[_Row, float | None] | None:
    """Return None unless all that the formula needs is there, finite, and laid out alike."""
    name = after.path
    gradient, state = plain_leaf(turn.gradients.get(name)), turn.states.get(name)
    before = process.before_update(after)
    if gradient is None or before is None or not len(slots(after)):
        return None
    counter, moments = None, []
    for leaf in state.leaves if state else ():
        if leaf.path == STEP_COUNTER:
            counter = number_in(leaf)
        elif leaf.path != MASTER:
            moments.append(leaf)
    layout = after.layout
    if bool(moments) == after.fresh or any(
        leaf.layout != layout or leaf.samples is None or leaf.tensor_shape != after.tensor_shape
        for leaf in (gradient, *moments)
    ):
        return None
    return _Row(name, turn.gradients[name], before, after, moments), counter


def _off_formula(facts: OptimizerFacts, moment: str | None, meant: np.ndarray, made: np.ndarray) -> OffFormula:
    size = norm(meant)
    applied, error = (
        (float(made.dot(meant)) / size**2, norm(made - meant) / size) if size else (math.inf, math.inf)
    )
    return OffFormula(facts.formula or "", facts.type, moment, applied, error)


class Audit:
    def __init__(self, run: Run, options: Options):
        # The moments that each optimizer's last step must have left, by the names of a batch.
        self._expected: dict[tuple[Index, int], dict[_Updated, Mapping[str, Move]]] = {}
        self._holdings: dict[tuple[Index, int], tuple[int, dict[str, Holding]]] = {}
        # Of each optimizer, what the last audited rank left. Its replicas need no second look.
        self._replica: dict[int, tuple[list[object], Index, list[Deviation]]] = {}
        self._deviations: list[Deviation] = []
        self._applied: list[Applied] = []
        # Those of the step that has ended.
        self.deviations: list[Deviation] = []
        self.applied: list[Applied] = []
        self.judged = 0
        self.has_rate = False
        # The classes of the optimizers that have no formula here.
        self.unknown: dict[str, None] = {}

    def holdings(self, process: ProcessStep, optimizer: int) -> dict[str, Holding]:
        told = sum(each.step <= process.number for each in process.index.events(OptimizerFacts))
        key = process.index, optimizer
        if key not in self._holdings or self._holdings[key][0] != told:
            self._holdings[key] = told, holdings(process.index, optimizer, process.number)
        return self._holdings[key][1]

    def take(self, process: ProcessStep) -> None:
        if not process.follows:
            self._expected = {key: each for key, each in self._expected.items() if key[0] is not process.index}
        for turn in process.turns.values():
            if turn.updates and turn.settings and not turn.skipped:
                self._take_turn(process, turn)

    def _take_turn(self, process: ProcessStep, turn: Turn) -> None:
        index, number = process.index, turn.optimizer
        left: list[object] = [(leaf.path, leaf.samples) for record in turn.updates for leaf in record.leaves]
        earlier, replica, deviations = self._replica.get(number, (None, index, []))
        if left == earlier:
            self._expected[index, number] = self._expected[replica, number]
            self._deviations += [each._replace(stored=process.stored(each.stored.record)) for each in deviations]
            return
        expected, deviations = self._expected.get((index, number), {}), []
        self._expected[index, number] = {}
        for batch in self._batches(process, turn):
            with np.errstate(all="ignore"):
                deviations += self._audit(process, turn, batch, expected)
        self._replica[number] = left, index, deviations
        self._deviations += deviations

    def _batches(self, process: ProcessStep, turn: Turn) -> list[_Batch]:
        held, batches = self.holdings(process, turn.optimizer), {}
        for leaf in (leaf for record in turn.updates for leaf in record.leaves):
            holding = held.get(leaf.path)
            if holding is not None and holding.facts.formula is None:
                self.unknown[holding.facts.type] = None
            elif holding is not None and (found := _row(process, turn, leaf)):
                row, counter = found
                key = holding.group, counter, leaf.dtype, *[(each.path, each.dtype) for each in row.moments]
                if key not in batches:
                    batches[key] = _Batch(holding, counter)
                batches[key].rows.append(row)
        return list(batches.values())

    def _audit(
        self, process: ProcessStep, turn: Turn, batch: _Batch, expected: Mapping[_Updated, Mapping[str, Move]]
    ) -> Iterator[Deviation]:
        assert turn.settings is not None
        batch.close()
        (facts, group), rows = batch.holding, batch.rows
        settings, flags = settings_of(turn.settings, group), facts.flags[group]
        gradient = samples.values([row.gradient.leaves[0] for row in rows])
        state = {
            leaf.path: samples.values([row.moments[at] for row in rows]) for at, leaf in enumerate(rows[0].moments)
        }
        before, after = samples.values([row.before for row in rows]), samples.values([row.after for row in rows])
        if batch.counter is not None:
            settings[STEP_COUNTER] = batch.counter
        try:
            given = Given(before, -gradient if flags.get("maximize") else gradient, state)
            move = formula_of(facts.formula or "", flags)(given, settings)
        except KeyError:  # A filter has left out a setting or a moment.
            return
        self.judged += len(rows)
        self.has_rate |= settings["lr"] != 0
        names = tuple(zip((row.name for row in rows), batch.lengths.tolist()))
        self._expected[process.index, turn.optimizer][names, (batch.counter or 0) + 1] = move.moments
        yield from self._weights(process, turn, batch, move, before, after - before)
        due = expected.get((names, batch.counter or 0)) or _due_by_name(expected, batch, state)
        for moment in due.keys() & state.keys():
            yield from _moments(process, turn, batch, moment, due[moment], state[moment])

    def _weights(
        self, process: ProcessStep, turn: Turn, batch: _Batch, move: Move, before: np.ndarray, made: np.ndarray
    ) -> Iterator[Deviation]:
        assert turn.settings is not None
        facts, first = batch.holding.facts, batch.rows[0]
        types = [first.after.dtype, first.gradient.leaves[0].dtype, *(leaf.dtype for leaf in first.moments)]
        # Decay and the move are rounded one after the other.
        allowed = _tolerance(types) * move.size + 1.5 * spacing(np.abs(before) + np.abs(move.by), types[0])
        is_off = np.abs(made - move.by) > allowed
        if "exp_avg_sq" in move.moments:
            is_off &= move.moments["exp_avg_sq"].by * _tolerance(types) > spacing(np.zeros(1), *types)
        off = list(batch.rows_off(is_off))
        for row, span in off:
            evidence = _off_formula(facts, None, move.by[span], made[span])
            yield Deviation(process.stored(row.gradient), evidence, not facts.extended)
        each = np.array([row.after.size for row in batch.rows]) / batch.lengths
        applied, meant = (np.add.reduceat(part * move.by, batch.starts) * each for part in (made, move.by))
        if not off and np.isfinite(total := applied.sum() + meant.sum()) and total:
            worst = process.stored(batch.rows[int((meant - applied).argmax())].gradient)
            rate = settings_of(turn.settings, batch.holding.group)["lr"]
            sums = applied.sum(), meant.sum()
            self._applied.append(Applied(turn.optimizer, types[0], rate, *sums, worst, (meant - applied).max()))

    def end_step(self) -> None:
        self.deviations, self.applied = self._deviations, self._applied
        self._deviations, self._applied, self._replica = [], [], {}


def _due_by_name(
    expected: Mapping[_Updated, Mapping[str, Move]], batch: _Batch, state: Mapping[str, np.ndarray]
) -> dict[str, Move]:
    """At level auto, the last step had only some of these weights. The moments of the others pass as they are."""
    due = {moment: Move(found.copy(), np.abs(found)) for moment, found in state.items()}
    spans = {row.name: (start, length) for row, start, length in zip(batch.rows, batch.starts, batch.lengths)}
    for (rows, counter), moments in expected.items():
        then = 0
        for name, length in rows if counter == (batch.counter or 0) else ():
            start, now = spans.get(name, (0, 0))
            for moment in due.keys() & moments.keys() if now == length else ():
                due[moment].by[start : start + length] = moments[moment].by[then : then + length]
                due[moment].size[start : start + length] = moments[moment].size[then : then + length]
            then += length
    return due


def _tolerance(types: Sequence[str]) -> float:
    return max(_LEAST_TOLERANCE, _ROUNDINGS * max(dtypes.rounding(dtype)[0] for dtype in types))


def _moments(
    process: ProcessStep, turn: Turn, batch: _Batch, moment: str, due: Move, found: np.ndarray
) -> Iterator[Deviation]:
    first = batch.rows[0]
    types = [first.gradient.leaves[0].dtype, *(leaf.dtype for leaf in first.moments)]
    allowed = _tolerance(types) * due.size + _ROUNDINGS * spacing(np.zeros(1), *types)
    for row, span in batch.rows_off(np.abs(found - due.by) > allowed):
        # Moments that were emptied are a matter of their own.
        if found[span].any():
            evidence = _off_formula(batch.holding.facts, moment, due.by[span], found[span])
            yield Deviation(process.stored(turn.states[row.name]), evidence, is_certain=False)
