"""Goes back to a run's records when their digests are not enough."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from easy_debug.analysis.measuring.measure_pair import Result, Task, run_task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.resharding.assembly import Fit
from easy_debug.analysis.timeline.order import Name, names_of
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import Selection
from easy_debug.schema.leaf import Leaf, Signature
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role, place
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.step_reader import StepReader
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense

# What summing the same float32 numbers in another order may change.
_MEAN_SLACK, _NORM_SLACK = 1e-6, 2e-6


class Spot(NamedTuple):
    """One leaf of one call, on all ranks that have it."""

    step: int
    name: Name
    leaf: str
    # Which of the name's calls in the step it is, by rank. Ranks not listed are as the first.
    calls: Mapping[int, int]
    source: str | None = None

    @property
    def role(self) -> Role:
        return self.name[0]

    @property
    def site(self) -> Site:
        return Site(*self.name)

    @property
    def place(self) -> str:
        return place(self.role, self.site.name, self.leaf)

    def call_on(self, rank: int) -> int:
        return self.calls.get(rank, next(iter(self.calls.values())))


def _sum_of_bits(dense: Dense) -> int:
    """Exact, and the same in any order of the elements."""
    unsigned = f"u{min(dense.raw.itemsize, 8)}"
    return sum(int(chunk.view(unsigned).sum(dtype="u8")) for chunk in dense.raw_chunks()) % 2**64


class Witnesses:
    def __init__(self, run: Run, options: Options):
        self._run, self._options = run, options
        self._records = functools.lru_cache(maxsize=8)(self._read)

    def _read(self, step: int, rank: int) -> dict[Name, list[StoredRecord]]:
        by_name: dict[Name, list[StoredRecord]] = {}
        for index, records in StepReader(self._run, [step], Selection.of(rank), self._options.attempt).read(step):
            records = [record for record in self._options.select(records) if not record.skipped]
            for name, record in zip(names_of(index, records), records):
                by_name.setdefault(name, []).append(StoredRecord(record, index))
        return by_name

    def leaf(self, spot: Spot, rank: int) -> tuple[StoredRecord, Leaf]:
        stored = self._records(spot.step, rank)[spot.name][spot.call_on(rank)]
        return stored, next(leaf for leaf in stored.leaves if leaf.path == spot.leaf)

    def portable_signature(self, spot: Spot, rank: int) -> Signature | None:
        stored, leaf = self.leaf(spot, rank)
        return stored.portable_signature(leaf)

    def _single(self, spot: Spot, rank: int) -> assembly.Assembly:
        stored, leaf = self.leaf(spot, rank)
        return assembly.single(stored.stored(leaf), rank)

    def measure(self, spot: Spot, ranks: tuple[int, int]) -> tuple[Fit, Result]:
        a, b = (self._single(spot, rank) for rank in ranks)
        return (a, b), run_task(Task([(a, b)], self._options.bounds)) if a.shape == b.shape else Result()

    def is_rearranged(self, spot: Spot, ranks: tuple[int, int]) -> bool:
        """Whether two ranks hold the same numbers in another order, as shards do not by chance."""
        wholes = [self._single(spot, rank) for rank in ranks]
        a, b = (whole.leaf for whole in wholes)
        if a.type_name != b.type_name or not a.stats.norm or not dtypes.noise(a.dtype):
            return False
        if (a.stats.min, a.stats.max) != (b.stats.min, b.stats.max):
            return False
        try:
            return len({_sum_of_bits(assembly.load_dense(whole.leaves()[0])) for whole in wholes}) == 1
        except EasyDebugError:
            is_same_mean = abs(
                (a.stats.mean or 0) - (b.stats.mean or 0)
            ) <= _MEAN_SLACK * a.stats.norm / math.sqrt(a.size)
            return is_same_mean and math.isclose(a.stats.norm, b.stats.norm or 0, rel_tol=_NORM_SLACK)
