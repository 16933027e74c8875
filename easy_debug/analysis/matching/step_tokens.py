"""The texts of one step on both sides, and for which calls of a model shapes alone cannot line them up."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.matching.step_of_one_run import BothLeaves, PlacedLeaf, Side, Sides
from easy_debug.analysis.tokens.alignment import Alignment
from easy_debug.analysis.tokens.batch import Batch, Manner, is_integer, read_batch
from easy_debug.analysis.tokens.calls import ModelCall, Stream, as_micro_batches, calls_by_stream
from easy_debug.base.errors import DamagedError, NoValueError
from easy_debug.store.runs.stored_record import StoredRecord

# One side's pieces of a leaf, by the number of their batch.
ByBatch = dict[int, list[PlacedLeaf]]


def entries(side: Side) -> list[StoredRecord]:
    """Return the inputs of whole models that may hold ids."""
    records = (stored for _, of_rank in sorted(side.by_rank.items()) for stored in of_rank.values())
    return [stored for stored in records if stored.record.is_model_input and any(map(is_integer, stored.leaves))]


def given(side: Side) -> list[Hashable]:
    """Return what is equal between sides whose ranks were given the same integers."""
    return [
        (stored.rank, *(leaf.signature for leaf in stored.leaves if is_integer(leaf))) for stored in entries(side)
    ]


def _batches(side: Side, calls: list[ModelCall], manner: Manner) -> list[Batch] | None:
    """Ranks of one share that were given the same inputs have one batch. So do the later stages of their pipeline."""
    first = min(call.entry.record.stage or side.stage(call.entry.rank) for call in calls)
    groups: dict[tuple[int, int], dict[Hashable, list[ModelCall]]] = {}
    later = []
    for call in calls:
        rank = call.entry.rank
        if (call.entry.record.stage or side.stage(rank)) > first:
            later.append(call)
            continue
        inputs = tuple(leaf.signature for leaf in call.entry.leaves)
        groups.setdefault((call.number, side.cell(rank, 0).share), {}).setdefault(inputs, []).append(call)
    for call in later:
        if len(alongside := groups.get((call.number, side.cell(call.entry.rank, 0).share), {})) == 1:
            next(iter(alongside.values())).append(call)
    ordered = sorted((group for by_inputs in groups.values() for group in by_inputs.values()), key=_order)
    batches = [read_batch(group, manner) for group in ordered]
    return None if None in batches else list(filter(None, batches))


def _order(group: list[ModelCall]) -> tuple[int, int]:
    return group[0].number, group[0].entry.rank


def _aligned(sides: Sides, calls: list[list[ModelCall]]) -> Alignment | None:
    best = None
    for manner in (Manner(), Manner(trusts_masks=True), Manner(is_time_first=True)):
        source, baseline = (_batches(side, own, manner) for side, own in zip(sides, calls))
        if not (source and baseline):
            break
        alignment = Alignment(source, baseline)
        if best is None or 2 * alignment.pairing.misfit < best.pairing.unexplained:
            best = alignment
        if not best.pairing.unexplained:
            break
    return best


def _fits_by_shape(alignment: Alignment, are_alike: bool) -> bool:
    pairing = alignment.pairing
    if not alignment.has_plain_rows or len(pairing.texts[0]) != len(pairing.texts[1]):
        return False
    is_in_order = all(link.numbers[0] == link.numbers[1] for link in pairing.links)
    return is_in_order or not (are_alike or pairing.leftovers)


@dataclass(eq=False)
class AlignedStream:
    stream: Stream
    alignment: Alignment
    # Whether all its activations are compared token by token.
    is_by_token: bool
    calls: list[list[ModelCall]] = field(repr=False)

    def batch(self, which: Which, number: int) -> Batch:
        return self.alignment.sides[which].batches[number]

    @functools.cached_property
    def trains(self) -> bool:
        return all(any(batch.trains for batch in side.batches) for side in self.alignment.sides)


class InBatch(NamedTuple):
    stream: AlignedStream
    number: int


class InBatches(NamedTuple):
    """Both sides' pieces of a leaf."""

    stream: AlignedStream
    pieces: list[ByBatch]

    @property
    def first_batch(self) -> Batch:
        return self.stream.batch(Which.BASELINE, next(iter(self.pieces[Which.BASELINE])))


class StepTokens:
    """Where both sides were given the same, nothing is read before a value differs."""

    def __init__(self, sides: Sides, are_alike: bool, is_forced: bool):
        """With `is_forced`, even plain rows are compared token by token."""
        self._sides, self._are_alike, self._is_forced = sides, are_alike, is_forced
        inputs = list(map(given, sides))
        self.has_ids = all(inputs)
        self._are_same = are_alike and inputs[0] == inputs[1] and not is_forced
        self.by_token = [] if self._are_same else [each for each in self._streams if each.is_by_token]
        for stream in self.by_token:
            for side, calls in zip(sides, stream.calls):
                as_micro_batches(side.by_rank, calls)

    @property
    def is_all_by_token(self) -> bool:
        return bool(self.by_token) and len(self.by_token) == len(self._streams)

    @functools.cached_property
    def _streams(self) -> list[AlignedStream]:
        if not self.has_ids:
            return []
        source, baseline = (calls_by_stream(side.by_rank) for side in self._sides)
        streams = []
        for stream in (stream for stream in source if stream in baseline):
            calls = [source[stream], baseline[stream]]
            # What keeps the ids from being read is reported when they are compared.
            with contextlib.suppress(NoValueError, DamagedError):
                if alignment := _aligned(self._sides, calls):
                    is_plain = self._are_same or (
                        _fits_by_shape(alignment, self._are_alike) and not self._is_forced
                    )
                    streams.append(AlignedStream(stream, alignment, not is_plain, calls))
        return streams

    @functools.cached_property
    def _places(self) -> list[dict[int, InBatch]]:
        places: list[dict[int, InBatch]] = [{}, {}]
        for stream in self._streams:
            for batches, own in zip(stream.alignment.sides, places):
                for number, batch in enumerate(batches.batches):
                    records = (record for call in batch.calls for record in call.records)
                    own.update(dict.fromkeys((id(stored.original) for stored in records), InBatch(stream, number)))
        return places

    def place(self, which: Which, stored: StoredRecord) -> InBatch | None:
        return self._places[which].get(id(stored.original))

    def in_batches(self, leaves: BothLeaves) -> InBatches | None:
        """Return None unless all pieces come from the calls of one model of text."""
        stream, pieces = None, [ByBatch(), ByBatch()]
        for which in Which:
            for placed in leaves[which]:
                place = self.place(which, placed.stored)
                if place is None or stream not in (None, place.stream):
                    return None
                stream = place.stream
                pieces[which].setdefault(place.number, []).append(placed)
        return InBatches(stream, pieces) if stream else None
