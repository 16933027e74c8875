"""Follows a NaN or an infinity back through one rank's step, to the op or the module where it began."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from easy_debug.analysis.findings.finding import Cause
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Site, is_inside
from easy_debug.schema.roles import PARAMETER_GRADIENTS, Role
from easy_debug.store.runs.stored_record import StoredRecord

Records = dict[Site, StoredRecord]
# A leaf by its record's role and name, and its path.
LeafName = tuple[Role, str, str]
_CAUSES = {
    Role.OUTPUT: Cause.MODULE,
    Role.PARAM: Cause.WEIGHTS,
    Role.BUFFER: Cause.WEIGHTS,
    Role.INPUT: Cause.BETWEEN_MODULES,
    Role.GRAD_OUTPUT: Cause.BACKWARD,
    Role.LOSS: Cause.LOSS,
    Role.LOCAL_GRAD: Cause.BACKWARD,
    Role.GRAD: Cause.GRADIENT,
    Role.OPTIMIZER_STATE: Cause.OPTIMIZER,
    Role.RESULT: Cause.UPDATE,
}


class Birth(NamedTuple):
    site: Site
    stored: StoredRecord
    leaf: Leaf
    cause: Cause | None
    # The last record before it that shows where the job was.
    previous: Site | None = None
    # False where what fed it was not recorded, so that it may have come in from there.
    saw_sources: bool = True


def _suspects(stored: StoredRecord) -> list[Leaf]:
    return [leaf for leaf in stored.leaves if leaf.counts.nonfinite and not leaf.is_mask]


def _shows_floats(stored: StoredRecord) -> bool:
    """Whether an op's outputs could hold a NaN. A comparison's cannot, and so does not show that it is gone."""
    return any(
        leaf.is_tensor and leaf.size and leaf.dtype.startswith(("float", "bfloat", "complex"))
        for leaf in stored.leaves
    )


def _birth_in_op(site: Site, stored: StoredRecord, tainted: Collection[int | None]) -> Birth | None:
    """For an op whose output is not finite though no recorded op's was. None if another rank sent it."""
    came_in = [entry for entry in stored.record.inputs or () if entry.nonfinite and entry.op not in tainted]
    if any(entry.received for entry in came_in):
        return None
    return Birth(site, stored, _suspects(stored)[0], Cause.DATA if came_in else Cause.OP)


def op_origin(records: Records, is_skipped: bool) -> Birth | None:
    """Follow non-finite values from op to op. Those that a later op masks away did no harm."""
    # By op number: where its non-finite output began; and the same for harmful outputs that no op has used.
    tainted: dict[int | None, Birth | None] = {}
    unused: dict[int | None, Birth] = {}
    for site, stored in records.items():
        record = stored.record
        if site.role is not Role.OP or (is_skipped and record.backward) or not _shows_floats(stored):
            continue
        fed_by = [
            entry.op
            for entry in record.inputs or ()
            if entry.op is not None and entry.op in tainted and entry.nonfinite is not False
        ]
        for number in fed_by:
            unused.pop(number, None)
        if suspects := _suspects(stored):
            birth = tainted[min(fed_by)] if fed_by else _birth_in_op(site, stored, tainted)
            tainted[record.number] = birth
            if birth and any(leaf.is_harmful for leaf in suspects):
                unused[record.number] = birth
    return min(unused.values(), key=lambda birth: birth.stored.record.seq, default=None)


def _can_be_blamed(role: Role, is_skipped: bool) -> bool:
    """In a step that a loss scaler skips, gradients overflow by design, as may the loss or a dump."""
    may_be_scaled = role.carries_loss_scale or role.traits.freeform
    return role.traits.must_be_finite and not (is_skipped and may_be_scaled)


