from __future__ import annotations

from collections.abc import Mapping

from msgspec import structs

from easy_debug.analysis.engine.check_rule import Check, CheckRule, Step
from easy_debug.analysis.findings.evidence import CameFrom, CaughtLater, KeptForReplay, Nonfinite, Origin
from easy_debug.analysis.findings.finding import Finding, Kind
from easy_debug.analysis.timeline.harm import is_spoilt
from easy_debug.analysis.timeline.kept_step import kept_steps, verify_command, why_not_replayable
from easy_debug.analysis.timeline.nan_origin import Birth, LeafName, Records, module_origin, op_origin
from easy_debug.analysis.timeline.nan_spread import Spread
from easy_debug.analysis.timeline.order import ByRank, order_of
from easy_debug.analysis.timeline.topology import topology
from easy_debug.base.selection import name_numbers, name_ranks
from easy_debug.schema.events import LossScale
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.stored_record import StoredRecord


def _counts(leaf: Leaf) -> Nonfinite:
    stats = leaf.counts
    return Nonfinite(stats.nan, stats.inf, leaf.size if leaf.is_tensor and not stats.rough else None)


def _without_handed_back(births: dict[int, Birth | None], stages: Mapping[int, int]) -> dict[int, Birth | None]:
    """A light step has only the gradient of a stage's own output, and that is what the next stage sent."""
    last = max((stages.get(rank, 0) for rank, birth in births.items() if birth), default=0)
    return {
        rank: birth
        for rank, birth in births.items()
        if not (
            birth
            and birth.stored.record.stands_in
            and birth.site.role is Role.GRAD_OUTPUT
            and stages.get(rank, 0) < last
        )
    }


