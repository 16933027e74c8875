"""`check`, which asks every rule for one run, and `compare --across-ranks`, which asks some."""

from __future__ import annotations

from collections.abc import Callable

from easy_debug.analysis.commands.collector import without_collector
from easy_debug.analysis.engine import registry
from easy_debug.analysis.engine.check_rule import Check, CheckRule, Step
from easy_debug.analysis.engine.law_rule import LawRule
from easy_debug.analysis.engine.rule import ANY_ROLE
from easy_debug.analysis.executors import Mapper, mapper
from easy_debug.analysis.findings.charts import Charts
from easy_debug.analysis.findings.finding import Kind
from easy_debug.analysis.findings.outcome import Outcome, Verdict
from easy_debug.analysis.findings.training import Factor
from easy_debug.analysis.findings.values import State
from easy_debug.analysis.laws.audit import Audit
from easy_debug.analysis.laws.course_keeper import CourseKeeper
from easy_debug.analysis.laws.ledger import Ledger
from easy_debug.analysis.laws.process_step import ProcessStep
from easy_debug.analysis.matching import environments
from easy_debug.analysis.matching.last_calls import last_calls
from easy_debug.analysis.matching.ranks import RankMatcher
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline import completeness, endings, stand_ins
from easy_debug.analysis.timeline.coverage import Coverage
from easy_debug.analysis.timeline.emptiness import Emptiness
from easy_debug.analysis.timeline.file_integrity import FileIntegrity
from easy_debug.analysis.timeline.kept_step import kept_steps, verify_command, why_not_replayable
from easy_debug.base.progress import progress
from easy_debug.base.selection import Selection, name_numbers, name_ranks, selects
from easy_debug.base.text import count, some
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role, place
from easy_debug.store.runs import lost_files
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.locate import local_names
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.step_reader import StepReader
from easy_debug.store.sources import is_remote