def _feeders(sites: list[Site], at: int) -> Iterator[int]:
    """Yield the earlier records that may have fed one, the likeliest origin first."""
    site = sites[at]
    if site.role is not Role.OUTPUT:
        yield from (n for n in range(at) if sites[n].role.traits.flows and sites[n].micro == site.micro)
        return
    own_input = site._replace(role=Role.INPUT)
    for number, other in enumerate(sites[:at]):
        if other == own_input or (other.role is Role.BUFFER and other.name.rpartition(".")[0] == site.name):
            yield number
    if at and sites[at - 1].role is Role.OUTPUT and sites[at - 1].name.startswith(site.name):  # Its last child.
        yield at - 1


def _feeders_of_stand_in(records: Records, sites: list[Site], at: int) -> Iterator[int]:
    """Its inputs were not recorded, so any earlier output may have fed it, and so may the batch."""
    yield from (n for n, site in enumerate(sites) if records[site].record.is_model_input and not sites[at].lane)
    yield from (n for n in range(at) if sites[n].role is Role.OUTPUT and sites[n].lane == sites[at].lane)


def _nearest_to_loss(records: Records, sites: list[Site], at: int) -> tuple[int, Leaf] | None:
    """A compiled block hands out all its gradients at once. Backward began at the one that the model defines last."""
    first = sites[at]
    facts = records[first].origin.facts
    block = next((name for name in (*facts.hidden, *facts.unseen) if is_inside(first.name, name)), None)
    if block is None:
        return None
    defined = {site.name: number for number, site in enumerate(sites) if site.role is Role.PARAM}
    harmful = [
        (number, leaf)
        for number, site in enumerate(sites)
        if (site.role, site.micro) == (first.role, first.micro) and is_inside(site.name, block)
        for leaf in records[site].leaves
        if leaf.is_harmful
    ]
    return max(harmful, key=lambda found: defined.get(sites[found[0]].name, 0))


def module_origin(records: Records, is_skipped: bool, habitual: Collection[LeafName]) -> Birth | None:
    """`habitual` are the leaves that held infinities in earlier steps which came to no harm."""

    def unusual(site: Site) -> list[Leaf]:
        return [
            leaf
            for leaf in _suspects(records[site])
            if (site.role, site.name, leaf.path) not in habitual or (leaf.is_harmful and site.role is Role.OUTPUT)
        ]

    sites = list(records)
    harmful = (
        (at, leaf)
        for at, site in enumerate(sites)
        for leaf in records[site].leaves
        if leaf.is_harmful and _can_be_blamed(site.role, is_skipped)
    )
    if (first := next(harmful, None)) is None:
        return None
    at, leaf = first
    # Go back through what fed it, for as long as that was not finite either.
    while sites[at].role.traits.flows:
        record = records[sites[at]].record
        feeders = _feeders_of_stand_in(records, sites, at) if record.stands_in else _feeders(sites, at)
        is_batch = record.partial and record.is_model_input
        earlier = None if is_batch else next((number for number in feeders if unusual(sites[number])), None)
        if earlier is None:
            break
        at, leaf = earlier, unusual(sites[earlier])[0]
    if sites[at].role in PARAMETER_GRADIENTS:
        at, leaf = _nearest_to_loss(records, sites, at) or (at, leaf)
    site, stored = sites[at], records[sites[at]]
    previous = next(
        (other for other in reversed(sites[:at]) if other.role in (Role.OUTPUT, Role.GRAD_OUTPUT, Role.DUMP)), None
    )
    cause = Cause.DATA if stored.record.is_model_input else _CAUSES.get(site.role)
    return Birth(site, stored, leaf, cause, previous, _saw_sources(site, records))


def _saw_sources(site: Site, records: Records) -> bool:
    if site.role is Role.OUTPUT:
        return site._replace(role=Role.INPUT) in records
    of_outputs = (stored.record for other, stored in records.items() if other.role is Role.GRAD_OUTPUT)
    return site.role not in PARAMETER_GRADIENTS or any(not record.stands_in for record in of_outputs)
