"""Lines up the ranks of one run by their digests: who holds what, and who should hold the same."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Set
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from easy_debug.analysis.matching.reread_records import Spot, Witnesses
from easy_debug.analysis.matching.undeclared_state import UndeclaredState
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline.order import Name, match_calls, names_of
from easy_debug.base.selection import Selection, selects
from easy_debug.schema.layouts import Distinct, Layout, Replicated, replica_class
from easy_debug.schema.leaf import Signature
from easy_debug.schema.record import EVAL_LANE, Record
from easy_debug.schema.roles import REPLICATED_ROLES, Role
from easy_debug.store.runs.index import Index
from easy_debug.tensors import dtypes
from easy_debug.tensors.digest import digest_bytes
from easy_debug.tensors.fingerprint import format_digest


class Relation(Enum):
    REPLICATED = "replicated"
    # Nothing says that the ranks should agree, and nothing that they should not.
    ASSUMED = "assumed"
    DISTINCT = "distinct"
    LOCAL = "local"


# How a leaf relates to other ranks', and what the ranks that it relates to have in common.
Peers = tuple[Relation, Hashable]
# These two are plain tuples, since a scan makes them for every record of every rank.
# A leaf's path, its peers where something declares them, and its signature.
_Leaf = tuple[str, Peers | None, Signature]
# A record's source line, the ranks that it was meant for, its gap, and its leaves.
_Call = tuple[str | None, str | None, str | None, tuple[_Leaf, ...]]
# What some ranks hold of one leaf.
_Held = tuple[Peers | None, Signature, list[int]]
_LOCAL: Peers = (Relation.LOCAL, None)
_UNDECLARED: Peers = (Relation.ASSUMED, "all")
_LENGTHS_OF_DIGESTS = {len(digest_bytes(())), len(format_digest(0))}


class PeerGroup(NamedTuple):
    """Two or more ranks whose leaves are related, by what they hold."""

    spot: Spot
    relation: Relation
    label: Hashable
    ranks: dict[Signature, list[int]]


class Attendance(NamedTuple):
    """Who recorded a call, or with `is_leaf` one leaf of it, and who should have too."""

    spot: Spot
    is_leaf: bool
    present: list[int]
    lacking: set[int]
    # Of a gradient, those of the lacking ranks that are declared replicas of one that has it.
    replicas: Set[int] = frozenset()


class Gap(NamedTuple):
    spot: Spot
    ranks: list[int]
    cause: str


@dataclass
class MatchedRanks:
    groups: list[PeerGroup] = field(default_factory=list)
    attendance: list[Attendance] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)


class _Variant(NamedTuple):
    """One call as some ranks made it, and which of the name's calls it is on them."""

    source: str | None
    meant_for: str | None
    gap: str | None
    leaves: tuple[_Leaf, ...]
    number: int
    ranks: list[int]


def _peers(layout: Layout | None) -> Peers | None:
    if layout is None:
        return None
    if isinstance(layout, Distinct):
        return Relation.DISTINCT, layout.group or "all"
    if isinstance(layout, Replicated) and layout.assumed:
        return Relation.ASSUMED, layout.group
    replicas = replica_class(layout)
    return _LOCAL if replicas is None else (Relation.REPLICATED, replicas)


def _is_declared(peers: Peers | None) -> bool:
    return peers is not None and peers[0] is Relation.REPLICATED


def declared_class(layout: Layout | None) -> Hashable | None:
    """Return what declared replicas have in common, or None if the layout declares none."""
    peers = _peers(layout)
    return peers[1] if peers and _is_declared(peers) else None


def _by_call(variants: dict[tuple[_Call, ...], list[int]]) -> list[list[_Variant]]:
    """Line up the calls of a name, so that a rank which skipped one is not shifted against the others."""
    longest = max(variants, key=lambda calls: (len(calls), len(variants[calls])))
    slots: list[list[_Variant]] = [[] for _ in longest]
    for calls, ranks in variants.items():

        def cost(own: int, other: int, calls: tuple[_Call, ...] = calls) -> float:
            (source, *_, leaves), (other_source, *_, other_leaves) = calls[own], longest[other]
            return sum((source != other_source, leaves != other_leaves))

        for number, slot in enumerate(match_calls(len(calls), len(longest), cost)):
            slots[slot].append(_Variant(*calls[number], number, ranks))
    return slots


