from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable

from easy_debug.analysis.engine.check_rule import Check, CheckRule, Step
from easy_debug.analysis.engine.compare_rule import CAUSES
from easy_debug.analysis.findings.evidence import (
    DigestsDiffer,
    FirstApart,
    JobNumber,
    RanksApart,
    RestOnlyScaled,
    TypesDiffer,
)
from easy_debug.analysis.findings.finding import Cause, Finding, Kind
from easy_debug.analysis.findings.outcome import SharedNonfinite
from easy_debug.analysis.findings.position import Moment, Tier
from easy_debug.analysis.findings.values import Line, State, Value, packed
from easy_debug.analysis.matching.ranks import PeerGroup, Relation
from easy_debug.analysis.matching.reread_records import Spot
from easy_debug.analysis.matching.unused_weights import NEVER_USED, UnusedWeights, Weight
from easy_debug.analysis.measuring import common_factor, difference_evidence
from easy_debug.analysis.timeline.harm import is_spoilt
from easy_debug.base.text import some, tensor_type
from easy_debug.schema.leaf import Signature
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.tensors import dtypes
from easy_debug.tensors.difference import Basis, Difference
from easy_debug.tensors.digest import odd_ranks
from easy_debug.tensors.trees import is_unseen

_CAUSES = {
    Role.PARAM: Cause.WEIGHTS,
    Role.BUFFER: Cause.WEIGHTS,
    Role.GRAD: Cause.GRADIENT,
    Role.OPTIMIZER: Cause.LEARNING_RATE,
    Role.OPTIMIZER_STATE: Cause.OPTIMIZER,
    Role.RESULT: Cause.UPDATE,
}


@functools.lru_cache(maxsize=4096)
def _description(dtype: str, shape: tuple[int, ...], source: str | None) -> tuple[str, Line]:
    return tensor_type(dtype, shape) if shape else dtype, Line(source, None)


