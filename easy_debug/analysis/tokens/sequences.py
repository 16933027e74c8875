"""The ways in which one side's batches may make sequences: packed, continued from call to call, or cut over ranks."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.resharding.recipes import How, Join, places_of
from easy_debug.analysis.tokens.batch import Batch

_CUTS = {How.CONCATENATED: "in a row", How.ZIGZAG: "in zigzag order", How.INTERLEAVED: "token by token"}


@dataclass(eq=False)
class Text:
    """A sequence."""

    # It may end in a token that `generate()` returned and never fed.
    ids: np.ndarray
    # Where each token that was fed lies, counted over all of its side's batches.
    slots: np.ndarray
    # The position of the first token that the model itself chose, if any.
    prompt: int | None = None
    is_masked: bool = False
    trains: bool = False
    is_result: bool = False
    # Whether a mask shows padding after it.
    is_padded: bool = False

    def part(self, start: int, stop: int) -> Text:
        return Text(self.ids[start:stop], self.slots[start:stop], None, self.is_masked, self.trains)


class Trait(Enum):
    """What keeps a side's batches from being plain rows of one length."""

    PADDED = "padded"
    PACKED = "packed"
    DECODED = "decoded call by call"


class Context(NamedTuple):
    """Context parallelism: how many ranks share a sequence, how far apart they are, and how they cut it."""

    size: int
    stride: int
    how: How

    def describe(self) -> str:
        return f"cut over {self.size} ranks {_CUTS[self.how]}"


class _Rows(NamedTuple):
    """A batch, or several side by side."""

    batch: Batch
    ids: np.ndarray
    real: np.ndarray
    starts: np.ndarray
    slots: np.ndarray


class Reading(NamedTuple):
    texts: list[Text]
    traits: frozenset[Trait]
    context: Context | None = None


def _starts(batch: Batch) -> np.ndarray:
    if batch.starts is not None:
        return batch.starts
    return np.zeros(batch.ids.shape, bool) if batch.positions is None else batch.positions == 0


def _continues(rows: _Rows, before: _Rows, always: bool) -> bool:
    batch = rows.batch
    if len(rows.ids) != len(before.ids) or batch.trains or before.batch.result is not None:
        return False
    if always or batch.width > batch.columns:
        return True
    if batch.positions is not None:
        return bool((batch.positions[:, 0] > 0).all() and rows.real[:, 0].all())
    return batch.columns == 1 and not batch.width


def _chains(of_rank: list[_Rows], always: bool) -> Iterator[list[_Rows]]:
    """Yield the calls that extend the same rows."""
    chain = of_rank[:1]
    for before, rows in itertools.pairwise(of_rank):
        if not _continues(rows, before, always):
            yield chain
            chain = []
        chain.append(rows)
    yield chain


def _unfed(chain: list[_Rows], ids: np.ndarray) -> np.ndarray | None:
    """Return what the result of `generate()` has beyond the columns that were fed, if it holds those."""
    result = chain[-1].batch.result
    fits = result is not None and len(result) == len(ids) and np.array_equal(result[:, : ids.shape[1]], ids)
    return result[:, ids.shape[1] :] if result is not None and fits else None


def _texts_of(chain: list[_Rows], splits: bool) -> Iterator[Text]:
    ids, real, starts, slots = (np.concatenate(parts, axis=1) for parts in zip(*(rows[1:] for rows in chain)))
    first, unfed = chain[0], _unfed(chain, ids)
    for row, is_real in enumerate(real):
        text = Text(ids[row, is_real], slots[row, is_real], None, first.batch.is_masked, first.batch.trains)
        text.is_padded = not is_real[-1]
        cuts = np.flatnonzero(starts[row, is_real][1:]) + 1 if splits and len(chain) == 1 else ()
        if len(cuts):
            yield from itertools.starmap(text.part, itertools.pairwise([0, *cuts, len(text.ids)]))
            continue
        if len(chain) > 1 or unfed is not None:
            text.prompt = int(np.count_nonzero(first.real[row]))
        if unfed is not None:
            text.ids, text.is_result = np.concatenate([text.ids, unfed[row]]), True
        if len(text.slots):
            yield text


def _note_prompts(texts: list[Text]) -> None:
    """Without a cache, each call repeats a row of the call before it, with one more token."""
    prompts: dict[bytes, int] = {}
    for text in (text for text in texts if not text.trains):
        fed = text.ids[: len(text.slots)]
        if (prompt := prompts.get(fed[:-1].tobytes())) is not None:
            text.prompt = prompt
        prompts[fed.tobytes()] = len(fed) if text.prompt is None else text.prompt


def _places(context: Context, batch: Batch) -> list[np.ndarray] | None:
    """Return the columns of the whole rows that each rank holds."""
    if context.how is How.ZIGZAG and batch.columns % 2:
        return None
    return list(map(np.asarray, places_of(Join(context.how), [batch.columns] * context.size)))


