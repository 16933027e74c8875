"""Compares two runs, step by step."""

from __future__ import annotations

import functools
from dataclasses import replace

from easy_debug.analysis.commands.collector import without_collector
from easy_debug.analysis.engine.compare_rule import Comparison
from easy_debug.analysis.engine.pair_review import PairReview
from easy_debug.analysis.engine.replica_review import ReplicaReview
from easy_debug.analysis.executors import Mapper, mapper
from easy_debug.analysis.findings.charts import Charts
from easy_debug.analysis.findings.evidence import JobNumber, RestOnlyScaled, SettingsDiffer, Which
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.matching import environments
from easy_debug.analysis.matching.compared_run import ComparedRun, chosen_attempt
from easy_debug.analysis.matching.compared_steps import ComparedSteps
from easy_debug.analysis.matching.inferences import Inferences
from easy_debug.analysis.matching.pair import Pair, errors_of
from easy_debug.analysis.matching.partial_steps import PartialSteps
from easy_debug.analysis.matching.runs import Aligner
from easy_debug.analysis.matching.step_of_one_run import Side
from easy_debug.analysis.matching.step_offset import step_offset
from easy_debug.analysis.matching.unread_tokens import UnreadTokens
from easy_debug.analysis.matching.unused_weights import NEVER_USED, UnusedWeights, Weight
from easy_debug.analysis.measuring import common_factor
from easy_debug.analysis.measuring.measure_pair import run_task, settled_by_index
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding.recipes import How, Recipe
from easy_debug.analysis.timeline import completeness, endings
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.progress import progress
from easy_debug.base.selection import name_numbers, name_ranks, pack_numbers, selects
from easy_debug.base.text import count
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role
from easy_debug.store.runs.run import Run
from easy_debug.store.sources import is_remote
from easy_debug.tensors.difference import Difference

_OFF_THE_MEAN = (
    "it is off the mean of the ranks' values, as unequal weights would make it; see --tolerance and --exclude"
)
_REPEATS = "it sums up batches of which one side repeats sequences"


def _measure(pairs: list[Pair], run_tasks: Mapper) -> None:
    pairs = [pair for pair in pairs if not pair.left_out]
    settled = [[settled_by_index(task) for task in pair.tasks] for pair in pairs]
    open_tasks = [
        task for pair, results in zip(pairs, settled) for task, result in zip(pair.tasks, results) if not result
    ]
    measured = iter(run_tasks(run_task, open_tasks))
    for pair, results in zip(pairs, settled):
        pair.results = [result or next(measured) for result in results]


def _distrust_digests(pair: Pair, damaged: set[str]) -> None:
    """Drop what the index called equal, if a file of the pair is not what the index says."""
    files = (stored.file for task in pair.tasks for side in task.fits[0] for stored in side.leaves())
    if any(file and file.path in damaged for file in files):
        kept = [(task, r) for task, r in zip(pair.tasks, pair.results) if r.difference and r.difference.unequal]
        pair.tasks, pair.results = [task for task, _ in kept], [result for _, result in kept]


def _lies_among_parts(pair: Pair) -> bool:
    """A mean over the whole batch lies between the parts' means, but only their weights say where."""
    if not (pair.recipes and pair.results) or pair.role not in (Role.OUTPUT, Role.DUMP):
        return False
    means = [
        fit[0]
        for fit, (recipe, _) in zip(pair.tasks[0].fits, pair.recipes)
        if How.MEAN in (recipe.inner.how, recipe.outer.how)
    ]
    difference = pair.results[0].difference
    if not means or difference is None or difference.pair is None or difference.nonfinite:
        return False
    leaves = [stored.leaf for stored in means[0].leaves()]
    parts = [leaf.stats.mean if leaf.value is None else leaf.inline_value() for leaf in leaves]
    return None not in parts and min(parts) < difference.pair[1] < max(parts)  # type: ignore[type-var]


def _causes_first(pairs: list[Pair]) -> list[Pair]:
    """Clipping spreads one wrong gradient to all others, as a factor. Those then come after it."""
    places = [number for number, pair in enumerate(pairs) if pair.role is Role.GRAD]
    sizes = {}
    for number in places:
        for task, result in zip(pairs[number].tasks[:1], pairs[number].results):
            if result.difference is not None:
                source = task.fits[result.fit][0]
                sizes[number] = common_factor.sizes_of(source, result.variants[0], result.difference)
    found = common_factor.find(sizes)
    if found is None:
        return pairs
    ordered = list(pairs)
    for place, number in zip(places, sorted(places, key=found.explained.__contains__)):
        ordered[place] = pairs[number]
        if number not in found.explained:
            pairs[number].evidence.append(RestOnlyScaled(len(found.explained), found.factor))
    return ordered


