"""At level auto, most steps have the records of few tensors. What one side then lacks is not missing."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from msgspec import structs

from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.step_of_one_run import Side, Sides
from easy_debug.base.text import count
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import dtypes, fingerprint
from easy_debug.tensors.dense import Dense


def _is_partial(side: Side) -> bool:
    return side.facts.auto and any(
        stored.record.partial for own in side.by_rank.values() for stored in own.values()
    )


def _is_batch(record: Record) -> bool:
    return record.role is Role.INPUT or (record.role is Role.LOSS and record.name == "target")


def _is_in_each_step(record: Record, has_batch: bool) -> bool:
    if _is_batch(record):
        return has_batch and record.is_lasting and not record.is_eval
    return record.is_lasting and record.role is not Role.RNG


def _comparable(stored: StoredRecord) -> StoredRecord:
    """Give a batch the digest that a partial step has of it, and one number the sketch that its statistics imply."""
    record = stored.record
    if record.level is Level.TENSOR and _is_batch(record):
        leaves = [
            structs.replace(leaf, digest=(stored.portable_signature(leaf) or leaf.signature)[1], file=None)
            for leaf in record.leaves
        ]
        return StoredRecord(structs.replace(record, level=Level.STATS, leaves=leaves), stored.origin)
    for leaf in record.leaves if record.partial else ():
        if leaf.is_tensor and leaf.size == 1 and leaf.sketch is None and leaf.stats.mean is not None:
            sketch = fingerprint.sketch(Dense(np.full(leaf.shape, leaf.stats.mean)), None)
            leaf.sketch = fingerprint.encode_sketch(sketch, leaf.stats.norm)
    return stored


def _narrowed(side: Side, has_batch: bool) -> Side:
    by_rank = {
        rank: {site: _comparable(each) for site, each in own.items() if _is_in_each_step(each.record, has_batch)}
        for rank, own in side.by_rank.items()
    }
    return replace(side, by_rank=by_rank)


class PartialSteps:
    def __init__(self) -> None:
        self._count, self.is_partial, self._has_batch = 0, False, True
        # Whether any number has differed so far. An estimate of no difference does not count.
        self.has_rounded = False

    def narrowed(self, sides: Sides, are_alike: bool) -> Sides:
        """Batches that are spread in different ways cannot be joined from their digests."""
        self.is_partial = any(map(_is_partial, sides))
        if not self.is_partial:
            return sides
        self._count, self._has_batch = self._count + 1, self._has_batch and are_alike
        return _narrowed(sides[0], self._has_batch), _narrowed(sides[1], self._has_batch)

    def doubt(self, pair: Pair) -> None:
        """Once the runs differ by rounding, what was computed may pass, but cannot be called wrong."""
        if self.has_rounded and not self.is_partial:
            return
        if not pair.tasks or pair.role is Role.RNG or not dtypes.noise(pair.tasks[0].fits[0][0].leaf.dtype):
            return
        is_given = pair.role is Role.OPTIMIZER or (pair.stored is not None and _is_batch(pair.stored.record))
        pair.is_unfollowed = self.is_partial and self.has_rounded and not (is_given or pair.role is Role.RESULT)
        differences = (result.difference for result in pair.results if result.difference)
        self.has_rounded |= any(each.distance or (each.unequal and not each.is_estimate) for each in differences)

    def notes(self) -> list[str]:
        what = f"only {'the batch, ' * self._has_batch}the loss, the optimizer's settings and dumps were compared"
        return [f"level auto: in {count(self._count, 'step')}, {what}"] if self._count else []
