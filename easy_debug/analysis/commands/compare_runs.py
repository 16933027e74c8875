"""Compares two runs, step by step."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from easy_debug.analysis.commands.tally import Tally
from easy_debug.analysis.findings.charts import Charts
from easy_debug.analysis.findings.finding import Outcome
from easy_debug.analysis.matching.pair import Pair, errors_of
from easy_debug.analysis.matching.runs import Aligner
from easy_debug.analysis.matching.side import Side
from easy_debug.analysis.measuring.executors import Mapper, mapper
from easy_debug.analysis.measuring.tasks import Result, run_task, settled_by_index
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline import completeness as health
from easy_debug.analysis.timeline.order import keyed
from easy_debug.analysis.timeline.topology import watcher_facts
from easy_debug.base.progress import progress
from easy_debug.base.selection import name_numbers, name_ranks, selects
from easy_debug.base.text import count
from easy_debug.store.runs.run import Run, StepReader
from easy_debug.store.sources import is_remote
from easy_debug.tensors.leaves import inline_value

_OFF_THE_MEAN = (
    "it is off the mean of the ranks' values, as unequal weights would make it; see --tolerance and --exclude"
)


class _Reading:
    """One run as the comparison goes through it."""

    def __init__(self, run: Run, steps: list[int], options: Options, renamed: bool = False):
        self.run, self._options, self._renamed = run, options, renamed
        # --ranks picks among many. A single process stays whole.
        ranks = options.ranks if run.world_size > 1 else None
        self.reader = StepReader(
            run, steps, ranks, options.attempt if any(i.attempt for i in run.indexes) else None
        )
        self.files = health.Files(run)
        self.stopped = health.stopped_at(run)
        self.present = {rank for rank in run.ranks if selects(ranks, rank)}
        self.first_step = min(run.steps, default=0)

    def side(self, step: int) -> Side:
        writers = list(self.reader.read(step))
        for index, lines in writers:
            self.files.take(index, lines)
        by_rank = keyed(writers, self._options.renamed if self._renamed and self._options.renames else str)
        cut_short = any(last <= step for last in self.stopped.values())
        return Side(by_rank, cut_short or len(self.present) < self.run.world_size, self.run.world_size)

    def may_have_lost(self, step: int, ranks: list[int], alike: bool) -> bool:
        """Whether damage, or a job that is still running or died, explains a record that is not there."""
        if self.run.unreadable:
            return True
        indexes = [index for index in self.run.indexes if not alike or index.rank in ranks]
        return any(health.is_damaged(index) or self.stopped.get(index.rank, step + 1) <= step for index in indexes)


def _measure(pairs: list[Pair], run_tasks: Mapper) -> None:
    settled = [[settled_by_index(task) for task in pair.tasks] for pair in pairs]
    open_tasks = [
        task for pair, results in zip(pairs, settled) for task, result in zip(pair.tasks, results) if not result
    ]
    measured: Iterator[Result] = iter(run_tasks(run_task, open_tasks))
    for pair, results in zip(pairs, settled):
        pair.results = [result or next(measured) for result in results]


def _settings(run: Run) -> dict[str, Any]:
    header = run.indexes[0].header
    return {**header.get("settings", {}), **{k: v for k, v in header.get("versions", {}).items() if k == "torch"}}


def _lies_among_parts(pair: Pair) -> bool:
    """A mean over the whole batch lies between the parts' means, but only their weights say where."""
    if not (pair.recipes and pair.tasks) or pair.phase not in ("output", "dump"):
        return False
    means = [
        fit for fit, (x, _) in zip(pair.tasks[0].fits, pair.recipes) if "mean" in (x.inner.kind, x.outer.kind)
    ]
    found = pair.results[0].difference
    if not means or found is None or found.pair is None or found.nonfinite:
        return False
    entries = [leaf.entry for leaf in means[0][0].leaves()]
    parts = [inline_value(entry) if "value" in entry else entry["stats"].get("mean") for entry in entries]
    return None not in parts and min(parts) < found.pair[1] < max(parts)