def _difference(pair: Pair) -> Difference | None:
    return pair.results[0].difference


def _describe_guesses(source: Recipe, baseline: Recipe) -> str:
    of_source, of_baseline = (
        ", then ".join(join.describe(what) for join, what in r.guesses) for r in (source, baseline)
    )
    return "; ".join(filter(None, (of_source, of_baseline and f"in the baseline, {of_baseline}")))


class _RunComparison:
    def __init__(self, source: Run, baseline: Run, noise: Run | None, options: Options):
        self.options = options
        self.outcome = Outcome(has_many_ranks=source.largest_world_size > 1, sides=(source.path, baseline.path))
        self.outcome.adapter_failure = completeness.adapter_failure(source, baseline)
        self.compared = ComparedSteps(source, baseline, options, self.outcome, may_fold=noise is None)
        self.steps, self.source, self.baseline = (
            self.compared.numbers,
            self.compared.source,
            self.compared.baseline,
        )
        self.outcome.charts = Charts(self.steps, source.largest_world_size)
        for run in filter(None, (source, baseline, noise)):
            completeness.report_lost_indexes(run, self.outcome)
        self.noise = None
        if noise:
            offset = step_offset(noise, baseline, replace(options, step_offset=None)).steps
            self.noise = ComparedRun(noise, self.steps, options, offset=offset)
        self.aligner, self.noise_aligner = Aligner(options), Aligner(options)
        self.comparison = Comparison(options, self.outcome, (self.source, self.baseline))
        self.comparison.job_numbers = {run.world_size: JobNumber.WORLD_SIZE for run in (source, baseline)}
        self.tally, self.review = self.comparison.tally, PairReview(self.comparison)
        self.partial = PartialSteps()
        self.replicas = ReplicaReview(self.comparison)
        self.unused, self.unread, self.inferences = UnusedWeights(), UnreadTokens(), Inferences(self.outcome)
        # The devices whose generators the models draw from.
        self.draws = {index.facts.draws for run in (source, baseline) for index in run.indexes} - {None}

    def _noise_errors(self, step: int, baseline: Side, run_tasks: Mapper) -> dict[tuple[Site, str], Difference]:
        if self.noise is None:
            return {}
        pairs = self.noise_aligner.pairs(step, self.noise.side(step), baseline)
        _measure(pairs, run_tasks)
        self.noise.files.settle(self.outcome, run_tasks)
        return errors_of(pairs)

    def step(self, step: int, run_tasks: Mapper) -> None:
        source, baseline = self.partial.narrowed(self.compared.sides(step), self.aligner.alike)
        was_alike = self.aligner.alike
        self.replicas.begin_step(step, (source, baseline))
        pairs = self.aligner.pairs(step, source, baseline)
        # Such a step does not show how the work is spread.
        self.aligner.alike &= was_alike or not self.partial.is_partial
        self.inferences.take(step, self.aligner.beyond)
        self.unread.start_step(step, (source, baseline))
        _measure(pairs, run_tasks)
        damaged = self.source.files.settle(self.outcome, run_tasks) | self.baseline.files.settle(
            self.outcome, run_tasks
        )
        noise = self._noise_errors(step, baseline, run_tasks)
        for side in (source, baseline):
            self.comparison.job_numbers.setdefault(side.topology.share_count, JobNumber.DATA_PARALLEL_SIZE)
            self.comparison.job_numbers.setdefault(side.topology.micro_batches, JobNumber.MICRO_BATCHES)
        self.comparison.is_alike = self.aligner.alike
        self.tally.judge.unlike = not self.aligner.alike
        self.partial.has_rounded |= not self.aligner.alike
        self.tally.judge.drift.is_unfollowed |= self.partial.is_partial and self.partial.has_rounded
        self.tally.judge.start_step(pairs)
        self._skip_forgotten_models(pairs)
        for pair in _causes_first(pairs):
            if damaged:
                _distrust_digests(pair, damaged)
                pair.damage = self._damage_of(pair)
            self._note_doubts(pair)
            had_differed = self.comparison.has_differed
            of_whole_batch = noise.get((pair.site._replace(micro=0), pair.leaf)) if noise else None
            self.review.take(pair, noise.get((pair.site, pair.leaf), of_whole_batch))
            if self.replicas.has_suspects:
                self.replicas.place(pair, self.review.order)
            if (
                pair.recipes
                and pair.results
                and pair.results[0].difference
                and not (pair.skipped or pair.left_out)
            ):
                self._keep_fit(pair, had_differed)
        self.review.end_step()

    def _damage_of(self, pair: Pair) -> str:
        names = [(stored.record.role, stored.record.name) for stored in (pair.stored, pair.counterpart) if stored]
        said = (run.files.damaged_names.get(name) for run in (self.source, self.baseline) for name in names)
        return next(filter(None, said), "")

    def _note_doubts(self, pair: Pair) -> None:
        """Mark a pair whose measured difference would prove nothing."""
        self.unread.doubt(pair)
        self.partial.doubt(pair)
        if pair.role is Role.RNG and not pair.trouble:
            pair.skipped = pair.skipped or self._why_generator_is_skipped(pair)
        if pair.leeway and pair.results and (difference := _difference(pair)):
            pair.uncertain = _REPEATS
            pair.left_out = _REPEATS if difference.error <= pair.leeway else ""
        elif not pair.sums_up_batch and _lies_among_parts(pair):
            pair.uncertain = _OFF_THE_MEAN
        is_payload = pair.role is Role.COLLECTIVE and pair.is_incidental
        if is_payload and self.source.offset:
            pair.left_out = pair.left_out or "a resumed job's metrics may start anew"
        if is_payload and (self.comparison.has_differed or self.outcome.inexact):
            pair.left_out = pair.left_out or "a metric may magnify the differences before it without limit"

    def _skip_forgotten_models(self, pairs: list[Pair]) -> None:
        idle = [pair for pair in pairs if pair.role is Role.PARAM and pair.is_incidental and pair.results]
        weights = (
            Weight(
                pair.stored.record,
                [side.leaf.signature for side in pair.tasks[0].fits[0]],
                functools.partial(_difference, pair),
            )
            for pair in idle
            if pair.stored
        )
        forgotten = self.unused.forgotten(weights)
        for pair in idle:
            if pair.stored and pair.stored.record.module in forgotten:
                pair.skipped = NEVER_USED

    def _why_generator_is_skipped(self, pair: Pair) -> str:
        if pair.leaf and (pair.lacking is not None or len(self.draws) > 1):
            return "the generators of different devices cannot be compared"
        if pair.leaf not in self.draws and any(r.difference and r.difference.unequal for r in pair.results):
            return "the generator's state differs, but the model draws nothing from it"
        return ""

    def _keep_fit(self, pair: Pair, had_differed: bool) -> None:
        recipes = self.aligner.fitter.remember(pair, pair.results[0].fit)
        guesses = [join for recipe in recipes for join, _ in recipe.guesses]
        # After a difference, the fit that leaves the least error says nothing.
        if not guesses or had_differed or pair.role.traits.extra:
            return
        self.tally.remark(f"inferred to be {_describe_guesses(*recipes)}", pair.place)
        if any(
            join.how is How.SUM for join in guesses
        ):  # A forgotten all-reduce looks the same, so it is never "identical".
            self.outcome.note_inexact(f"{pair.place}, taken for {_describe_guesses(*recipes)}")

    def _report_drift(self) -> None:
        since, unfollowed = self.tally.judge.drift.since, self.tally.unfollowed
        if unfollowed:
            first, worst = unfollowed[0], max(unfollowed, key=lambda each: each[1])
            shown = (
                f"{what} is off by {error:.2g} at step {step}"
                for step, error, what in dict.fromkeys([first, worst])
            )
            self.outcome.cannot_judge(
                f"{' and '.join(shown)}; at level auto nothing shows whether rounding took it so far. "
                "Record those steps at another level, or give a --tolerance."
            )
        if since is not None:
            judged = [
                step for step in self.steps if step < (min(since, unfollowed[0][0]) if unfollowed else since)
            ]
            rest = f"{name_numbers('step', judged)} could be judged" if judged else "no step could be judged whole"
            self.outcome.cannot_judge(
                f"from step {since} on, the runs have drifted so far apart that a fault could hide; {rest}"
            )

    def _report_health(self, noun: str, compared: ComparedRun, run: Run) -> None:
        outcome, options, read = self.outcome, self.options, run.only(compared.attempt)
        completeness.report_flaws(read, outcome, None if compared.offset else options.steps, compared.ranks)
        completeness.report_choices(read, outcome, compared.reader.repeated, noun)
        if options.attempt is None and chosen_attempt(run, options) is not None:
            outcome.warn(
                f"the {noun}'s attempts began at different steps; the newest is compared (--attempt picks one)"
            )
        ends = endings.unclean_ends(run, options.steps, compared.ranks, compared.attempt, compared.offset)
        # What a run for --noise lacks only makes the verdict stricter.
        fatal = [end for end in ends if not (end.is_open or end.is_avoided or compared is self.noise)]
        for end in (fatal or ends)[:2]:
            (outcome.cannot_judge if fatal else outcome.warn)(f"in the {noun}, {end.text}")

    def _report_absent_ranks(self, which: Which) -> None:
        own, other = ((self.source, self.baseline)[side] for side in (which, which.other))
        run = own.run
        absent = [rank for rank in run.absent_ranks if selects(self.options.ranks, rank)]
        lacked_by_both = set(other.run.absent_ranks) if other.run.world_size == run.world_size else set()
        if lost := (own.wanted(absent) | other.wanted(absent)) - lacked_by_both:
            remedy = "Merge in the folders of all hosts" if own.wanted(lost) else "Record them too"
            self.outcome.cannot_judge(
                f"the {which.noun} lacks {name_ranks(lost)} of {run.world_size}. "
                f"{remedy}, or pass --ranks {pack_numbers(run.ranks)} to compare only what is there."
            )
        elif absent:
            self.outcome.warn(
                f"the {which.noun} lacks {name_ranks(absent)} of {run.world_size}: absent, so not compared"
            )

    def _report_settings(self) -> None:
        changes = environments.between_runs(self.source.run, self.baseline.run)
        if changes.settings:
            self.outcome.warn(SettingsDiffer(changes.settings).describe())
            for finding in self.outcome.findings[:1]:
                finding.evidence.append(SettingsDiffer(changes.settings))
        if changes.environment:
            self.outcome.warn(SettingsDiffer(changes.environment).describe("environments"))
        if changes.command:
            self.outcome.notes.append(SettingsDiffer({"arguments": changes.command}).describe("the commands"))

    def finish(self, indexed: tuple[Run, Run]) -> Outcome:
        """`indexed` are the runs as they were opened, before any was read by its files."""
        outcome = self.outcome
        for which, compared in zip(Which, (self.source, self.baseline)):
            self._report_health(which.noun, compared, indexed[which])
            self._report_absent_ranks(which)
        if self.noise is not None:
            self._report_health("noise", self.noise, self.noise.run)
        completeness.mark_flaws(self.source.run, outcome.charts.map, self.source.offset)
        checks = self.replicas.conclude()
        self.review.conclude()
        outcome.checks += checks
        self.replicas.warn_of_baseline()
        self._report_drift()
        self._report_settings()
        for note in [*self.aligner.fitter.notes, *self.aligner.fitter.padded.notes(), *self.options.unmatched()]:
            outcome.warn(note)
        self.inferences.finish()
        outcome.notes += self.partial.notes()
        if self.compared.is_forward_only or self.aligner.fitter.padded.notes() or self.options.by_value:
            outcome.note_inexact("the start, as the runs do not hold the same values")
        self.tally.finish()
        if self.compared.shown:
            ranks, others = len(self.source.present), len(self.baseline.present)
            against = "" if ranks == others else f" against {others}"
            outcome.scope = f"on {count(ranks, 'rank')}{against}, {name_numbers('step', self.compared.shown)}"
        return outcome


def compare_runs(source: Run, baseline: Run, noise: Run | None, options: Options) -> Outcome:
    if noise is not None and noise.path == source.path:
        raise EasyDebugError(
            f"--noise {noise.path} is the source itself, which would excuse anything. Give a third run."
        )
    indexed = source, baseline
    if (source.location is None) != (baseline.location is None):
        # Names in an index are not file names, so the run that has one is read by its files too.
        source, baseline = (
            Run(run.path, None, options.allow_pickle) if run.location else run for run in (source, baseline)
        )
    comparison = _RunComparison(source, baseline, noise, options)
    is_far = any(is_remote(run.path) for run in (source, baseline))
    with mapper(options, is_far) as run_tasks, progress("comparing", len(comparison.steps), " steps") as advance:
        for step in comparison.steps:
            with without_collector():
                comparison.step(step, run_tasks)
            advance(1)
    outcome = comparison.finish(indexed)
    if source.path == baseline.path:
        outcome.warn(f"the source and the baseline are the same run, {source.path}")
    return outcome
