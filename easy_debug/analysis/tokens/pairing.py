"""Pairs the sequences of two sides by their ids, and names the tokens that only one side has."""

from __future__ import annotations

import bisect
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.tokens import Lone
from easy_debug.analysis.tokens.sequences import Text


class Link(NamedTuple):
    """Two sequences, by their numbers, and the tokens that they share: from where on each side, and how many."""

    numbers: tuple[int, int]
    starts: tuple[int, int]
    length: int


class Leftover(NamedTuple):
    """Tokens of one side's sequence, from a position on, that the other side lacks."""

    kind: Lone
    which: Which
    number: int
    position: int
    length: int
    is_fault: bool
    # The other side's sequence, and the token that it has there.
    other: int | None = None
    other_id: int | None = None


class _Core(NamedTuple):
    """A sequence without what may be padding at its ends."""

    start: int
    ids: np.ndarray
    # Sorts as the ids do, so that neighbours have the longest beginning in common.
    key: bytes


def _core(text: Text, fillers: list[int]) -> _Core:
    kept = np.flatnonzero(~np.isin(text.ids, fillers)) if fillers else (0, len(text.ids) - 1)
    start, stop = (int(kept[0]), int(kept[-1]) + 1) if len(kept) else (0, 0)
    return _Core(start, text.ids[start:stop], text.ids[start:stop].astype(">i8").tobytes())


def _common(a: np.ndarray, b: np.ndarray) -> int:
    length = min(len(a), len(b))
    unequal = np.flatnonzero(a[:length] != b[:length])
    return int(unequal[0]) if len(unequal) else length


