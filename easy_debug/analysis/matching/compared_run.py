"""One run as a comparison goes through it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable

from easy_debug.analysis.by_value.translation import Translation
from easy_debug.analysis.matching.step_of_one_run import Side
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline import completeness, endings
from easy_debug.analysis.timeline.file_integrity import FileIntegrity
from easy_debug.analysis.timeline.order import by_site
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import Selection, selects
from easy_debug.schema.events import ModelFacts, OptimizerFacts, SkippedStep
from easy_debug.schema.record import Record
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.step_reader import StepReader


class ComparedRun:
    def __init__(self, run: Run, steps: list[int], options: Options, is_renamed: bool = False, offset: int = 0):
        """All steps here are the baseline's, which are `offset` above this run's own."""
        self.attempt = chosen_attempt(run, options)
        run = run.only(self.attempt)
        self.run, self.offset = run, offset
        self.facts = functools.reduce(ModelFacts.updated, (index.facts for index in run.indexes))
        self._optimizers = {event.type for index in run.indexes for event in index.events(OptimizerFacts)}
        self.skipped = {event.step + offset for index in run.indexes for event in index.events(SkippedStep)}
        self.is_renamed = is_renamed and bool(options.renames)
        self._options = options
        # --ranks picks among many. A single process stays whole.
        self.ranks = options.ranks if run.largest_world_size > 1 else None
        self.reader = StepReader(run, [step - offset for step in steps], self.ranks, self.attempt)
        self.files = FileIntegrity(run)
        self.present = {rank for rank in run.ranks if selects(self.ranks, rank)}
        self.first_step = min(run.steps, default=0) + offset
        self._stops = endings.Stops(run)
        # Under --by-value, what gives the baseline's records the source's names.
        self.translation: Translation | None = None
        # The `ranks` arguments of the records so far. None stands for all ranks.
        self._meant_for: set[str | None] = set()

    def present_at(self, step: int) -> set[int]:
        return self.present.intersection(self.run.attempt_at(step - self.offset).ranks)

    def _world_size_at(self, step: int) -> int:
        return self.run.attempt_at(step - self.offset).world_size

    def lacks_ranks(self, step: int) -> bool:
        return len(self.present_at(step)) < self._world_size_at(step)

    @property
    def has_optimizer(self) -> bool:
        return bool(self._optimizers)

    def side(self, step: int) -> Side:
        writers = list(self.reader.read(step - self.offset))
        for index, records in writers:
            self.files.take(index, records)
            self._meant_for.update([record.ranks for record in records])
            if self.is_renamed:
                _refuse_collisions(records, self._options)
        if self.translation:
            writers = [(index, self.translation.records(index, records)) for index, records in writers]
        is_cut_short = bool(self._stops.by(step - self.offset))
        return Side(
            by_site(writers, self._options.renamed if self.is_renamed else str),
            is_cut_short or self.lacks_ranks(step),
            self._world_size_at(step),
            self.facts,
            self._optimizers,
            step in self.skipped,
            translation=self.translation,
        )

    def wanted(self, ranks: Collection[int]) -> set[int]:
        """Return those of these ranks that the job was told to record, or would have been if it had that many."""
        meant_for = list(map(Selection.of, self._meant_for or [None]))
        admitted = completeness.was_to_record(self.run, ranks)
        return {rank for rank in admitted if any(selects(chosen, rank) for chosen in meant_for)}

    def may_have_lost(self, step: int, ranks: Collection[int] | None) -> bool:
        """Whether damage, or a job that is still running or died, explains a record that these ranks, or all, lack."""
        indexes = [index for index in self.run.indexes if ranks is None or index.rank in ranks]
        is_cut_short = not self._stops.by(step - self.offset).isdisjoint(index.rank for index in indexes)
        return bool(self.run.unreadable) or is_cut_short or any(index.is_damaged for index in indexes)


def _refuse_collisions(records: list[Record], options: Options) -> None:
    """Take one process's records of a step. Two values under one name would pass for two calls, or for one value."""
    originals: dict[Hashable, str] = {}
    for record in records:
        name = options.renamed(record.name)
        paths = {leaf.path: options.renamed(leaf.path) for leaf in record.leaves}
        wanted = {old: new for old, new in paths.items() if options.wants(name, new)}
        claims: list[tuple[Hashable, str, str]] = [((record.seq, new), old, new) for old, new in wanted.items()]
        if wanted:
            claims.append(((record.role, record.stage, name), record.name, name))
        for key, old, new in claims:
            if (other := originals.setdefault(key, old)) != old:
                raise EasyDebugError(
                    f"--rename gives both {other!r} and {old!r} of the source the name {new!r}. "
                    "Narrow its pattern, or give them different names."
                )


def _offsets(run: Run) -> dict[int, int]:
    """Return the framework's number for step 0 of each attempt."""
    return {index.attempt: index.facts.step_offset for index in run.indexes if index.facts.step_offset is not None}


def chosen_attempt(run: Run, options: Options) -> int | None:
    """Return None for the newest of each step. Attempts that were resumed at other steps do not share their numbers."""
    if options.attempt is not None and any(index.attempt for index in run.indexes):
        return options.attempt
    offsets = _offsets(run)
    return max(offsets) if len(set(offsets.values())) > 1 else None


def counted_offset(run: Run, baseline: Run, options: Options) -> int:
    """Return which of the baseline's steps a run's step 0 is, by what their frameworks counted.

    A run of version 1 did not record the count, and may have been resumed all the same.
    """
    if any(each.indexes[0].header.version < 2 for each in (run, baseline)):
        return 0

    def offset(of: Run) -> int:
        offsets, attempt = _offsets(of), chosen_attempt(of, options)
        return offsets.get(max(offsets, default=0) if attempt is None else attempt, 0)

    return offset(run) - offset(baseline)