class ReplicaMismatch(CheckRule):
    code = "replica-mismatch"
    kind = Kind.REPLICA
    across_ranks = in_compared_runs = needs_adapters = True
    summary = "Ranks that should hold the same bits do not."
    causes = (
        "A gradient that was not reduced, clipping or an update on some ranks only, other seeds or learning rates, "
        "or faulty hardware. A dump that never agreed may just be each rank's own."
    )
    ignore_if = (
        "The value is local to each rank, or sharded. Saying so with --layout keeps the rule on for the rest."
    )
    follows_from = ("replica-mismatch", "duplicate-value", "missing-on-rank", *CAUSES)

    def __init__(self, check: Check):
        super().__init__(check)
        self._last_equal: dict[Hashable, int] = {}
        self._never_agreed: set[Hashable] = set()
        self._has_compared = False
        self._unused = UnusedWeights()
        self._forgotten: dict[str, None] = {}
        # Of the first step in which gradients come apart: those that are only scaled, and what to say of that.
        self._only_scaled: set[int] = set()
        self._scaling: RestOnlyScaled | None = None
        # Of this step: the leaves that a NaN or an infinity spoils, and whether it is a NaN.
        self._spoilt: dict[tuple[Role, Signature], bool] = {}

    def take(self, index: Index, records: list[Record]) -> None:
        for record in records:
            for leaf in record.leaves:
                # The first test is only there to be quick.
                if (leaf.stats.nan_count or leaf.stats.inf_count or leaf.value) and is_spoilt(record.role, leaf):
                    self._spoilt[record.role, leaf.signature] = bool(leaf.counts.nan)

    def _note_nonfinite(self, step: Step) -> None:
        spoilt = self._spoilt
        for spot, relation, _, ranks in (
            step.matched.groups if spoilt and not self.outcome.shared_nonfinite else ()
        ):
            is_nan = spoilt.get((spot.role, next(iter(ranks))))
            if is_nan is not None and relation is not Relation.DISTINCT:
                self.outcome.shared_nonfinite = SharedNonfinite(spot.place, step.number, is_nan)
                return

    def _find_only_scaled(self, step: Step) -> None:
        """Clipping spreads one rank's wrong gradient to all of that rank's others, as a factor."""
        self._only_scaled, self._scaling = set(), None
        apart = [group for group in step.matched.groups if group.spot.role is Role.GRAD and len(group.ranks) > 1]
        if len(apart) < 2 or self.ranking.earliest(self.code) is not None:
            return
        sizes = {}
        for group in apart:
            by_rank = sorted(min(ranks) for ranks in group.ranks.values())
            fit, result = self.check.witnesses.measure(group.spot, (by_rank[1], by_rank[0]))
            if result.difference is not None:
                sizes[id(group)] = common_factor.sizes_of(fit[0], 0, result.difference)
        if found := common_factor.find(sizes):
            self._only_scaled, self._scaling = found.explained, RestOnlyScaled(len(found.explained), found.factor)

    def why_skipped(self) -> str | None:
        return super().why_skipped() or (None if self._has_compared else "no value is known to be replicated")

    def visit(self, step: Step) -> None:
        self._note_nonfinite(step)
        self._find_only_scaled(step)
        for group in self._without_forgotten_models(step.matched.groups):
            if group.relation is Relation.DISTINCT:
                continue
            spot, self._has_compared = group.spot, True
            key = spot.name, spot.leaf, group.label
            if len(group.ranks) == 1:
                self._show_agreement(step, group, State.EQUAL)
                self._last_equal[key] = step.number
                continue
            signatures = self._signatures(group)
            if len(set(signatures.values())) > 1:
                self._report_apart(step, group, signatures, self._last_equal.get(key))
            else:
                self._show_agreement(step, group, State.CLOSE)
                self.outcome.note_inexact(spot.place, step.number)
                self._last_equal[key] = step.number
        self._spoilt = {}

    def _show_agreement(self, step: Step, group: PeerGroup, state: State) -> None:
        spot, signature = group.spot, next(iter(group.ranks))
        ranks = packed(sorted(itertools.chain(*group.ranks.values())))
        value = Value((spot.site, spot.leaf), spot.step, state, ranks)
        value.type_name, value.line = _description(signature[0], signature[2], spot.source)
        charts = self.outcome.charts
        doubt = "only a repr was seen" if is_unseen(signature[1]) else step.doubts.get((spot.role, spot.site.name))
        if doubt:
            value.state, value.note = State.UNJUDGED, doubt
        elif (spot.role, signature) in self._spoilt:
            value.state = State.EXCUSED if spot.step in self.check.skipped else State.NONFINITE
            value.note = "its replicas agree, on a NaN or an infinity"
            charts.map.mark(spot.step, itertools.chain(*group.ranks.values()), value.state, value)
        charts.values.add(value)

    def _difference(self, group: PeerGroup) -> Difference | None:
        first, *others = (ranks[0] for ranks in group.ranks.values())
        return self.check.witnesses.measure(group.spot, (first, others[0]))[1].difference if others else None

    def _without_forgotten_models(self, groups: list[PeerGroup]) -> list[PeerGroup]:
        untrained = [group for group in groups if group.spot.role is Role.PARAM and group.spot.site.lane]
        if all(len(group.ranks) == 1 for group in untrained):
            return groups
        records = {
            id(group): self.check.witnesses.leaf(group.spot, min(min(group.ranks.values())))[0].record
            for group in untrained
        }
        forgotten = self._unused.forgotten(
            Weight(records[id(group)], group.ranks, functools.partial(self._difference, group))
            for group in untrained
        )
        self._forgotten |= dict.fromkeys(sorted(forgotten))
        return [
            group for group in groups if id(group) not in records or records[id(group)].module not in forgotten
        ]

    def finish(self) -> None:
        if self._forgotten and not self.ranking.count(self.code):
            self.warn(f"{some(list(self._forgotten), 2)}: {NEVER_USED} on each rank")

    def _signatures(self, group: PeerGroup) -> dict[int, Signature]:
        """Return each rank's. Those within a tolerance that the user gave count as the commonest."""
        same_as = {signature: signature for signature in group.ranks}
        if self.options.bounds or self.options.tolerances:
            common = max(group.ranks, key=lambda signature: len(group.ranks[signature]))
            for signature, ranks in group.ranks.items():
                _, result = self.check.witnesses.measure(group.spot, (ranks[-1], group.ranks[common][-1]))
                if result.difference and self._is_tolerated(group.spot, result.difference):
                    same_as[signature] = common
        return {rank: same_as[signature] for signature, ranks in group.ranks.items() for rank in ranks}

    def _is_tolerated(self, spot: Spot, difference: Difference) -> bool:
        if difference.nonfinite or difference.discrete or difference.basis is Basis.STATS:
            return False
        limit = self.options.tolerance(spot.site.name, spot.leaf)
        if limit is not None:
            return difference.error <= limit
        return self.options.bounds is not None and not difference.outside

    def _report_apart(
        self, step: Step, group: PeerGroup, signatures: dict[int, Signature], last_equal: int | None
    ) -> None:
        spot, odd = group.spot, odd_ranks(signatures)
        never_agreed = group.relation is Relation.ASSUMED and last_equal is None and spot.role.traits.freeform
        if never_agreed and (spot.name, spot.leaf) in self._never_agreed:
            again = self.finding_at(step.position_at(spot, odd[0]), spot, odd)
            self.ranking.show_again(again, State.WRONG)
            return
        others = sorted(signatures.keys() - set(odd))
        if others:
            first, second = odd[0], others[0]
        else:
            first, second = next(rank for rank in odd if signatures[rank] != signatures[odd[0]]), odd[0]
        finding = self.finding_at(step.position_at(spot, first), spot, odd)
        finding.last_equal, finding.compared_ranks = last_equal, (first, second)
        finding.evidence.append(RanksApart(others, (spot.call_on(first), spot.call_on(second))))
        if id(group) in self._only_scaled:
            finding.position = finding.position._replace(moment=Moment.AFTER_RECORDS)
        elif self._scaling and spot.role is Role.GRAD:
            finding.evidence.append(self._scaling)
        if never_agreed:
            self._never_agreed.add((spot.name, spot.leaf))
            finding.position = finding.position.demoted(
                Tier.NEVER_AGREED if others else Tier.NEVER_AGREED_NOR_MOST
            )
        elif signatures[first][2] != signatures[second][2]:
            finding.kind = Kind.SHAPE
        self.report(finding)

    def elaborate(self, finding: Finding) -> None:
        apart, ranks, site = finding.evidence[0], finding.compared_ranks, finding.site
        assert isinstance(apart, RanksApart) and ranks is not None
        spot = Spot(
            finding.position.step, (site.role, site.name, site.lane), finding.leaf, dict(zip(ranks, apart.calls))
        )
        stored, _ = self.check.witnesses.leaf(spot, ranks[0])
        fit, result = self.check.witnesses.measure(spot, ranks)
        odd_type, other_type = (side.leaf.type_name for side in fit)
        finding.type_name, finding.source, finding.source_text = odd_type, stored.record.source, stored.source_text
        if odd_type != other_type:
            finding.evidence.append(TypesDiffer(odd_type, other_type))
        if (difference := result.difference) is not None:
            measured = difference_evidence.measured(difference, fit[0])
            finding.rel_error, finding.estimated = difference.reported_error, difference.is_estimate
            finding.evidence.append(DigestsDiffer(measured) if difference.is_estimate else measured)
            allowed = min(dtypes.noise("float32") * difference.norm, 0.1 * difference.distance)
            difference_evidence.inspect(
                finding, fit, result, allowed, {self.check.run.world_size: JobNumber.WORLD_SIZE}
            )
        elif result.trouble:
            finding.evidence.append(DigestsDiffer(None, result.trouble))
        finding.evidence.sort(key=lambda evidence: isinstance(evidence, RestOnlyScaled))
        if site.role in _CAUSES and finding.position == self.ranking.earliest(*self.follows_from):
            finding.cause = _CAUSES[site.role]
            finding.evidence.append(FirstApart())