class NonFinite(CheckRule):
    code = "non-finite"
    lead_word = "NAN"
    kind = Kind.NONFINITE
    summary = "A NaN or an infinity begins here. Masks, and steps that a loss scaler skips, are not blamed."
    causes = (
        "An overflow in float16, a division by zero, the root or log of zero in the backward pass, a row that is all "
        "masked, or a bad sample. watch_ops() names the op."
    )
    ignore_if = "The value holds NaNs by design, such as missing targets that are masked later."

    def __init__(self, check: Check):
        super().__init__(check)
        # Of this step: the first harmful leaf on each rank, and all leaves that are not finite.
        self._harmful: dict[int, tuple[StoredRecord, Leaf]] = {}
        self._nonfinite: set[LeafName] = set()
        self._habitual: set[LeafName] = set()
        # From a step that the scaler skipped. It is a finding only if the job does not recover.
        self._overflow: Finding | None = None
        self._is_done = False
        self._spread = Spread(self.outcome.charts)
        # Of the last finding: the records of a rank on which it began, and the leaf.
        self._traced: tuple[Records, Leaf] | None = None

    def take(self, index: Index, records: list[Record]) -> None:
        for record in records:
            self.outcome.inspected += len(record.leaves)
            for leaf in record.leaves:
                if leaf.counts.nonfinite:
                    self._nonfinite.add((record.role, record.name, leaf.path))
                    if leaf.is_harmful:
                        self._take_harmful(StoredRecord(record, index), leaf)

    def _take_harmful(self, stored: StoredRecord, leaf: Leaf) -> None:
        self._harmful.setdefault(stored.rank, (stored, leaf))
        record, spoilt = stored.record, self._spread.spoilt
        if (
            stored.rank not in spoilt
            and is_spoilt(record.role, leaf)
            and not self.options.ignores(self.code, record.name, leaf.path)
        ):
            spoilt[stored.rank] = stored, leaf

    def _report_origin(self, finding: Finding) -> bool:
        if is_reported := self.report(finding):
            self._spread.begins(finding)
        return is_reported

    def visit(self, step: Step) -> None:
        finding = self._first_not_silenced(step) if self._harmful and not self._is_done else None
        if finding is None:
            self._habitual |= self._nonfinite
            if step.number not in self.check.skipped:
                self._forgive_overflow()
        elif step.number in self.check.skipped:
            self._overflow = self._overflow or finding
        else:
            if self._traced and not self._overflow and not self.options.ignores(self.code):
                self._spread.trace(finding, *self._traced)
            self._is_done = self._report_origin(self._overflow or finding) or self.options.ignores(self.code)
            self._overflow = None
            # The finding says of all these that they caught it, though some may have it only in an input.
            self._spread.reaches(self._harmful)
        self._spread.end_step(self._harmful.keys(), is_skipped=step.number in self.check.skipped)
        self._traced = None
        self._harmful, self._nonfinite = {}, set()

    def _forgive_overflow(self) -> None:
        finding, self._overflow = self._overflow, None
        if finding is not None:
            what = (
                "a NaN"
                if any(isinstance(fact, Nonfinite) and fact.nan for fact in finding.evidence)
                else "an infinity"
            )
            where = f" on {name_ranks(finding.ranks)}" if self.outcome.has_many_ranks else ""
            self.warn(
                f"{what} begins{where} at step {finding.step}, in {finding.place}; the loss scaler skipped that step"
            )

    def _first_not_silenced(self, step: Step) -> Finding | None:
        # Names that the filters leave out are followed too, or what they fed would be blamed for it.
        by_rank = step.read(set(self._harmful))
        finding, ignores = self._trace(step, by_rank), self.options.ignores
        if finding is None or ignores(self.code) or not ignores(self.code, finding.site.name, finding.leaf):
            return finding
        # A value that holds NaNs by design must not hide those that come after it.
        self.report(finding)
        for records in by_rank.values():
            for site, (record, index) in records.items():
                leaves = [leaf for leaf in record.leaves if not ignores(self.code, record.name, leaf.path)]
                records[site] = StoredRecord(structs.replace(record, leaves=leaves), index)
        return self._trace(step, by_rank)

    def _trace(self, step: Step, by_rank: ByRank) -> Finding | None:
        is_skipped = step.number in self.check.skipped
        births = {rank: op_origin(records, is_skipped) for rank, records in by_rank.items()}
        if not any(births.values()):
            births = {
                rank: module_origin(records, is_skipped, self._habitual) for rank, records in by_rank.items()
            }
        stages = topology(by_rank).stages
        order = {place: number for number, place in enumerate(order_of(by_rank, stages))}
        births = _without_handed_back(births, stages)
        times = {rank: order[stages.get(rank, 0), birth.site] for rank, birth in births.items() if birth}
        if not times:
            return None
        earliest = min(times.values())
        ranks = sorted(rank for rank, time in times.items() if time == earliest)
        birth = births[ranks[0]]
        assert birth is not None
        finding = self._finding_of(step, birth, ranks)
        is_named = self.options.wants(birth.site.name, birth.leaf.path)
        self._traced = (by_rank[ranks[0]], birth.leaf) if is_named else None
        if later := sorted(self._harmful.keys() - set(ranks)):
            finding.evidence.append(CaughtLater(later))
        run = self.check.run
        if step.number in kept_steps(run) and not why_not_replayable(run, step.number):
            finding.evidence.append(KeptForReplay(verify_command(run, step.number), run.world_size > 1))
        return finding

    def _finding_of(self, step: Step, birth: Birth, ranks: list[int]) -> Finding:
        record = birth.stored.record
        if not self.options.wants(record.name, birth.leaf.path):
            stored, leaf = self._harmful[ranks[0]]
            finding = self.finding_in(step, stored, leaf, ranks)
            finding.evidence = [_counts(leaf), CameFrom(birth.site)]
            return finding
        finding = self.finding_in(step, birth.stored, birth.leaf, ranks)
        finding.cause = birth.cause
        everyone = range(self.check.run.attempt_at(step.number).world_size if record.role is Role.GRAD else 0)
        unseen = [rank for rank in everyone if rank not in self.check.ranks]
        finding.evidence = [
            _counts(birth.leaf),
            Origin(birth.previous, record.backward, record.module, birth.saw_sources, unseen),
        ]
        return finding

    def finish(self) -> None:
        scales = [event.scale for event in self.check.run.indexes[0].events(LossScale)]
        if self.check.skipped:
            self.outcome.notes.append(f"the loss scaler skipped {name_numbers('step', self.check.skipped)}")
        if scales and scales[-1] is not None and scales[-1] < 1:
            self.warn(f"the loss scale has fallen to {scales[-1]:g}: the gradients overflow whatever the scale")
        overflow = self._overflow
        if overflow is not None and sum(step >= overflow.position.step for step in self.check.skipped) > 1:
            self._report_origin(overflow)
        else:
            self._forgive_overflow()
        self._spread.finish(self.check.ranks)
