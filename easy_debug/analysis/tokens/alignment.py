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
from easy_debug.analysis.tokens.token_pairs import TokenPairs

BothReadings = tuple[Reading, Reading]


def _other_readings(side: Batches, other: Reading) -> Iterator[Reading]:
    """What the inputs say may be the very fault, as with positions that do not start again."""
    for always in (False, True):
        if unsplit := side.read(splits=False, always=always):
            yield cut_by(unsplit, other.texts)


def _readings(sides: tuple[Batches, Batches]) -> Iterator[BothReadings]:
    """Yield the plainest first."""
    source, baseline = (side.read() for side in sides)
    assert source and baseline
    yield source, baseline
    yield from ((reading, baseline) for reading in _other_readings(sides[0], baseline))
    yield from ((source, reading) for reading in _other_readings(sides[1], source))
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
        fillers = sorted(self.sides[0].fillers | self.sides[1].fillers)
        trials = ((Pairing((a.texts, b.texts), fillers), (a, b)) for a, b in _readings(self.sides))
        self.pairing, self.readings = next(trials)
        for pairing, readings in trials if self.pairing.unexplained else ():
            # A reading that explains only a little more does so by chance.
            if 2 * pairing.unexplained < self.pairing.unexplained:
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
    def has_repeats(self) -> bool:
        return len(self.pairing.links) > min(map(len, self.pairing.texts))

    @property
    def holds_results(self) -> bool:
        """Whether all that `generate()` returned is in the sequences. Beam search returns other rows than it fed."""
        return all(
            sum(text.is_result for text in texts)
            == sum(len(b.result) for b in side.batches if b.result is not None)
            for side, texts in zip(self.sides, self.pairing.texts)
        )

    @functools.cached_property
    def pairs(self) -> TokenPairs:
        texts, nothing = self.pairing.texts, np.zeros(0, np.int64)
        slots: list[list[np.ndarray]] = [[nothing], [nothing]]
        ends: list[list[np.ndarray]] = [[nothing], [nothing]]
        sequences, positions = [nothing], [nothing]
        for numbers, starts, length in self.pairing.links:
            for which in Which:
                own, start = texts[which][numbers[which]].slots, starts[which]
                slots[which].append(own[start : start + max(length, 0)])
                ends[which].append(own[-1:])
            positions.append(starts[Which.BASELINE] + np.arange(length))
            sequences.append(np.full(max(length, 0), numbers[Which.BASELINE]))
        return TokenPairs(
            self.sides,
            [np.concatenate(parts) for parts in slots],
            [np.concatenate(parts) for parts in ends],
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
        for reading in self.readings:
            context = [reading.context.describe()] if reading.context else []
            yield [*(trait.value for trait in Trait if trait in reading.traits), *context]