class _Examination:
    def __init__(self, run: Run, options: Options, everything: bool, is_asked: Callable[[type[CheckRule]], bool]):
        self.run, self.options, self.everything = run, options, everything
        self.steps = [step for step in run.steps_with_extras if selects(options.steps, step)]
        charts = Charts(self.steps, max(run.world_size, run.ranks[-1] + 1))
        self.outcome = Outcome(has_many_ranks=run.largest_world_size > 1, is_check=everything, charts=charts)
        self.outcome.sides = (run.path,)
        self.outcome.adapter_failure = completeness.adapter_failure(run)
        completeness.report_lost_indexes(run, self.outcome)
        self.check = Check(run, options, self.outcome)
        self.reader = StepReader(run, self.steps, options.ranks, options.attempt)
        self.emptiness, self.coverage = Emptiness(), Coverage()
        self.files = FileIntegrity(run, every_byte=everything)
        is_data_only = all(index.facts.data_only for index in run.newest().values())
        self.matcher = RankMatcher(self.check.ranks, options, self.check.witnesses, is_data_only)
        self.rules = [
            rule(self.check)
            for rule in registry.all_rules().values()
            if issubclass(rule, CheckRule) and is_asked(rule)
        ]
        self.takers = [rule for rule in self.rules if type(rule).take is not CheckRule.take]
        self.laws = [rule for rule in self.rules if isinstance(rule, LawRule)]
        self._last_steps: dict[Index, int] = {}
        self.keeper = CourseKeeper(self.steps, self.check.study(Audit)) if everything else None
        charts.course = self.keeper.course if self.keeper else None

    def _show_laws(self, index: Index, number: int, records: list[Record]) -> None:
        if not self.laws or index.worker is not None:
            return
        process = ProcessStep(index, number, records, follows=self._last_steps.get(index) == number - 1)
        self._last_steps[index] = number
        for study in self.check.studies.values():
            study.take(process)
        for law in self.laws:
            law.observe(process)
        if self.keeper:
            self.keeper.take(process, records)

    def step(self, number: int, run_tasks: Mapper) -> None:
        step = Step(self.check, number)
        gaps: dict[tuple[str, str | None], set[int]] = {}
        for index, records in self.reader.read_with_updates(number):
            self._show_laws(index, number, records)
            self.coverage.take(index, number, records)
            records = stand_ins.in_place_of_norms(index, records)
            self.files.take(index, records)
            step.order.take(index, records)
            records = self.check.select(records)
            for record in (each for each in records if each.gap) if self.everything else ():
                gaps.setdefault((place(record.role, record.name), record.gap), set()).add(index.rank)
            if not self.emptiness.has_values:
                self.emptiness.take(leaf for record in records for leaf in record.leaves)
            self.matcher.take(
                index, [each for each in records if not each.stands_in] if index.facts.auto else records
            )
            for rule in self.takers:
                roles = rule.roles
                rule.take(index, records if roles is ANY_ROLE else [r for r in records if r.role in roles])
        self.files.settle(self.outcome, run_tasks)
        step.doubts = self.files.damaged_names
        self.outcome.charts.map.mark(number, self.files.damaged_ranks, State.UNJUDGED)
        step.matched = self.matcher.end_step(number, self.run.attempt_at(number).ranks)
        self.outcome.charts.map.mark(number, step.order.ranks, State.SOUND)
        self.outcome.compared += len(step.matched.groups)
        self._report_gaps(step, gaps)
        for study in self.check.studies.values():
            study.end_step()
        if self.keeper:
            self.keeper.end_step()
        for rule in self.rules:
            rule.visit(step)
        if self.laws:
            # They hold all records of the step, which take far longer to free once they have left the CPU's cache.
            self.check.study(Ledger).updates.clear()

    def _report_gaps(self, step: Step, gaps: dict[tuple[str, str | None], set[int]]) -> None:
        for spot, ranks, cause in step.matched.gaps:
            gaps.setdefault((spot.place, cause), set()).update(ranks)
        for (what, why), lacking in gaps.items():
            self.outcome.cannot_judge(f"{what} was not recorded on {name_ranks(lacking)}: {why}")
            self.outcome.charts.map.mark(step.number, lacking, State.UNJUDGED)

    def _report_absent_ranks(self) -> None:
        run, ranks = self.run, self.options.ranks
        absent = [rank for rank in run.absent_ranks if selects(ranks, rank)]
        meant_for = [Selection.of(text) for text in self.matcher.meant_for or [None]]
        expected = completeness.was_to_record(run, absent)
        if lost := [rank for rank in expected if any(selects(chosen, rank) for chosen in meant_for)]:
            verb = "is" if len(lost) == 1 else "are"
            self.outcome.cannot_judge(
                f"{name_ranks(lost)} of {run.world_size} {verb} absent. Merge in the folders of all hosts."
            )
        elif absent:
            self.outcome.warn(f"{name_ranks(absent)} of {run.world_size}: absent, as the run's own filter asked")

    def _report_ends(self, ends: list[endings.UncleanEnd]) -> None:
        for end in ends:
            rules_out_pass = self.everything if end.is_open else not end.is_avoided
            (self.outcome.cannot_judge if rules_out_pass else self.outcome.warn)(end.text)

    def _report_filters(self) -> None:
        run, options = self.run, self.options
        steps = run.steps_with_extras
        if self.everything and not self.steps:  # The log has the steps that were not recorded, too.
            logged = (call.step for meeting in self.check.collectives.meetings for call in meeting.calls.values())
            steps = sorted({*steps, *logged})
        no_rank = completeness.why_no_rank_matches(run, options.ranks)
        if message := no_rank or completeness.why_no_step_matches(steps, options.steps):
            self.outcome.cannot_judge(message)

    def _report_lost_index(self) -> None:
        if self.run.location is None and any(map(lost_files.is_ours, local_names(self.run.path))):
            self.outcome.cannot_judge(
                f"{self.run.path} has dumps but no index, so nothing shows that it is whole. Copy or merge it again."
            )

    def _report_collectives(self) -> None:
        collectives, outcome = self.check.collectives, self.outcome
        for message in collectives.damage:
            outcome.cannot_judge(message)
        outcome.compared += sum(
            len(meeting.calls) > 1 for meeting in filter(self.check.admits_meeting, collectives.meetings)
        )
        if first := next((finding for finding in outcome.findings if finding.kind is Kind.COLLECTIVE), None):
            outcome.charts.last_calls = last_calls(collectives, first)

    def _report_kept_step(self) -> None:
        """The finding on it has the command, but an earlier one may stand in its way."""
        said = [each.step for each in self.outcome.findings[:1] if each.kind is Kind.NONFINITE]
        for step in kept_steps(self.run)[:1]:
            if step in self.steps and (reason := why_not_replayable(self.run, step)):
                self.outcome.notes.append(f"step {step} cannot be replayed: {reason}")
            elif step not in said and step in self.steps:
                self.outcome.notes.append(
                    f"step {step} was not finite; replay it: {verify_command(self.run, step)}"
                )

    def _point_to_verify(self) -> None:
        """Ranks that all compute a wrong module keep every law, so a pass must not end the search."""
        is_pass = self.everything and self.outcome.verdict in (Verdict.IDENTICAL, Verdict.CLOSE)
        if is_pass and self.outcome.has_many_ranks and Role.OUTPUT in self.check.roles:
            self.outcome.notes.append(
                "whether each module computes what it does in one process is for `easy-debug verify RUN SCRIPT` to say"
            )

    def finish(self) -> Outcome:
        run, options, outcome = self.run, self.options, self.outcome
        if sharded := self.matcher.undeclared.sharded:
            outcome.warn(
                f"{some(sharded, 2)}: taken for shards, as they differ across ranks from the first step on; "
                "watch(layouts=...) or --layout says otherwise"
            )
        self._report_filters()
        # A cause goes before what the rules say of its effects.
        completeness.report_flaws(run, outcome, options.steps, options.ranks)
        completeness.mark_flaws(run, outcome.charts.map)
        ends = endings.unclean_ends(run, options.steps, options.ranks, options.attempt)
        self._report_ends([end for end in ends if end.has_failed])
        registry.conclude(self.rules, self.check.ranking, outcome)
        if self.everything:
            self._report_lost_index()
            ledger = self.check.study(Ledger)
            outcome.gradient_factor = [Factor(*end) for end in ledger.factor.ends()]
            outcome.updates_with_factor = ledger.factor.count, ledger.judged_updates
            self._report_collectives()
            self._report_kept_step()
        registry.report_filters(options, outcome)
        self.emptiness.report(outcome)
        outcome.notes += self.coverage.notes()
        completeness.report_choices(run, outcome, self.reader.repeated)
        for line in [*options.unmatched(), *environments.across_ranks(run, self.check.ranks)]:
            outcome.warn(line)
        self._report_absent_ranks()
        self._report_ends(ends)
        if self.everything and not outcome.compared:
            # One process has no replicas, but its values were verified and searched for NaNs.
            outcome.compared = outcome.inspected
        elif not outcome.compared and run.world_size == 1:
            outcome.notes.append("this run has one rank only")
        self._point_to_verify()
        shown = sorted(set(self.steps).intersection(run.steps))
        steps = f", {name_numbers('step', shown)}" if shown else ""
        outcome.scope = f"on {count(len(self.check.ranks), 'rank')}{steps}"
        return outcome


def check_run(run: Run, options: Options, everything: bool) -> Outcome:
    return _examine(run, options, everything, lambda rule: everything or rule.across_ranks)


def check_laws_beside_verify(run: Run, options: Options) -> Outcome:
    return _examine(run, options, False, lambda rule: issubclass(rule, LawRule) and rule.beside_verify)


def _examine(run: Run, options: Options, everything: bool, is_asked: Callable[[type[CheckRule]], bool]) -> Outcome:
    registry.refuse_unknown_codes(options)
    examination = _Examination(run.only(options.attempt), options, everything, is_asked)
    with mapper(options, is_remote(run.path)) as run_tasks, without_collector():
        with progress("checking", len(examination.steps), " steps") as advance:
            for step in examination.steps:
                examination.step(step, run_tasks)
                advance(1)
        return examination.finish()
