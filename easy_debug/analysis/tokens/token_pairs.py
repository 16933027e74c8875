"""The tokens that both sides have, and tensors put together from their rows."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.tokens import Token
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Assembly, Fit
from easy_debug.analysis.resharding.picks import Pick
from easy_debug.analysis.tokens.axes import Axes, Slots
from easy_debug.analysis.tokens.batch import Batch
from easy_debug.analysis.tokens.sequences import Batches

# One side's tensor in each batch that has it, by the batch's number.
Parts = Mapping[int, Assembly]


class Marks(NamedTuple):
    """Of one side: the slots in which a sequence ends, and those whose tokens stand for their rows."""

    last: np.ndarray
    pooled: np.ndarray


class _Plan(NamedTuple):
    tokens: np.ndarray
    # For each side and batch: the rows that its tokens make, and where they lie in its tensor.
    picks: list[dict[int, tuple[np.ndarray, Pick]]]


class TokenPairs:
    def __init__(
        self,
        sides: tuple[Batches, Batches],
        slots: list[np.ndarray],
        marks: list[Marks],
        sequences: np.ndarray,
        positions: np.ndarray,
    ):
        """`slots` has each token's slot on each side."""
        self.sides = sides
        # In the order of the side with more batches, a block of rows comes from the fewest tensors.
        order = np.argsort(slots[len(sides[1].batches) > len(sides[0].batches)], kind="stable")
        self.slots, self.sequences, self.positions = (
            [each[order] for each in slots],
            sequences[order],
            positions[order],
        )
        self._members = [self._by_batch(*each) for each in zip(sides, self.slots, marks)]
        self.is_kept = np.ones(len(order), bool)
        self._plans: dict[Hashable, _Plan] = {}

    @classmethod
    def of_equal(cls, source: Batch, baseline: Batch) -> TokenPairs:
        """Take two batches of the same inputs."""
        slots = np.flatnonzero(source.real)
        rows, columns = np.divmod(slots, source.columns)
        ends = slots[np.append(np.diff(rows) > 0, True)]
        return cls(
            (Batches([source]), Batches([baseline])), [slots, slots], [Marks(ends, ends)] * 2, rows, columns
        )

    @staticmethod
    def _by_batch(side: Batches, slots: np.ndarray, marks: Marks) -> list[tuple[np.ndarray, Slots]]:
        numbers, *facts = *side.locate(slots), *(np.isin(slots, each) for each in marks)
        order = np.argsort(numbers, kind="stable")
        members = np.split(order, np.searchsorted(numbers[order], np.arange(1, len(side.batches))))
        return [(own, Slots(*(each[own] for each in facts))) for own in members]

    def __len__(self) -> int:
        return len(self.is_kept)

    def leave_out(self, tokens: np.ndarray) -> None:
        self.is_kept[tokens] = False
        self._plans = {}

    def _plan(self, axes: tuple[Axes, Axes], parts: tuple[Parts, Parts]) -> _Plan:
        indexes: list[dict[int, list[np.ndarray]]] = [{}, {}]
        is_chosen = self.is_kept.copy()
        for which in Which:
            has = np.zeros(len(self), bool)
            for number, part in parts[which].items():
                own, slots = self._members[which][number]
                has[own], indexes[which][number] = axes[which].places(
                    part.shape, self.sides[which].batches[number], slots
                )
            is_chosen &= has
        plan, row_of = _Plan(np.flatnonzero(is_chosen), [{}, {}]), np.cumsum(is_chosen) - 1
        for which in Which:
            for number, index in indexes[which].items():
                own = self._members[which][number][0]
                if (chosen := is_chosen[own]).any():
                    pick = Pick(axes[which].dims, tuple(along[chosen] for along in index))
                    plan.picks[which][number] = row_of[own[chosen]], pick
        return plan

    def fit(self, axes: tuple[Axes, Axes], parts: tuple[Parts, Parts]) -> tuple[Fit, np.ndarray] | None:
        """Return both sides with one row for each token that both tensors have, and those tokens."""
        sizes = (
            tuple((number, *(part.shape[dim] for dim in own.dims)) for number, part in of_side.items())
            for own, of_side in zip(axes, parts)
        )
        key = axes, *sizes
        if key not in self._plans:
            self._plans[key] = self._plan(axes, parts)
        tokens, picks = self._plans[key]
        if not len(tokens):
            return None
        source, baseline = (
            assembly.of_rows([(of_side[number], *picked) for number, picked in own.items()], len(tokens))
            for of_side, own in zip(parts, picks)
        )
        return (source, baseline), tokens

    def token_in(self, which: Which, slot: int, sequence: int, position: int) -> Token:
        number, row, column = (int(each[0]) for each in self.sides[which].locate(np.array([slot])))
        batch = self.sides[which].batches[number]
        call = batch.calls[0]
        if batch.columns == 1 and not position:  # The calls before it may lie in other steps.
            position = max(batch.width - 1, 0) if batch.positions is None else int(batch.positions[row, 0])
        return Token(sequence, position, int(batch.ids[row, column]), call.entry.rank, call.number, row, column)

    def token(self, number: int) -> Token:
        """Return a paired token, with its place in the source."""
        slot = int(self.slots[Which.SOURCE][number])
        return self.token_in(Which.SOURCE, slot, int(self.sequences[number]), int(self.positions[number]))

    def at(self, batch: int, axes: Axes, shape: tuple[int, ...], index: tuple[int, ...]) -> int | None:
        """Return the token that an element of one of the baseline's tensors belongs to."""
        own, slots = self._members[Which.BASELINE][batch]
        has, places = axes.places(shape, self.sides[Which.BASELINE].batches[batch], slots)
        for dim, along in zip(axes.dims, places):
            has = has & (along == index[dim])
        return int(own[has][0]) if has.any() else None