class RankMatcher:
    """Is given one writer's records at a time, and keeps only what differs between ranks."""

    def __init__(
        self,
        ranks: set[int],
        options: Options,
        witnesses: Witnesses,
        is_data_only: bool = False,
        only_declared: bool = False,
    ):
        """In a job that spreads nothing but its data, all weights are replicas, whether declared or not."""
        self._ranks, self._options, self._is_data_only = ranks, options, is_data_only
        self._only_declared, self._expected = only_declared, ranks
        self._witnesses, self.undeclared = witnesses, UndeclaredState(witnesses)
        # The `ranks` arguments of the records. None stands for all ranks.
        self.meant_for: set[str | None] = set()
        self._variants: dict[Name, dict[tuple[_Call, ...], list[int]]] = {}
        # A DataLoader's worker comes back each epoch as another process, so its calls are joined first.
        self._of_workers: dict[int, dict[Name, list[_Call]]] = {}
        self._stages: dict[int, Hashable] = {}

    def _leaves(self, record: Record) -> tuple[_Leaf, ...]:
        declared = _peers(record.layout)
        return tuple(
            [
                (leaf.path, _peers(leaf.layout) if leaf.layout else declared, leaf.signature)
                for leaf in record.leaves
            ]
        )

    def _with_forced_layouts(self, record: Record) -> Iterator[_Leaf]:
        for path, peers, signature in self._leaves(record):
            peers = _peers(self._options.layout(record.name, path)) or peers
            if peers or record.role in REPLICATED_ROLES:
                yield path, peers, signature

    def take(self, index: Index, records: list[Record]) -> None:
        is_forced = bool(self._options.layouts)
        if is_forced:
            records = [record for record in records if not record.role.traits.is_term]
        records = [r for r in records if not r.skipped and (r.role in REPLICATED_ROLES or r.layout or is_forced)]
        by_name = self._of_workers.setdefault(index.rank, {}) if index.worker else {}
        for name, record in zip(names_of(index, records), records):
            leaves = tuple(self._with_forced_layouts(record)) if is_forced else self._leaves(record)
            if leaves or record.role in REPLICATED_ROLES or record.layout:
                by_name.setdefault(name, []).append((record.source, record.ranks, record.gap, leaves))
        if not index.worker:
            self._fold(index.rank, by_name)
            # Where no pipeline says so, other names of parameters show another stage.
            param = Role.PARAM
            only_evaluates = not any(role is param and not lane for role, _, lane in by_name)
            self._stages[index.rank] = (
                index.facts.stage,
                hash(
                    frozenset(
                        [name for role, name, lane in by_name if role is param and (only_evaluates or not lane)]
                    )
                ),
            )

    def _fold(self, rank: int, by_name: dict[Name, list[_Call]]) -> None:
        variants = self._variants
        for name, calls in by_name.items():
            if name not in variants:
                variants[name] = {}
            variants[name].setdefault(tuple(calls), []).append(rank)

    def end_step(self, step: int, started: Set[int]) -> MatchedRanks:
        """`started` are the ranks of the attempt that the step is of."""
        self._expected = self._ranks.intersection(started)
        for rank, by_name in self._of_workers.items():
            self._fold(rank, by_name)
        matched = MatchedRanks()
        for name, variants in self._variants.items():
            for call in _by_call(variants):
                self._match_call(matched, step, name, call)
        self._variants, self._of_workers, self._stages = {}, {}, {}
        return matched

    def _match_call(self, matched: MatchedRanks, step: int, name: Name, variants: list[_Variant]) -> None:
        first = variants[0]
        numbers = {first.ranks[0]: first.number}
        numbers |= {
            rank: other.number for other in variants if other.number != first.number for rank in other.ranks
        }
        spot = Spot(step, name, "", numbers, first.source)
        self.meant_for.add(first.meant_for)
        present = [rank for variant in variants for rank in variant.ranks]
        if _must_attend(spot, first):
            absent = self._expected.difference(present) if len(present) < len(self._expected) else ()
            meant_for = Selection.of(first.meant_for)
            lacking = {rank for rank in absent if selects(meant_for, rank)}
            replicas = self._replicas(spot, variants, lacking) if lacking and spot.role is Role.GRAD else set()
            if replicas or not self._only_declared:
                matched.attendance.append(Attendance(spot, False, present, lacking, replicas))
        by_path: dict[str, list[_Held]] = {}
        for variant in variants:
            if variant.gap is not None:
                matched.gaps.append(Gap(spot, variant.ranks, variant.gap))
            for path, peers, signature in variant.leaves:
                by_path.setdefault(path, []).append((peers, signature, variant.ranks))
        for path, leaves in by_path.items():
            leaf_spot = spot._replace(leaf=path)
            if spot.role.traits.freeform and not self._only_declared:
                matched.attendance.append(_leaf_attendance(leaf_spot, variants, leaves))
            if len(leaves) > 1 and _mix_digests(leaves):
                leaves = list(self._with_one_kind_of_digest(matched, leaf_spot, leaves))
            matched.groups += self._groups(leaf_spot, leaves)

    def _with_one_kind_of_digest(self, matched: MatchedRanks, spot: Spot, leaves: list[_Held]) -> Iterator[_Held]:
        """Some ranks have kept the value, and others, whose budget was spent sooner, a fingerprint."""
        for peers, _, ranks in (each for each in leaves if each[0] != _LOCAL):
            if signature := self._witnesses.portable_signature(spot, ranks[0]):
                yield peers, signature, ranks
            else:
                matched.gaps.append(Gap(spot, ranks, "it has neither a value nor the other ranks' kind of digest"))

    def _replicas(self, spot: Spot, variants: list[_Variant], among: set[int]) -> set[int]:
        """A layout names its group, or else the ranks' own records of the parameter tell who is in it."""
        declared = {peers for variant in variants for _, peers, _ in variant.leaves if _is_declared(peers)}
        groups = [label for _, label in filter(None, declared) if isinstance(label, str)]
        replicas = {rank for group in groups for rank in among if group == "all" or rank in Selection.parse(group)}
        for calls, ranks in self._variants.get((Role.PARAM, *spot.name[1:]), {}).items():
            if any(peers in declared for *_, leaves in calls for _, peers, _ in leaves):
                replicas.update(among.intersection(ranks))
        return replicas

    def _groups(self, spot: Spot, leaves: list[_Held]) -> list[PeerGroup]:
        groups: dict[Peers, dict[Signature, list[int]]] = {}
        if self._only_declared and not (leaves := [leaf for leaf in leaves if _is_declared(leaf[0])]):
            return []
        is_undeclared = spot.role.traits.model_state and all(peers is None for peers, _, _ in leaves)
        if is_undeclared and self._is_data_only and spot.role is Role.PARAM:
            leaves = [((Relation.REPLICATED, "all"), signature, ranks) for _, signature, ranks in leaves]
            is_undeclared = False
        if is_undeclared:
            signatures = {rank: signature for _, signature, ranks in leaves for rank in ranks}
            classes = self.undeclared.classes(spot, signatures, self._stages)
            for rank in filter(classes.__contains__, signatures):
                groups.setdefault((Relation.REPLICATED, classes[rank]), {}).setdefault(
                    signatures[rank], []
                ).append(rank)
        else:
            for peers, signature, ranks in leaves:
                if peers != _LOCAL:
                    groups.setdefault(peers or _UNDECLARED, {}).setdefault(signature, []).extend(ranks)
        return [
            PeerGroup(spot, *peers, ranks) for peers, ranks in groups.items() if sum(map(len, ranks.values())) > 1
        ]


def _mix_digests(leaves: list[_Held]) -> bool:
    digests = (digest for _, (dtype, digest, _), _ in leaves if digest and dtype in dtypes.RAW)
    return set(map(len, digests)) == _LENGTHS_OF_DIGESTS


def _must_attend(spot: Spot, call: _Variant) -> bool:
    """Ranks may evaluate, keep copies and outlive their models at their own times."""
    role, _, lane = spot.name
    if role is Role.OPTIMIZER_STATE:
        # A rank's own parameter, such as an expert's, gets its moments only with its first gradient.
        return any(_is_declared(peers) for _, peers, _ in call.leaves)
    is_own_affair = role.traits.extra or (role.traits.model_state and lane.endswith(EVAL_LANE))
    return role in REPLICATED_ROLES and not is_own_affair


def _leaf_attendance(spot: Spot, variants: list[_Variant], leaves: list[_Held]) -> Attendance:
    present = [rank for _, _, ranks in leaves for rank in ranks]
    lacking: set[int] = set()
    if len(leaves) < len(variants) and all(peers != _LOCAL for peers, _, _ in leaves):
        lacking = {rank for variant in variants if variant.gap is None for rank in variant.ranks}.difference(
            present
        )
    return Attendance(spot, True, present, lacking)
