"""Which ranks are replicas of a parameter or buffer that no wrapper declares. Its first step shows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping

from easy_debug.analysis.matching.reread_records import Spot, Witnesses
from easy_debug.schema.leaf import Signature
from easy_debug.schema.record import parent_of
from easy_debug.schema.roles import Role

# Ranks with the same label are replicas.
Classes = Mapping[int, Hashable]


class UndeclaredState:
    def __init__(self, witnesses: Witnesses):
        self._witnesses = witnesses
        self._classes: dict[str, Classes] = {}
        # Parameters that began as one constant on all ranks, which shards may do too.
        self._constant: set[str] = set()
        # The names that were taken for shards, and the first of them in each module.
        self.sharded: list[str] = []
        self._sharded_in: dict[str, str] = {}

    def classes(self, spot: Spot, signatures: Mapping[int, Signature], stages: Classes) -> Classes:
        """`stages` tells apart the ranks that run other parts of the model."""
        name = spot.site.name
        if name not in self._classes:
            self._classes[name] = self._first_classes(spot, signatures, stages)
        elif name in self._constant:
            self._look_again(spot, len(set(signatures.values())))
        return self._classes[name]

    def _take_for_shards(self, name: str) -> None:
        self.sharded.append(name)
        self._sharded_in.setdefault(parent_of(name), name)

    def _looks_sharded(self, spot: Spot, signatures: Mapping[int, Signature]) -> bool:
        """Shards split the ranks evenly. A few odd ranks, or the same numbers in another order, are a fault."""
        sizes = Counter(signatures.values())
        if len(sizes) < 2:
            return False
        has_majority = len(set(sizes.values())) > 1 and 2 * max(sizes.values()) > len(signatures)
        if has_majority and len({shape for _, _, shape in sizes}) == 1:
            return False
        first, second, *_ = {signature: rank for rank, signature in signatures.items()}.values()
        return not self._witnesses.is_rearranged(spot, (first, second))

    def _first_classes(self, spot: Spot, signatures: Mapping[int, Signature], stages: Classes) -> Classes:
        by_stage = {rank: stages.get(rank) for rank in signatures}
        if self._looks_sharded(spot, signatures):
            by_value = {rank: (by_stage[rank], signature) for rank, signature in signatures.items()}
            if len(set(by_value.values())) > len(set(by_stage.values())):
                self._take_for_shards(spot.site.name)
            return by_value
        if (
            spot.role is Role.PARAM
            and len(signatures) > 1
            and self._witnesses.leaf(spot, min(signatures))[1].is_constant
        ):
            self._constant.add(spot.site.name)
        return by_stage

    def _look_again(self, spot: Spot, variants: int) -> None:
        """Shards of a bias that starts at zero look like replicas, until their gradients arrive."""
        if variants == 1 and spot.role is not Role.GRAD:
            return
        name = spot.site.name
        self._constant.discard(name)
        sibling = self._sharded_in.get(parent_of(name))
        if sibling and variants > 1 and variants >= len(set(self._classes[sibling].values())):
            self._classes[name] = self._classes[sibling]
            self._take_for_shards(name)
