from __future__ import annotations

from collections.abc import Hashable, Set
from dataclasses import dataclass, field

from easy_debug.analysis.engine.check_rule import Check, CheckRule, Step
from easy_debug.analysis.engine.compare_rule import CAUSES
from easy_debug.analysis.findings.evidence import OthersHaveIt
from easy_debug.analysis.findings.finding import Kind
from easy_debug.analysis.findings.position import Position, Tier
from easy_debug.analysis.findings.values import State
from easy_debug.analysis.matching.reread_records import Spot
from easy_debug.analysis.timeline import endings
from easy_debug.base.selection import name_ranks
from easy_debug.base.text import some
from easy_debug.schema.events import ModelFacts, OptimizerFacts
from easy_debug.schema.roles import REPLICATED_ROLES, Role


@dataclass
class _Absence:
    """The first time that these ranks lacked something, and how often they did."""

    spot: Spot
    position: Position
    ranks: set[int]
    what: Hashable
    has_stopped: bool
    present: list[int]
    replicas: Set[int]
    times: int = 0
    # For the page, a step of each of its columns in which they lacked it.
    steps: dict[int | None, int] = field(default_factory=dict)


class MissingOnRank(CheckRule):
    code = "missing-on-rank"
    kind = Kind.MISSING
    roles = REPLICATED_ROLES
    across_ranks = in_compared_runs = needs_adapters = True
    summary = (
        "A rank lacks a record that others have, and that it makes at other times; or a replica lacks a gradient."
    )
    causes = (
        "A branch that depends on the rank's own data, such as skipping a bad batch, a rank with fewer batches, "
        "or a gradient that one rank set to None."
    )
    ignore_if = "Ranks are meant to record it at different times. Passing ranks= to easy_dump says which."
    follows_from = ("replica-mismatch", "duplicate-value", "missing-on-rank", *CAUSES)
    finishes_after = ("crossed-collectives", "collective-mismatch", "hang", "unreceived-send", "rank-failed")

    def __init__(self, check: Check):
        super().__init__(check)
        self._stops = endings.Stops(check.run)
        self._processes = {rank: index for each in check.run.attempts for rank, index in each.processes.items()}
        self._is_watched = any(index.events(ModelFacts) for index in self._processes.values())
        # The ranks that ever record each thing. Most things have the same ones, and share the set.
        self._recorders: dict[Hashable, frozenset[int]] = {}
        self._shared: dict[frozenset[int], frozenset[int]] = {}
        self._absences: dict[Hashable, _Absence] = {}

    def visit(self, step: Step) -> None:
        stopped = self._stops.by(step.number)
        for spot, is_leaf, present, lacking, replicas in step.matched.attendance:
            what = spot.name, spot.leaf, is_leaf
            if not (known := self._recorders.get(what, frozenset())).issuperset(present):
                recorders = known.union(present)
                self._recorders[what] = self._shared.setdefault(recorders, recorders)
            if lacking:
                has_stopped = not stopped.isdisjoint(lacking)
                key = what, frozenset(lacking), has_stopped
                if key not in self._absences:
                    position = step.position_at(spot, present[0])
                    self._absences[key] = _Absence(spot, position, lacking, what, has_stopped, present, replicas)
                self._absences[key].times += 1
                self._absences[key].steps.setdefault(self.outcome.charts.map.column_of(step.number), step.number)

    def finish(self) -> None:
        damaged = {index.rank for index in self.check.run.indexes if index.is_damaged}
        never: dict[str, dict[str, None]] = {}
        for absence in self._absences.values():
            recorders = self._recorders[absence.what]
            spot, ranks = absence.spot, sorted(absence.ranks & recorders)
            if len(ranks) < len(absence.ranks) and spot.role.traits.freeform:
                never.setdefault(name_ranks(self.check.ranks - recorders), {})[spot.place] = None
            if spot.role is Role.GRAD:
                # A parameter that one rank's batch does not use has none, unless replicas share their gradients.
                at_fault = [rank for rank in sorted(absence.replicas) if self._updates(rank, spot.site.name)]
            else:
                at_fault = ranks
            ranks = sorted({*ranks, *at_fault})
            if ranks and (absence.has_stopped or damaged.intersection(ranks)):
                self.cannot_judge(f"from step {spot.step} on, {name_ranks(ranks)} recorded less than the others")
                self._mark(absence, ranks, State.UNJUDGED)
            elif at_fault:
                finding = self.finding_at(self._position(absence), spot, at_fault)
                finding.evidence.append(OthersHaveIt(absence.present, bool(absence.replicas)))
                self._mark(
                    absence, at_fault, State.WRONG if self.report(finding, absence.times) else State.EXCUSED
                )
        for who, places in never.items():
            self.warn(f"{who} never recorded {some(list(places))}")

    def _mark(self, absence: _Absence, ranks: list[int], state: State) -> None:
        for step in absence.steps.values():
            self.outcome.charts.map.mark(step, ranks, state)

    def _updates(self, rank: int, name: str) -> bool:
        """Whether a rank would have recorded a gradient. Under ZeRO, only the rank that makes the update has one."""
        index = self._processes.get(rank)
        if index is None or (self._is_watched and not index.events(ModelFacts)):
            return False
        if index.facts.phases and Role.GRAD.value not in index.facts.phases:
            return False
        optimizers = index.events(OptimizerFacts)
        return not optimizers or any(name in group for facts in optimizers for group in facts.groups)

    def _position(self, absence: _Absence) -> Position:
        """A rank that left early lacks records, but the collective that it left behind is the news."""
        stop = self.ranking.earliest(*self.finishes_after)
        is_explained = stop is not None and stop.step <= absence.position.step
        return absence.position.demoted(Tier.EXPECTED_ABSENCE) if is_explained else absence.position
