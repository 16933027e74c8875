"""A leaf of the source with its counterpart in the baseline, or the reason why it has none."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from easy_debug.analysis.findings.evidence import Evidence, TypesDiffer, Which
from easy_debug.analysis.findings.tokens import LoneTokens, WorstToken
from easy_debug.analysis.matching.step_of_one_run import BothLeaves, Origins, Sides
from easy_debug.analysis.measuring.measure_pair import Result, Task
from easy_debug.analysis.resharding.assembly import Fit
from easy_debug.analysis.resharding.recipes import Recipe
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role, place
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.difference import Difference


class Standing(Enum):
    FIRM = auto()
    # A difference counts only if it leads to another: the value describes the batch, or its counterpart is a guess.
    DESCRIBES = auto()
    GUESSED = auto()


@dataclass
class Pair:
    # Files have no steps.
    step: int | None
    site: Site
    leaf: str
    ranks: list[int] = field(default_factory=list)
    stored: StoredRecord | None = None
    counterpart: StoredRecord | None = None
    # The rounding noise of autocast or TF32 where the leaf was made.
    arithmetic: float = 0.0
    # One for each rank where ranks pair directly, else one for all.
    tasks: list[Task] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    # For each fit of the one task, how source and baseline were put together.
    recipes: list[tuple[Recipe, Recipe]] = field(default_factory=list)
    # Why a difference would prove nothing.
    uncertain: str = ""
    # Whether the steps before it have too few records to show how far rounding has taken it.
    is_unfollowed: bool = False
    # The step's records, among which its producers are.
    sides: Sides | None = None
    # Whether it is a file's tensor that nothing fed, such as a checkpoint's.
    is_stored: bool = False
    standing: Standing = Standing.FIRM
    # Whether it is one number for a whole batch, whose parts may add up in a way that is not known.
    sums_up_batch: bool = False
    # The relative error up to which it is left out, as one side repeats sequences. Beyond that it cannot be judged.
    leeway: float = 0.0
    # The relative error that tokens which went to other experts may have left in it.
    rerouted: float = 0.0
    # Gives the token of an element, from the fit that held and the element's index.
    worst_token: Callable[[Fit, tuple[int, ...]], WorstToken | None] | None = None

    # Instead of tasks: the side that lacks it, and whether the other's is all zeros;
    lacking: Which | None = None
    is_zero: bool = False
    # or both shapes, and the tensors where they are at hand;
    shapes: TypesDiffer | None = None
    tensors: tuple[Dense, Dense] | None = None
    # or tokens that only one side has;
    lone: LoneTokens | None = None
    # or why it could not be compared, or need not be.
    trouble: str = ""
    skipped: str = ""
    # Why it is left out, where that is usual and worth no warning.
    left_out: str = ""
    # What is wrong with a file that holds it on some rank. That has been said already.
    damage: str = ""
    # What the matching found out, for a finding on this pair.
    evidence: list[Evidence] = field(default_factory=list)

    @classmethod
    def of(cls, step: int, site: Site, leaf: str, *records: StoredRecord, ranks: Iterable[int] = ()) -> Pair:
        return cls(
            step,
            site,
            leaf,
            sorted(set(ranks)),
            records[0],
            next(iter(records[1:]), None),
            max(map(_arithmetic, records)),
        )

    @classmethod
    def between(cls, step: int, site: Site, leaf: str, leaves: BothLeaves) -> Pair:
        source, baseline = leaves
        return cls.of(step, site, leaf, source[0].stored, baseline[0].stored, ranks=(each.rank for each in source))

    @property
    def is_models_output(self) -> bool:
        """Nothing encloses it and nothing follows it, so nothing else can be judged in its place."""
        return self.role is Role.OUTPUT and any(self.site.name in side.models for side in self.sides or ())

    @property
    def role(self) -> Role:
        return self.site.role

    @property
    def is_incidental(self) -> bool:
        return any(stored.record.incidental for stored in (self.stored, self.counterpart) if stored)

    @functools.cached_property
    def place(self) -> str:
        return place(self.site.role, self.site.name, self.leaf)

    @property
    def path(self) -> str:
        return ".".join(filter(None, (self.site.name, self.leaf)))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tasks[0].fits[0][Which.BASELINE].shape

    @property
    def dims(self) -> int:
        return len(self.shape)

    def traces(self) -> Iterator[tuple[Leaf, Origins, bool]]:
        """Yield each side's first leaf, the leaves of its process, and whether that saw the whole model."""
        # Where the source lacks it, the one record is the baseline's.
        records = (self.stored, None) if self.lacking is Which.SOURCE else (self.counterpart, self.stored)
        for side, stored in zip((self.sides or ())[::-1], records):
            for leaf in stored.leaves if stored else ():
                if leaf.path == self.leaf and (leaf.producers or leaf.maybe):
                    is_whole = side.facts.stage is None and not side.facts.hidden and self.role is not Role.DUMP
                    yield leaf, side.origins(stored.origin), is_whole  # type: ignore[union-attr]


def _arithmetic(stored: StoredRecord) -> float:
    record, index = stored
    on_device = any(leaf.device != "cpu" for leaf in record.leaves)
    hidden = index.settings_of(record).hidden_dtype(on_device, index.facts.uses_cudnn)
    return max(dtypes.noise(record.arithmetic), dtypes.noise(hidden))


def errors_of(pairs: list[Pair]) -> dict[tuple[Site, str], Difference]:
    """Return each leaf's difference on the rank where it is largest."""
    errors = {}
    for pair in pairs:
        if measured := [result.difference for result in pair.results if result.difference]:
            errors[pair.site, pair.leaf] = max(measured, key=lambda difference: difference.error)
    return errors