class Batches:
    """Those of one side and stream, in the order of their calls and then of their ranks."""

    def __init__(self, batches: list[Batch]):
        self.batches = batches
        self.offsets = np.cumsum([0, *(batch.ids.size for batch in batches)])
        self._rows = [
            _Rows(
                batch,
                batch.ids,
                batch.real,
                _starts(batch),
                start + np.arange(batch.ids.size).reshape(batch.ids.shape),
            )
            for batch, start in zip(batches, self.offsets)
        ]

    def locate(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the batch, the row and the column of each slot."""
        numbers = np.searchsorted(self.offsets, slots, "right") - 1
        columns = np.array([batch.columns for batch in self.batches])[numbers]
        return (numbers, *np.divmod(slots - self.offsets[numbers], columns))

    @functools.cached_property
    def _by_number(self) -> list[list[_Rows]]:
        by_number: dict[int, list[_Rows]] = {}
        for rows in self._rows:
            by_number.setdefault(rows.batch.calls[0].number, []).append(rows)
        return list(by_number.values())

    def _joined(self, context: Context) -> list[_Rows] | None:
        joined = []
        for alongside in self._by_number:
            if len(alongside) % (context.size * context.stride):
                return None
            firsts = (at for at in range(len(alongside)) if at // context.stride % context.size == 0)
            for group in (alongside[first :: context.stride][: context.size] for first in firsts):
                places = _places(context, group[0].batch)
                if places is None or len({rows.ids.shape for rows in group}) > 1:
                    return None
                order = np.argsort(np.concatenate(places))
                parts = zip(*(rows[1:] for rows in group))
                joined.append(_Rows(group[0].batch, *(np.concatenate(part, axis=1)[:, order] for part in parts)))
        return joined

    def contexts(self) -> list[Context]:
        ranks = len(self._by_number[0])
        sizes = [size for size in range(2, ranks + 1) if ranks % size == 0]
        return [
            Context(size, stride, how) for size in sizes for stride in sorted({1, ranks // size}) for how in _CUTS
        ]

    def read(self, context: Context | None = None, splits: bool = True, always: bool = False) -> Reading | None:
        """With `splits`, a row is cut where its inputs begin a sequence. With `always`, each call extends the last."""
        every = self._rows if context is None else self._joined(context)
        if every is None:
            return None
        by_rank: dict[int, list[_Rows]] = {}
        for rows in every:
            by_rank.setdefault(rows.batch.calls[0].entry.rank, []).append(rows)
        chains = [chain for of_rank in by_rank.values() for chain in _chains(of_rank, always)]
        chains.sort(key=lambda chain: chain[0].slots.min())
        texts = [text for chain in chains for text in _texts_of(chain, splits)]
        _note_prompts(texts)
        traits = {
            Trait.PADDED: not all(rows.real.all() for rows in every),
            Trait.PACKED: len(texts) > sum(len(chain[0].ids) for chain in chains),
            Trait.DECODED: any(text.prompt is not None for text in texts),
        }
        return Reading(texts, frozenset(trait for trait, holds in traits.items() if holds), context)

    @functools.cached_property
    def masked_ids(self) -> set[int]:
        """The id of the padding that inputs mark, if it has one."""
        masked = {int(value) for batch in self.batches for value in np.unique(batch.ids[~batch.real])}
        return masked if len(masked) == 1 else set()

    @functools.cached_property
    def run_ids(self) -> set[int]:
        """Where no input marks any padding: the id that most rows repeat at one of their ends."""
        unmarked = (
            ids for batch in self.batches for ids in (None if batch.is_described else batch.ids, batch.result)
        )
        rows = [ids for ids in unmarked if ids is not None and ids.shape[1] > 1 and not self.masked_ids]
        runs = (ids[ids[:, end] == ids[:, beside], end] for ids in rows for end, beside in ((0, 1), (-1, -2)))
        values, counts = np.unique(np.concatenate([np.zeros(0, np.int64), *runs]), return_counts=True)
        return {int(values[counts.argmax()])} if len(values) else set()


def cut_by(reading: Reading, others: list[Text]) -> Reading:
    """Cut rows that nothing describes into the sequences that the other side has."""
    # The other side may have one token more, which is only predicted.
    known = {ids.tobytes() for text in others for ids in (text.ids, text.ids[:-1]) if len(ids)}
    lengths: dict[int, set[int]] = {}
    for text in others:
        lengths.setdefault(int(text.ids[0]), set()).update({len(text.ids), len(text.ids) - 1} - {0})
    texts: list[Text] = []
    for text in reading.texts:
        cuts = [0]
        while cuts[-1] < len(text.slots):
            rest = text.ids[cuts[-1] :]
            fitting = (
                n for n in sorted(lengths.get(int(rest[0]), ()), reverse=True) if rest[:n].tobytes() in known
            )
            cuts.append(cuts[-1] + next(fitting, len(rest)))
        texts += itertools.starmap(text.part, itertools.pairwise(cuts)) if len(cuts) > 2 else [text]
    is_packed = len(texts) > len(reading.texts) and Trait.DECODED not in reading.traits
    return Reading(texts, reading.traits | {Trait.PACKED} if is_packed else reading.traits, reading.context)
