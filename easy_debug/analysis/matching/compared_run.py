"""One run as a comparison goes through it."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection

from easy_debug.analysis.matching.step_of_one_run import Side
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline import completeness
from easy_debug.analysis.timeline.file_integrity import FileIntegrity
from easy_debug.analysis.timeline.order import by_site
from easy_debug.base.selection import selects
from easy_debug.schema.events import ModelFacts, OptimizerFacts, SkippedStep
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.step_reader import StepReader


class ComparedRun:
    def __init__(self, run: Run, steps: list[int], options: Options, is_renamed: bool = False, offset: int = 0):
        """All steps here are the baseline's, which are `offset` above this run's own."""
        self.run, self.offset = run, offset
        self.facts = functools.reduce(ModelFacts.updated, (index.facts for index in run.indexes))
        self._optimizers = {event.type for index in run.indexes for event in index.events(OptimizerFacts)}
        self.skipped = {event.step + offset for index in run.indexes for event in index.events(SkippedStep)}
        self._rename = options.renamed if is_renamed and options.renames else str
        # --ranks picks among many. A single process stays whole.
        self.ranks = options.ranks if run.world_size > 1 else None
        self.reader = StepReader(run, [step - offset for step in steps], self.ranks, chosen_attempt(run, options))
        self.files = FileIntegrity(run)
        self.present = {rank for rank in run.ranks if selects(self.ranks, rank)}
        self.first_step = min(run.steps, default=0) + offset
        self._stopped = {rank: step + offset for rank, step in completeness.stopped_at(run).items()}

    @property
    def lacks_ranks(self) -> bool:
        return len(self.present) < self.run.world_size

    def side(self, step: int) -> Side:
        writers = list(self.reader.read(step - self.offset))
        for index, records in writers:
            self.files.take(index, records)
        is_cut_short = any(last <= step for last in self._stopped.values())
        return Side(
            by_site(writers, self._rename),
            is_cut_short or self.lacks_ranks,
            self.run.world_size,
            self.facts,
            self._optimizers,
            step in self.skipped,
        )

    def may_have_lost(self, step: int, ranks: Collection[int] | None) -> bool:
        """Whether damage, or a job that is still running or died, explains a record that these ranks, or all, lack."""
        indexes = [index for index in self.run.indexes if ranks is None or index.rank in ranks]
        is_cut_short = any(self._stopped.get(index.rank, math.inf) <= step for index in indexes)
        return bool(self.run.unreadable) or is_cut_short or any(index.is_damaged for index in indexes)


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
