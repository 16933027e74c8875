"""Finds the reading of two sides' batches under which their sequences pair, and lists the paired tokens."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import numpy as np

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.tokens import LoneTokens, Token
from easy_debug.analysis.resharding.recipes import How
from easy_debug.analysis.tokens.batch import Batch
from easy_debug.analysis.tokens.pairing import Leftover, Pairing
from easy_debug.analysis.tokens.sequences import Batches, Reading, Text, Trait, cut_by
from easy_debug.analysis.tokens.token_pairs import Marks, TokenPairs

# Of the ids, so many may have been changed by a fault.
_MOST_UNLIKE = 0.25
_UNMARKED = "padded with an id that no input marks"
BothReadings = tuple[Reading, Reading]


def _other_readings(side: Batches, other: Reading) -> Iterator[Reading]:
    """What the inputs say may be the very fault, as with positions that do not start again."""
    for always in (False, True):
        if unsplit := side.read(splits=False, always=always):
            yield cut_by(unsplit, other.texts)


def _fillers(sides: tuple[Batches, Batches]) -> list[int]:
    """Rows that run out in other ids on the two sides are other texts."""
    masked, runs = sides[0].masked_ids | sides[1].masked_ids, sides[0].run_ids | sides[1].run_ids
    return sorted(masked | (runs if len(runs) == 1 else set()))


def _have_same_ids(source: Reading, baseline: Reading) -> bool:
    """Joining ranks changes only the order. Padding that no input marks is one id, however much there is of it."""
    a, b = (
        np.concatenate([np.zeros(0, np.int64), *(text.ids for text in side.texts)]) for side in (source, baseline)
    )
    places = np.unique(np.concatenate([a, b]), return_inverse=True)[1]
    gaps = np.abs(np.bincount(places, np.repeat([1, -1], [len(a), len(b)])))
    return bool(gaps.sum() - gaps.max(initial=0) <= _MOST_UNLIKE * min(len(a), len(b)))


def _readings(sides: tuple[Batches, Batches]) -> Iterator[BothReadings]:
    """Yield the plainest first."""
    source, baseline = (side.read() for side in sides)
    assert source and baseline
    yield source, baseline
    yield from ((reading, baseline) for reading in _other_readings(sides[0], baseline))
    yield from ((source, reading) for reading in _other_readings(sides[1], source))
    if not _have_same_ids(source, baseline):
        return
    joined = [
        [plain, *filter(None, map(side.read, side.contexts()))] for side, plain in zip(sides, (source, baseline))
    ]
    for a, b in itertools.islice(itertools.product(*joined), 1, None):
        yield a, b
        if b is baseline:
            yield cut_by(a, b.texts), b


class Alignment:
    """Of one stream."""

    def __init__(self, source: list[Batch], baseline: list[Batch]):
        self.sides = Batches(source), Batches(baseline)
        fillers = _fillers(self.sides)
        trials = ((Pairing((a.texts, b.texts), fillers), (a, b)) for a, b in _readings(self.sides))
        self.pairing, self.readings = next(trials)
        for pairing, readings in trials if self.pairing.unexplained else ():
            # A reading that explains only a little more does so by chance.
            if 2 * pairing.misfit < self.pairing.unexplained:
                self.pairing, self.readings = pairing, readings
            if not self.pairing.unexplained:
                break

    @property
    def has_plain_rows(self) -> bool:
        """Whether batches are rows of one length that are all tokens, so that shapes alone can line them up."""
        if any(reading.traits for reading in self.readings):
            return False
        for side, reading in zip(self.sides, self.readings):
            ranks = len({batch.calls[0].entry.rank for batch in side.batches})
            if reading.context and (reading.context.how, reading.context.size) != (How.CONCATENATED, ranks):
                return False
        lengths = {len(text.ids) for reading in self.readings for text in reading.texts}
        return len(lengths) == 1 and all(link.starts[0] == link.starts[1] for link in self.pairing.links)

    @property
    def repeated_share(self) -> float:
        """How many tokens one side has once more, for each that the other has."""
        if len(self.pairing.links) <= min(map(len, self.pairing.texts)):
            return 0.0
        fewer = min(sum(len(text.slots) for text in texts) for texts in self.pairing.texts)
        return max(sum(link.length for link in self.pairing.links) / fewer - 1, 0.0)

    @property
    def holds_results(self) -> bool:
        """Whether all that `generate()` returned is in the sequences. Beam search returns other rows than it fed."""
        return all(
            sum(text.is_result for text in texts)
            == sum(len(b.result) for b in side.batches if b.result is not None)
            for side, texts in zip(self.sides, self.pairing.texts)
        )

    def _pooled(self, which: Which, number: int) -> np.ndarray:
        """Return the slots whose tokens stand for their rows: the last before any padding, in each call."""
        text = self.pairing.texts[which][number]
        if text.prompt is None:
            return text.slots[: self.pairing.end_of(which, number)][-1:]
        return text.slots[np.diff(self.sides[which].locate(text.slots)[0], append=-1) != 0]

    @functools.cached_property
    def pairs(self) -> TokenPairs:
        texts, nothing = self.pairing.texts, np.zeros(0, np.int64)
        slots: list[list[np.ndarray]] = [[nothing], [nothing]]
        ends: list[list[np.ndarray]] = [[nothing], [nothing]]
        pooled: list[list[np.ndarray]] = [[nothing], [nothing]]
        sequences, positions = [nothing], [nothing]
        for numbers, starts, length in self.pairing.links:
            for which in Which:
                own, start = texts[which][numbers[which]].slots, starts[which]
                slots[which].append(own[start : start + max(length, 0)])
                ends[which].append(own[-1:])
                pooled[which].append(self._pooled(which, numbers[which]))
            positions.append(starts[Which.BASELINE] + np.arange(length))
            sequences.append(np.full(max(length, 0), numbers[Which.BASELINE]))
        return TokenPairs(
            self.sides,
            [np.concatenate(parts) for parts in slots],
            [Marks(np.concatenate(last), np.concatenate(own)) for last, own in zip(ends, pooled)],
            np.concatenate(sequences),
            np.concatenate(positions),
        )

    def _token(self, which: Which, text: Text, sequence: int, position: int) -> Token:
        slot = text.slots[min(position, len(text.slots) - 1)]
        token_id = int(text.ids[position]) if position < len(text.ids) else None
        return self.pairs.token_in(which, int(slot), sequence, position)._replace(id=token_id)

    def evidence(self, leftover: Leftover) -> LoneTokens:
        """Sequences have the baseline's numbers, unless only the source has them."""
        kind, which, number, position, count, _, other, other_id = leftover
        text = self.pairing.texts[which][number]
        sequence = other if which is Which.SOURCE and other is not None else number
        alike = sum(each.kind is kind and each.which is which for each in self.pairing.leftovers)
        return LoneTokens(kind, which, self._token(which, text, sequence, position), count, other_id, alike - 1)

    def traits(self) -> Iterator[list[str]]:
        """Yield, for each side, the words for how its batches were read."""
        for which, reading in zip(Which, self.readings):
            context = [reading.context.describe()] if reading.context else []
            context += [_UNMARKED] * (self.pairing.has_filled[which] and not reading.traits)
            yield [*(trait.value for trait in Trait if trait in reading.traits), *context]