class _Comparison:
    def __init__(self, source: Run, baseline: Run, noise: Run | None, options: Options):
        self.options, self.outcome = options, Outcome()
        self.steps = [step for step in sorted({*source.steps, *baseline.steps}) if selects(options.steps, step)]
        self.sides = (_Reading(source, self.steps, options, renamed=True), _Reading(baseline, self.steps, options))
        self.noise = _Reading(noise, self.steps, options) if noise else None
        self.aligner, self.noise_aligner = Aligner(options), Aligner(options)
        self.tally = Tally(options, self.outcome, Charts(self.steps, source.world_size))
        self.tally.many_ranks = source.world_size > 1
        self.tally.known = {run.world_size: "the world size" for run in (baseline, source)}
        self.draws = {watcher_facts(index).get("draws") for run in (source, baseline) for index in run.indexes}
        self.skipped_start: list[Pair] = []
        self.skipped_count = 0

    def step(self, step: int, run_tasks: Mapper) -> None:
        source, baseline = (reading.side(step) for reading in self.sides)
        pairs = self.aligner.pairs(step, source, baseline)
        _measure(pairs, run_tasks)
        damaged = set().union(*(reading.files.settle(self.outcome, run_tasks) for reading in self.sides))
        noise: dict[Any, float] = {}
        if self.noise:
            noisy = self.noise_aligner.pairs(step, self.noise.side(step), baseline)
            _measure(noisy, run_tasks)
            self.noise.files.settle(self.outcome, run_tasks)
            noise = errors_of(noisy)
        for side in (source, baseline):
            self.tally.known.setdefault(side.topology.share_count, "the number of data-parallel ranks")
            self.tally.known.setdefault(side.topology.micros, "the number of micro-batches")
        self.tally.judge.unlike = not self.aligner.alike
        self.tally.judge.start_step(pairs)
        for pair in pairs:
            if damaged and any(
                leaf.file and leaf.file.path in damaged
                for t in pair.tasks
                for side in t.fits[0]
                for leaf in side.leaves()
            ):
                kept = [(t, r) for t, r in zip(pair.tasks, pair.results) if r.difference and r.difference.unequal]
                pair.tasks, pair.results = [t for t, _ in kept], [r for _, r in kept]
            self._take(pair, noise.get((pair.key, pair.leaf), noise.get((pair.key._replace(micro=0), pair.leaf))))

    def _take(self, pair: Pair, noise: float | None) -> None:
        tally = self.tally
        if pair.skipped:
            tally.remark(pair.skipped, pair.place)
        elif pair.trouble:
            tally.remark(pair.trouble, pair.place, unjudged=True)
        elif pair.phase == "rng" and pair.leaf and (pair.lacking is not None or len(self.draws - {None}) > 1):
            tally.remark("the generators of different devices cannot be compared", pair.place)
        elif pair.lacking is not None:
            self._missing(pair)
        elif pair.shapes:
            tally.mismatch(pair)
        elif (
            pair.phase == "rng"
            and pair.leaf not in self.draws
            and any(r.difference and r.difference.unequal for r in pair.results)
        ):
            tally.remark("the generator's state differs, but the model draws nothing from it", pair.place)
        else:
            between = _lies_among_parts(pair)
            pair.uncertain = _OFF_THE_MEAN if between else pair.uncertain
            tally.take(pair, noise)
            if pair.recipes and pair.results and pair.results[0].difference:
                inferred = self.aligner.fitter.remember(pair, pair.results[0].fit)
                if inferred and (tally.first_value is None or tally.first_value is pair):
                    tally.remark(f"inferred to be {inferred}", pair.place)
                    if "sum of" in inferred:  # A forgotten all-reduce looks the same, so it is never "identical".
                        self.outcome.inexact = self.outcome.inexact or f"{pair.place}, taken for {inferred}"

    def _missing(self, pair: Pair) -> None:
        assert pair.lacking is not None and pair.step is not None
        lacking = self.sides[pair.lacking]
        if pair.is_zero and pair.phase in ("grad", "grad_output"):
            self.tally.remark("zero on one side, and no gradient on the other", pair.place)
        elif not self.aligner.alike and pair.phase == "optimizer":
            self.tally.remark("the optimizers have different groups", pair.place)
        elif lacking.may_have_lost(pair.step, pair.ranks, self.aligner.alike):
            self.tally.remark(
                f"not judged: {lacking.run.path} stops before it, or is damaged",
                f"step {pair.step}",
                unjudged=True,
            )
        elif not self.aligner.alike and len(lacking.present) < lacking.run.world_size:
            self.tally.remark("not judged: ranks that may hold it are absent", pair.place, unjudged=True)
        elif pair.step < lacking.first_step:
            # Most likely a resumed job. What goes wrong after that is the news.
            self.skipped_count += 1
            self.skipped_start += [pair] * (len(self.skipped_start) < 100)
        else:
            self.tally.missing(pair, self._hint(pair, lacking))

    def _hint(self, pair: Pair, lacking: _Reading) -> str:
        if self.aligner.alike and not set(pair.ranks) & lacking.present:
            return f"{lacking.run.path} has nothing of {name_ranks(pair.ranks)}"
        filters = lacking.run.indexes[0].header.get("filters", {})
        said = [f"EASY_DUMP_{name.upper()}={text} (pass --{name} too)" for name, text in filters.items()]
        return f"the other was recorded with {', '.join(said)}" if said else ""

    def finish(self) -> Outcome:
        outcome, tally = self.outcome, self.tally
        for pair in self.skipped_start:
            start = self.sides[pair.lacking or 0].first_step
            tally.missing(pair, f"the other starts at step {start} (--steps {start}- compares the rest)")
        outcome.total_findings += self.skipped_count - len(self.skipped_start)
        if tally.judge.drifted:
            judged = [step for step in self.steps if step < (tally.judge.drifted_at or 0)]
            outcome.cannot_judge(
                f"from step {tally.judge.drifted_at} on, the runs have drifted so far apart that a fault could hide; "
                + (
                    f"{name_numbers('step', judged)} could be judged"
                    if judged
                    else "no step could be judged whole"
                )
            )
        runs = [reading.run for reading in self.sides]
        for role, reading in zip(("source", "baseline", "noise"), filter(None, (*self.sides, self.noise))):
            run = reading.run
            outcome.notes += health.describe_choice(run, role)
            health.report_index_damage(run, outcome)
            for line in health.describe_attempts(run, reading.reader.repeated):
                outcome.warn(line)
            if absent := [rank for rank in run.absent_ranks if selects(self.options.ranks, rank)]:
                outcome.warn(f"the {role} lacks {name_ranks(absent)} of {run.world_size}: absent, so not compared")
            for line in health.unclean_ends(run, self.options.ranks)[:2]:
                outcome.warn(f"in the {role}, {line}")
        a, b = map(_settings, runs)
        if changed := [f"{key} {a[key]} against {b[key]}" for key in a if key in b and a[key] != b[key]]:
            text = f"settings differ: {', '.join(changed)}"
            outcome.warn(text)
            for finding in outcome.findings[:1]:
                finding.details.append(text)
        for note in [*self.aligner.fitter.notes, *self.options.unmatched()]:
            outcome.warn(note)
        tally.finish()
        ranks = [len(reading.present) for reading in self.sides]
        on = count(ranks[0], "rank") + ("" if ranks[0] == ranks[1] else f" against {ranks[1]}")
        outcome.scope = f"on {on}, {name_numbers('step', self.steps)}" if self.steps else ""
        return outcome


def compare_runs(source: Run, baseline: Run, noise: Run | None, options: Options) -> Outcome:
    if (source.location is None) != (baseline.location is None):
        # Names in an index are not file names, so the run that has one is read by its files too.
        source, baseline = (
            Run(run.path, None, options.allow_pickle) if run.location else run for run in (source, baseline)
        )
    comparison = _Comparison(source, baseline, noise, options)
    remote = any(is_remote(run.path) for run in (source, baseline))
    with mapper(options, remote) as run_tasks, progress("comparing", len(comparison.steps), " steps") as advance:
        for step in comparison.steps:
            comparison.step(step, run_tasks)
            advance(1)
    outcome = comparison.finish()
    if source.path == baseline.path:
        outcome.warn(f"the source and the baseline are the same run, {source.path}")
    return outcome
