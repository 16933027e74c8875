"""Rules that look at one run, and what they are shown."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, TypeVar

from easy_debug.analysis.engine.rule import Rule
from easy_debug.analysis.findings.finding import Cause, Finding
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.findings.position import Moment, Position
from easy_debug.analysis.findings.rank_and_ignore import Ranking
from easy_debug.analysis.laws.process_step import ProcessStep
from easy_debug.analysis.matching.collectives import Collectives, Meeting
from easy_debug.analysis.matching.ranks import MatchedRanks
from easy_debug.analysis.matching.reread_records import Spot, Witnesses
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline import stand_ins
from easy_debug.analysis.timeline.order import ByRank, StepOrder, by_site
from easy_debug.base.selection import Selection, selects, unpack_numbers
from easy_debug.schema.collectives import Call
from easy_debug.schema.events import SkippedStep
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record, Site
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.step_reader import StepReader
from easy_debug.store.runs.stored_record import StoredRecord


class Study(Protocol):
    """What several laws need worked out of each step."""

    def take(self, process: ProcessStep) -> None: ...

    def end_step(self) -> None: ...


SomeStudy = TypeVar("SomeStudy", bound=Study)


class Check:
    """One run that is being checked."""

    def __init__(self, run: Run, options: Options, outcome: Outcome):
        self.run, self.options, self.outcome = run, options, outcome
        self.ranking = Ranking(options, outcome)
        self.witnesses = Witnesses(run, options)
        self.ranks = {rank for rank in run.ranks if selects(options.ranks, rank)}
        self.stages = {index.rank: index.facts.stage or 0 for index in run.indexes}
        # The roles of which the filters have let any record through.
        self.roles: set[Role] = set()
        # The names of which the filters have let any leaf through.
        self._admitted: set[str] = set()
        # In the order in which they are shown a step.
        self.studies: dict[object, Study] = {}

    def study(self, kind: Callable[..., SomeStudy], *others: Callable[..., Study]) -> SomeStudy:
        """Return the one of this kind that all rules share. It is made of the run, the options and `others`."""
        if kind not in self.studies:
            self.studies[kind] = kind(self.run, self.options, *map(self.study, others))
        return self.studies[kind]  # type: ignore[return-value]

    def select(self, records: list[Record]) -> list[Record]:
        selected = self.options.select(records)
        self.roles.update([record.role for record in selected])
        if self.options.filters_names:
            self._admitted.update(record.name for record in selected)
        return selected

    def admits(self, finding: Finding) -> bool:
        """Whether the filters let a finding through. Those that come from the log have not met them before."""
        options, name = self.options, finding.site.name
        is_named = options.wants(name, finding.leaf) or (not finding.leaf and name in self._admitted)
        is_on_rank = any(selects(options.ranks, rank) for rank in (*finding.ranks, *finding.members))
        return is_named and is_on_rank and selects(options.steps, finding.position.step)

    def admits_meeting(self, meeting: Meeting) -> bool:
        (call, _), options = next(iter(meeting.variants.values())), self.options
        is_on_rank = options.ranks is None or not self.ranks.isdisjoint(meeting.members)
        return is_on_rank and selects(options.steps, call.step) and options.wants(call.op)

    @functools.cached_property
    def skipped(self) -> set[int]:
        """The steps whose update a loss scaler skipped."""
        return {event.step for index in self.run.indexes for event in index.events(SkippedStep)}

    @functools.cached_property
    def collectives(self) -> Collectives:
        """The logs of all ranks, whatever the filters: who waits for whom cannot be told from some of them."""
        return Collectives(self.run.newest(self.options.attempt).values())


@dataclass
class Step:
    """One step, after all ranks' records of it have been taken."""

    check: Check
    number: int
    order: StepOrder = field(default_factory=StepOrder)
    matched: MatchedRanks = field(default_factory=MatchedRanks)
    # By a role and a name, why equal digests prove nothing of it.
    doubts: dict[tuple[Role, str], str] = field(default_factory=dict)

    def position_of(self, stored: StoredRecord) -> Position:
        return Position.at(self.number, self.order.of_record(stored))

    def position_at(self, spot: Spot, rank: int) -> Position:
        return Position.at(self.number, self.order.of_call(self.check.stages[rank], spot.name, spot.call_on(rank)))

    def read(self, ranks: set[int]) -> ByRank:
        """Read these ranks' records again, of all roles and names."""
        reader = StepReader(self.check.run, [self.number], Selection.of(ranks), self.check.options.attempt)
        writers = reader.read_with_updates(self.number)
        return by_site((index, stand_ins.in_place_of_norms(index, records)) for index, records in writers)


