"""Rules that hold a run to the laws of a training step. They need no second run and no second rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from easy_debug.analysis.engine.check_rule import Check, CheckRule, Step
from easy_debug.analysis.findings.evidence import Evidence
from easy_debug.analysis.findings.finding import Cause, Finding, Kind
from easy_debug.analysis.findings.position import Moment, Position, Tier
from easy_debug.analysis.findings.training import Extent
from easy_debug.analysis.findings.values import State
from easy_debug.analysis.laws.audit import Audit
from easy_debug.analysis.laws.explanations import Balance
from easy_debug.analysis.laws.ledger import Ledger
from easy_debug.analysis.laws.process_step import ProcessStep
from easy_debug.schema.events import OptimizerFacts
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role, StepPart
from easy_debug.store.runs.stored_record import StoredRecord


class Breach(NamedTuple):
    """Where a law does not hold."""

    stored: StoredRecord
    evidence: Sequence[Evidence]
    # False if a correct job may do this too.
    is_certain: bool = False
    # If not only the record's.
    ranks: Sequence[int] = ()
    # Where the record stood, if it is told of after its step.
    position: Position | None = None


def _by_tensor(breaches: list[Breach]) -> list[tuple[Breach, set[int]]]:
    """Return the first of each tensor, with all the ranks that have one."""
    found: dict[tuple[Role, str], tuple[Breach, set[int]]] = {}
    for each in breaches:
        key = each.stored.record.role, each.stored.record.name
        found.setdefault(key, (each, set()))[1].update(each.ranks or [each.stored.rank])
    return list(found.values())


class LawRule(CheckRule):
    kind = Kind.TRAINING
    needs_adapters = True
    cause: ClassVar[Cause]
    tier: ClassVar[Tier] = Tier.FAULT
    # Whether `verify` asks it too, since it looks at what a replay takes from the job as it is.
    beside_verify: ClassVar[bool] = False
    # For `explain`: the lines in which a faulty job and its correct twin differ.
    faulty: ClassVar[str]
    correct: ClassVar[str]
    # Why it had nothing to go by, if so.
    lacks: ClassVar[str] = "nothing that it looks at was recorded"
    # What its breaches are named after, and the role that it gives to a breach on a gradient's record.
    noun: ClassVar[str] = "parameter"
    role_of_gradients: ClassVar[Role] = Role.GRAD

    def __init__(self, check: Check):
        super().__init__(check)
        self.has_judged = False
        # Of what was reported as a finding, and as a suspicion.
        self._extents: dict[bool, tuple[int, Extent, Finding]] = {}

    def observe(self, process: ProcessStep) -> None:
        """Called with each process's part of a step, before `visit`."""

    @property
    def has_optimizer(self) -> bool:
        return any(index.events(OptimizerFacts) for index in self.check.run.indexes)

    def can_apply(self) -> bool:
        return self.has_optimizer or Role.LOCAL_GRAD in self.check.roles

    def why_skipped(self) -> str | None:
        if not (self.has_judged or self.has_optimizer or self.options.ignores(self.code)):
            return "no optimizer's step was recorded"
        return super().why_skipped() or (None if self.has_judged else self.lacks)

    def hears(self, stored: StoredRecord) -> bool:
        """The laws are shown all records, since each needs others. The filters apply to what they say."""
        name = stored.record.name
        return self.options.wants(name) and not self.options.ignores(self.code, name)

    def tell(self, breaches: Sequence[Breach], step: Step | None = None) -> None:
        """Report breaches with one cause as one. Later ones are counted. `step` is that of the records, if open."""
        heard = [each for each in breaches if self.hears(each.stored)]
        for is_certain in (True, False):
            alike = [each for each in heard or breaches if each.is_certain == is_certain]
            if alike:
                self._tell_alike(alike, step, is_certain, is_heard=bool(heard))

    def _tell_alike(self, breaches: list[Breach], step: Step | None, is_certain: bool, is_heard: bool) -> None:
        number, unshown = breaches[0].stored.record.step, _by_tensor(breaches)
        if is_heard and is_certain in self._extents:
            last, extent, finding = self._extents[is_certain]
            extent.later_steps += number > last
        else:
            names = list(dict.fromkeys(each.stored.record.name for each in breaches))
            finding, extent = self._finding_of(*unshown.pop(0), step), Extent(names, self.noun)
            finding.evidence.append(extent)
            if not (self.report(finding) if is_certain else self.suspect(finding)):
                return
        self._extents[is_certain] = number, extent, finding
        state = State.WRONG if is_certain or self.options.strict else State.SUSPECT
        where = f"in {finding.place} at step {finding.step}"
        for each in unshown:
            self.ranking.show_again(self._finding_of(*each, None), state, where)

    def _finding_of(self, breach: Breach, ranks: set[int], step: Step | None) -> Finding:
        record = breach.stored.record
        # Once the step's order is gone, a record goes with its part of the step.
        moment = Moment.AFTER_RECORDS if record.role.traits.part is StepPart.UPDATE else Moment.RECORDS
        position = step.position_of(breach.stored) if step else Position.at(record.step, 0, moment)
        position = (breach.position or position).demoted(self.tier)
        role = self.role_of_gradients if record.role is Role.GRAD else record.role
        finding = self._finding(position, Site(role, record.name), "", list(ranks))
        finding.source, finding.source_text = record.source, breach.stored.source_text
        finding.type_name = breach.stored.type_name(record.leaves[0]) if len(record.leaves) == 1 else ""
        finding.cause, finding.evidence = self.cause, list(breach.evidence)
        return finding


class AuditRule(LawRule):
    """Reads the audit of updates, which is worked out once for all such rules."""

    cause = Cause.UPDATE
    role_of_gradients = Role.UPDATE

    def __init__(self, check: Check):
        super().__init__(check)
        self.audit = check.study(Audit)

    def finish(self) -> None:
        self.has_judged = bool(self.audit.judged)

    def why_skipped(self) -> str | None:
        if unknown := self.audit.unknown:
            return f"no formula for {', '.join(unknown)}"
        return super().why_skipped() or (None if self.audit.has_rate else "the rate was 0 at every step")


class LedgerRule(LawRule):
    """Reads the gradient's ledger, which is worked out once for all such rules."""

    roles = frozenset({Role.LOCAL_GRAD, Role.GRAD})
    cause = Cause.GRADIENT

    def __init__(self, check: Check):
        super().__init__(check)
        self.ledger = check.study(Ledger)

    def finish(self) -> None:
        self.has_judged = bool(self.ledger.judged)

    def why_skipped(self) -> str | None:
        return self.ledger.obstacle or super().why_skipped()

    def balances(self, kind: type[Evidence]) -> list[Balance]:
        """Return this step's gradients that have such evidence."""
        return [
            each for update in self.ledger.updates for each in update.balances if isinstance(each.evidence, kind)
        ]

    @staticmethod
    def breach(balance: Balance, is_certain: bool, *evidence: Evidence) -> Breach:
        entry = balance.account.pieces[0].entry
        assert entry.record is not None
        ranks = [each.rank for each in balance.account.entries]
        facts = [*filter(None, [balance.evidence]), *evidence]
        return Breach(entry.process.stored(entry.record), facts, is_certain, ranks)