@dataclass
class Pairing:
    texts: tuple[list[Text], list[Text]]
    fillers: list[int]
    links: list[Link] = field(default_factory=list)
    leftovers: list[Leftover] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._cores = [[_core(text, self.fillers) for text in texts] for texts in self.texts]
        self._free = [dict.fromkeys(range(len(texts))) for texts in self.texts]
        # Whether each side has fillers that the other lacks.
        self.has_filled, self._has_looked_closely = [False, False], False
        self._repeated = 0
        self._pair_equals()
        self._pair_alike()
        for which in Which:
            self._pair_repeats(which)
        self._excuse_last_tokens()

    @property
    def faults(self) -> list[Leftover]:
        return [leftover for leftover in self.leftovers if leftover.is_fault]

    @property
    def unexplained(self) -> int:
        """How many tokens only one side has, though neither chose them itself."""
        return sum(map(self._weight, self.faults))

    def _weight(self, leftover: Leftover) -> int:
        if leftover.kind is Lone.CHANGED and leftover.other is not None:
            a, b = (text.ids for text in self._both((leftover.number, leftover.other))[0])
            return int(np.count_nonzero(a != b)) if len(a) == len(b) else leftover.length
        return leftover.length * (leftover.kind is not Lone.SAMPLED)

    @property
    def misfit(self) -> int:
        """The same, and the tokens that are taken for repeated. A few ids begin some sequence by chance."""
        return self.unexplained + self._repeated

    def _both(self, numbers: tuple[int, int]) -> tuple[list[Text], list[_Core]]:
        return [texts[n] for texts, n in zip(self.texts, numbers)], [
            cores[n] for cores, n in zip(self._cores, numbers)
        ]

    def _link(self, numbers: tuple[int, int]) -> int:
        """Return how many tokens the two have in common, from the start of their cores."""
        (a, b), (x, y) = self._both(numbers)
        # Fillers in front are tokens only if a mask says so.
        back = min(x.start, y.start) if a.is_masked or b.is_masked else 0
        starts = x.start - back, y.start - back
        common = _common(a.ids[starts[0] :], b.ids[starts[1] :])
        self.links.append(Link(numbers, starts, min(common, len(a.slots) - starts[0], len(b.slots) - starts[1])))
        for free, number in zip(self._free, numbers):
            free.pop(number, None)
        return common - back

    def _pair_equals(self) -> None:
        waiting: dict[bytes, deque[int]] = {}
        for number, core in enumerate(self._cores[Which.BASELINE]):
            waiting.setdefault(core.key, deque()).append(number)
        for number, core in enumerate(self._cores[Which.SOURCE]):
            if equal := waiting.get(core.key):
                numbers = number, equal.popleft()
                self._note_fillers(numbers, self._link(numbers))

    def _note_fillers(self, numbers: tuple[int, int], common: int) -> None:
        """Where a mask tells the padding, such an id is a token, as an end of text that also pads is."""
        for which, (text, core) in zip(Which, zip(*self._both(numbers))):
            position = core.start + common
            rest = len(text.ids) - position
            if rest > 0 and text.is_masked and text.prompt is None:
                other = numbers[which.other]
                self.leftovers.append(Leftover(Lone.TAIL, which, numbers[which], position, rest, True, other))
            else:
                self.has_filled[which] |= rest > 0 or self.links[-1].starts[which] > 0

    def _excuse_last_tokens(self) -> None:
        """A last token is only predicted. Decoding never feeds it, and `ids[:, :-1]` feeds it only before padding."""
        lasts = [at for at, each in enumerate(self.leftovers) if (each.kind, each.length) == (Lone.TAIL, 1)]
        is_convention = len(lasts) == len(self.links) > 1
        for at in lasts:
            _, which, number, position, _, _, other, _ = self.leftovers[at]
            text = self.texts[which][number]
            decodes = text.prompt is not None or self.texts[which.other][other or 0].prompt is not None
            if is_convention or decodes or text.is_padded or len(text.ids) > position + 1:
                self.leftovers[at] = self.leftovers[at]._replace(is_fault=False)

    def end_of(self, which: Which, number: int) -> int:
        """Return the length of a sequence without the fillers at its end."""
        core = self._cores[which][number]
        return core.start + len(core.ids)

    def _nearest(self, which: Which, number: int, ranked: list[tuple[bytes, int]]) -> tuple[int, int]:
        """Return the longest beginning that a sequence shares with one of the other side's, and that one's place."""
        core, others = self._cores[which][number], self._cores[which.other]
        at = bisect.bisect_left(ranked, (core.key,))
        near = range(max(at - 1, 0), min(at + 1, len(ranked)))
        return max(((_common(core.ids, others[ranked[place][1]].ids), place) for place in near), default=(0, 0))

    def _is_sampled(self, numbers: tuple[int, int], common: int) -> bool:
        return any(
            text.prompt is not None and text.prompt <= core.start + common
            for text, core in zip(*self._both(numbers))
        )

    def _pair_alike(self) -> None:
        """Pair those that begin alike: one is longer, or they part at a token."""
        sources, baselines = self._cores
        ranked = sorted((baselines[number].key, number) for number in self._free[Which.BASELINE])
        shared = {number: self._nearest(Which.SOURCE, number, ranked)[0] for number in self._free[Which.SOURCE]}
        for number in sorted(shared, key=lambda number: (-shared[number], -len(sources[number].ids))):
            common, place = self._nearest(Which.SOURCE, number, ranked)
            if common and self._are_related((number, ranked[place][1]), common):
                numbers = number, ranked.pop(place)[1]
                self._note_parting(numbers, self._link(numbers))

    def _are_related(self, numbers: tuple[int, int], common: int) -> bool:
        """Many texts begin with the same few tokens."""
        shorter = min(len(core.ids) for core in self._both(numbers)[1])
        return 2 * common > shorter or self._is_sampled(numbers, common)

    def _note_parting(self, numbers: tuple[int, int], common: int) -> None:
        texts, cores = self._both(numbers)
        which = Which(len(cores[1].ids) > len(cores[0].ids))
        rests = [text.ids[core.start + common :] for text, core in zip(texts, cores)]
        if all(map(len, rests)) and (
            min(len(core.ids) for core in cores) > common or all(t.is_result for t in texts)
        ):
            kind = Lone.SAMPLED if self._is_sampled(numbers, common) else Lone.CHANGED
            position, count = cores[0].start + common, len(rests[0])
            self.leftovers.append(
                Leftover(kind, Which.SOURCE, numbers[0], position, count, True, numbers[1], int(rests[1][0]))
            )
            return
        count, are_results = len(cores[which].ids) - common, all(text.is_result for text in texts)
        kind, position = Lone.SAMPLED if are_results else Lone.TAIL, cores[which].start + common
        self.leftovers.append(Leftover(kind, which, numbers[which], position, count, True, numbers[which.other]))

    def _pair_repeats(self, which: Which) -> None:
        """A sampler pads with sequences that it has given before, and decoding without a cache repeats beginnings."""
        ranked = sorted((core.key, number) for number, core in enumerate(self._cores[which.other]))
        for number in list(self._free[which]):
            text, core = self.texts[which][number], self._cores[which][number]
            common, place = self._nearest(which, number, ranked)
            other = ranked[place][1] if ranked else 0
            numbers = (other, number) if which else (number, other)
            if common and self._is_sampled(numbers, common) and common < len(core.ids):
                self._note_sampled_again(which, numbers)
            elif common and common == len(core.ids):
                self._link(numbers)
                self._repeated += common * (text.prompt is None)
                if common == len(self._cores[which.other][other].ids) or text.trains:
                    self.leftovers.append(
                        Leftover(Lone.REPEATED, which, number, 0, len(text.ids), text.trains, other)
                    )
            elif len(core.ids):
                self.leftovers.append(self._alone(which, number))

    def _note_sampled_again(self, which: Which, numbers: tuple[int, int]) -> None:
        common, (texts, cores) = self._link(numbers), self._both(numbers)
        position = cores[which].start + common
        count = len(texts[which].ids) - position
        self.leftovers.append(
            Leftover(Lone.SAMPLED, which, numbers[which], position, count, True, numbers[which.other])
        )

    def _alone(self, which: Which, number: int) -> Leftover:
        """The first one is held against the other side's that are left, as an early token may have changed."""
        text = self.texts[which][number]
        is_first, self._has_looked_closely = which is Which.SOURCE and not self._has_looked_closely, True
        for other in self._free[Which.BASELINE] if is_first else ():
            ids = self.texts[Which.BASELINE][other].ids
            if len(ids) == len(text.ids) and 2 * len(unequal := np.flatnonzero(ids != text.ids)) <= len(ids):
                at = int(unequal[0])
                del self._free[Which.BASELINE][other]
                return Leftover(Lone.CHANGED, which, number, at, len(ids), True, other, int(ids[at]))
        return Leftover(Lone.ALONE, which, number, 0, len(text.ids), True)