class CheckRule(Rule):
    """It sees each step once, one process at a time, and should keep little: a run may have thousands of ranks."""

    # Whether `compare --across-ranks` asks it too.
    across_ranks: ClassVar[bool] = False
    # Whether `compare` asks it too, of each run's declared replicas.
    in_compared_runs: ClassVar[bool] = False

    def __init__(self, check: Check):
        super().__init__(check.options, check.outcome, check.ranking)
        self.check = check

    def take(self, index: Index, records: list[Record]) -> None:
        """Called with one process's records of a step, of the rule's roles, as far as the filters admit them."""

    def visit(self, step: Step) -> None:
        """Called when all of a step has been taken."""

    def report(self, finding: Finding, times: int = 1) -> bool:
        if self.check.admits(finding):
            return super().report(finding, times)
        self.outcome.filtered[self.code] += times
        return False

    def suspect(self, finding: Finding) -> bool:
        """Report what may be meant. Return False if it is silenced."""
        is_misled = self.needs_adapters and self.outcome.adapter_failure
        return self.check.admits(finding) and not is_misled and self.ranking.suspect(finding)

    def can_apply(self) -> bool:
        return self.check.run.world_size > 1 or not (self.across_ranks or self.roles == {Role.COLLECTIVE})

    def why_skipped(self) -> str | None:
        check = self.check
        if self.across_ranks and len(check.ranks) < 2:
            return "there is one rank only"
        # A rule on collectives that takes no records reads their log.
        is_logged = self.roles == {Role.COLLECTIVE} and type(self).take is CheckRule.take
        if is_logged and not check.collectives.meetings:
            return "no collective was logged"
        if not is_logged and self.roles.isdisjoint(check.roles):
            return "nothing that it looks at was recorded"
        return super().why_skipped()

    def _finding(self, position: Position, site: Site, leaf: str, ranks: list[int]) -> Finding:
        assert self.kind is not None
        return Finding(self.code, self.kind, position, site, leaf, position.step, sorted(ranks))

    def finding_in(self, step: Step, stored: StoredRecord, leaf: Leaf, ranks: list[int]) -> Finding:
        """Return a finding on one leaf of a record."""
        record = stored.record
        finding = self._finding(step.position_of(stored), Site(record.role, record.name), leaf.path, ranks)
        finding.source, finding.source_text, finding.type_name = (
            record.source,
            stored.source_text,
            stored.type_name(leaf),
        )
        return finding

    def finding_at(self, position: Position, spot: Spot, ranks: list[int]) -> Finding:
        """Return a finding on a leaf that was matched across ranks."""
        finding = self._finding(position, spot.site, spot.leaf, ranks)
        finding.source = spot.source
        return finding

    def finding_on_call(
        self,
        call: Call,
        ranks: list[int],
        cause: Cause,
        source: str | None = None,
        moment: Moment = Moment.AFTER_RECORDS,
    ) -> Finding:
        """Return a finding on a logged collective."""
        finding = self._finding(Position.at(call.step, moment=moment), Site(Role.COLLECTIVE, call.op), "", ranks)
        finding.cause, finding.source = cause, source or call.source
        finding.members = unpack_numbers(call.members)
        finding.source_text = self.check.collectives.source_text(finding.source)
        return finding
