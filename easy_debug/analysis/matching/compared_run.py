"""One run as a comparison goes through it."""

from __future__ import annotations

import math
from collections.abc import Collection

from easy_debug.analysis.matching.step_of_one_run import Side
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline import completeness
from easy_debug.analysis.timeline.file_integrity import FileIntegrity
from easy_debug.analysis.timeline.order import by_site
from easy_debug.base.selection import selects
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.step_reader import StepReader


class ComparedRun:
    def __init__(self, run: Run, steps: list[int], options: Options, is_renamed: bool = False):
        self.run = run
        self._rename = options.renamed if is_renamed and options.renames else str
        # --ranks picks among many. A single process stays whole.
        self.ranks = options.ranks if run.world_size > 1 else None
        was_restarted = any(index.attempt for index in run.indexes)
        self.reader = StepReader(run, steps, self.ranks, options.attempt if was_restarted else None)
        self.files = FileIntegrity(run)
        self.present = {rank for rank in run.ranks if selects(self.ranks, rank)}
        self.first_step = min(run.steps, default=0)
        self._stopped = completeness.stopped_at(run)

    @property
    def lacks_ranks(self) -> bool:
        return len(self.present) < self.run.world_size

    def side(self, step: int) -> Side:
        writers = list(self.reader.read(step))
        for index, records in writers:
            self.files.take(index, records)
        is_cut_short = any(last <= step for last in self._stopped.values())
        return Side(by_site(writers, self._rename), is_cut_short or self.lacks_ranks, self.run.world_size)

    def may_have_lost(self, step: int, ranks: Collection[int] | None) -> bool:
        """Whether damage, or a job that is still running or died, explains a record that these ranks, or all, lack."""
        indexes = [index for index in self.run.indexes if ranks is None or index.rank in ranks]
        is_cut_short = any(self._stopped.get(index.rank, math.inf) <= step for index in indexes)
        return bool(self.run.unreadable) or is_cut_short or any(index.is_damaged for index in indexes)
