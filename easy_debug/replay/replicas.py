"""Tensors of which the reference has one, and the job several that are no shards: on ranks, or under two names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from easy_debug.analysis.findings.evidence import FirstApart, RanksApart, Untied
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.analysis.measuring import difference_evidence
from easy_debug.analysis.measuring.measure_pair import difference_of
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.replay.recorded import joining
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.referee import BEFORE_PASSES, Judgement, Referee, Spot, new_finding
from easy_debug.replay.reference.model import Reference
from easy_debug.replay.weights import Weights
from easy_debug.schema.roles import Role
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors.digest import odd_ranks


def _replicated(
    step: ModelStep, reference: Reference, weights: Weights
) -> Iterator[tuple[StoredRecord, Assembly]]:
    for name, names in reference.names.items():
        yield step.records(Role.PARAM, names)[0], weights.weight(step, name)
    for records in step.held[Role.BUFFER].values():
        # A buffer that nothing declares may well be each rank's own.
        for way in joining.ways_of_state(step, records)[:1] if records[0].record.layout else ():
            yield records[0], way.build_plainly()


def _fault(spot: Spot, whole: Assembly, referee: Referee) -> Judgement:
    copies = max((tile.copies for tile in whole.tiles), key=len)
    variants = {rank: number for number, copy in enumerate(copies) for rank in copy.ranks}
    odd = odd_ranks(variants)
    others = sorted(variants.keys() - set(odd))
    second = (others or odd)[0]
    first = next((rank for rank in odd if variants[rank] != variants[second]), second)
    finding = new_finding("replica-mismatch", Kind.REPLICA, spot, odd)
    difference = difference_of(whole, whole, (variants[first], variants[second]), None)
    finding.compared_ranks, finding.rel_error = (first, second), difference.reported_error
    finding.type_name = whole.leaf.type_name
    finding.evidence += [RanksApart(others, (0, 0)), difference_evidence.measured(difference, whole), FirstApart()]
    return referee.fault(spot, odd, finding)


def _untied(step: ModelStep, names: Sequence[str], referee: Referee) -> Judgement | None:
    """Stages that each hold a tied weight have copies. Within one stage, two weights are two."""
    records = step.records(Role.PARAM, names)
    holders = [
        (stored.rank, stored.record.stage)
        for stored in {(each.rank, each.record.name): each for each in records}.values()
    ]
    if len(set(holders)) == len(holders):
        return None
    spot = Spot(records[-1], "", Cause.WEIGHTS, (step.model, Role.PARAM, names[0]), BEFORE_PASSES)
    finding = new_finding("value-mismatch", Kind.VALUE, spot, sorted({stored.rank for stored in records}))
    finding.evidence.append(Untied(records[0].record.name))
    return referee.fault(spot, finding.ranks, finding)


def untied_weights(step: ModelStep, reference: Reference, referee: Referee) -> list[Judgement]:
    return [
        fault for names in reference.names.values() if len(names) > 1 and (fault := _untied(step, names, referee))
    ]


def replicas_apart(
    step: ModelStep, reference: Reference, weights: Weights, referee: Referee
) -> list[tuple[Assembly, Judgement]]:
    return [
        (whole, _fault(Spot(stored, "", Cause.WEIGHTS, (step.model, Kind.REPLICA), BEFORE_PASSES), whole, referee))
        for stored, whole in _replicated(step, reference, weights)
        if whole.variants > 1 and not step.is_local(stored)
    ]
