"""Finds the mixtures of experts in a model, by the shapes of its weights and the order of its calls."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from easy_debug.analysis.matching.step_of_one_run import Side, Sides
from easy_debug.analysis.resharding.recipes import Shape
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Site, ancestors_of, is_inside, parent_of
from easy_debug.schema.roles import Role
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import dtypes, samples

_NUMBER = re.compile(r"\.(\d+)(?=\.)")
# A router and its experts may each lie in a wrapper of their own.
_DEEPEST = 2


class Mixture(NamedTuple):
    """A module in which a router sends each token to some of `size` experts."""

    name: str
    router: str
    # A list of modules, or one module whose weights are stacked.
    experts: str
    size: int
    is_list: bool

    def routes(self, name: str) -> bool:
        """Whether a module is the router, or one around it that goes on to choose."""
        return name == self.router or is_inside(self.router, name)

    def expert_of(self, name: str) -> str | None:
        """Return the member of the list that a module belongs to."""
        if not (self.is_list and is_inside(name, self.experts)):
            return None
        return f"{self.experts}.{name[len(self.experts) + 1 :].partition('.')[0]}"


def _near_ancestors(name: str) -> list[str]:
    return [name, *ancestors_of(name)][: _DEEPEST + 1]


def _groups(shapes: dict[str, Shape]) -> Iterator[tuple[str, int, bool, set[int]]]:
    """Yield each module that may hold experts: how many, whether as a list, and the widths that they may take."""
    lists: dict[str, dict[int, set[tuple[str, Shape]]]] = {}
    for name, shape in shapes.items():
        for match in _NUMBER.finditer(name):
            lists.setdefault(name[: match.start()], {}).setdefault(int(match[1]), set()).add(
                (name[match.end() :], shape)
            )
        if len(shape) == 3:
            yield parent_of(name), shape[0], False, set(shape[1:])
    for name, members in lists.items():
        if all(number in members and members[number] == members[0] for number in range(len(members))):
            yield name, len(members), True, {size for _, shape in members[0] for size in shape}


class _Model:
    def __init__(self, side: Side):
        self._world_size = side.world_size
        self.shapes: dict[str, Shape] = {}
        # The first record of each module's inputs and outputs, and its place among its rank's.
        self._calls: dict[tuple[Role, str], tuple[int, StoredRecord]] = {}
        for records in side.by_rank.values():
            for place, (site, stored) in enumerate(records.items()):
                if site.role is Role.PARAM and stored.leaves:
                    self.shapes[site.name] = samples.whole_shape(stored.leaves[0])
                elif site.role in (Role.INPUT, Role.OUTPUT) and stored.leaves:
                    self._calls.setdefault((site.role, site.name), (place, stored))
        self._matrices: dict[str, list[tuple[str, Shape]]] = {}
        for name, shape in self.shapes.items():
            for module in _near_ancestors(parent_of(parent_of(name))) if len(shape) == 2 else ():
                self._matrices.setdefault(module, []).append((parent_of(name), shape))

    def _scores(self, router: str, shape: Shape) -> tuple[int, int] | None:
        """Return how many scores a module gives each vector, and the vectors' width."""
        made, given = (self._calls.get((role, router)) for role in (Role.OUTPUT, Role.INPUT))
        width = given[1].leaves[0].shape[-1:] if given and dtypes.noise(given[1].leaves[0].dtype) else ()
        if not (made and width and width[0] in shape):
            return None
        count = shape[shape.index(width[0]) - 1]
        return (
            (count, width[0])
            if count > 1 and any(leaf.shape[-1:] == (count,) for leaf in made[1].leaves)
            else None
        )

    def _takes_rows_after(
        self, router: str, experts: str, count: int, is_list: bool, scores: tuple[int, int]
    ) -> bool:
        names = [f"{experts}.{number}" for number in range(count)] if is_list else [experts]
        calls = list(filter(None, (self._calls.get((Role.INPUT, name)) for name in names)))
        if is_inside(router, experts) or not calls:  # The mixture's own code uses the weights.
            return not is_list
        made = self._calls[Role.OUTPUT, router][1]
        # Layers in a row would each take what the one before has made.
        handed_on = {leaf.signature for name in [router, *names] for leaf in self._outputs(name)}
        return all(
            (stored.rank != made.rank or stored.record.seq > made.record.seq)
            and stored.leaves[0].shape[-1:] == scores[1:]
            and (not is_list or len(stored.leaves[0].shape) == 2)
            and (stored.leaves[0].signature not in handed_on or not stored.leaves[0].size)
            for _, stored in calls
        )

    def _outputs(self, name: str) -> list[Leaf]:
        return self._calls[Role.OUTPUT, name][1].leaves if (Role.OUTPUT, name) in self._calls else []

    def mixture(self, experts: str, held: int, is_list: bool, widths: set[int]) -> Mixture | None:
        for module in _near_ancestors(experts):
            for router, shape in self._matrices.get(module, ()) if module != experts or not is_list else ():
                scores = None if module != experts and is_inside(router, experts) else self._scores(router, shape)
                if (
                    not scores
                    or scores[0] % held
                    or scores[0] > held * self._world_size
                    or scores[1] not in widths
                ):
                    continue
                if self._takes_rows_after(router, experts, held, is_list, scores):
                    return Mixture(module, router, experts, scores[0], is_list)
        return None


def find_mixtures(sides: Sides) -> list[Mixture]:
    found: dict[str, Mixture] = {}
    for model in map(_Model, sides[::-1]):
        for group in sorted(_groups(model.shapes), key=lambda group: -group[1]):
            if mixture := model.mixture(*group):
                found.setdefault(mixture.name, mixture)
    return list(found.values())


def routers_differ(mixtures: list[Mixture], sides: Sides) -> bool:
    """Whether tokens may have gone to other experts on one side."""
    routers = {mixture.router for mixture in mixtures}
    source, baseline = (
        [
            (rank, site, [leaf.signature for leaf in stored.leaves])
            for rank, records in sorted(side.by_rank.items() if routers else ())
            for site, stored in records.items()
            if site.role is Role.OUTPUT and site.name in routers
        ]
        for side in sides
    )
    return source != baseline


def _weights(records: dict[Site, StoredRecord], mixture: Mixture) -> dict[int, StoredRecord]:
    """Return the first weight of each expert that a rank holds, by its number there."""
    weights: dict[int, StoredRecord] = {}
    for site, stored in records.items():
        if site.role is Role.PARAM and (expert := mixture.expert_of(site.name)):
            weights.setdefault(int(expert.rpartition(".")[2]), stored)
    return weights


def _global_numbers(side: Side, other: Side, mixture: Mixture) -> dict[int, list[int]]:
    """Return, by rank, which expert each of its own is. Empty unless each rank numbers its own from 0."""
    held = {rank: own for rank, records in sorted(side.by_rank.items()) if (own := _weights(records, mixture))}
    if not held or len({tuple(own) for own in held.values()}) > 1:
        return {}
    keys: dict[int, Hashable] = {rank: own[min(own)].leaves[0].signature for rank, own in held.items()}
    kinds, size = list(dict.fromkeys(keys.values())), len(next(iter(held.values())))
    if len(kinds) < 2 or len(kinds) * size != mixture.size:
        return {}
    norms = {
        number: stored.leaves[0].stats.norm or 0
        for records in other.by_rank.values()
        for number, stored in _weights(records, mixture).items()
    }
    in_a_row = {rank: [kinds.index(key) * size + own for own in range(size)] for rank, key in keys.items()}
    dealt = {rank: [own * len(kinds) + kinds.index(key) for own in range(size)] for rank, key in keys.items()}

    def distance(numbers: dict[int, list[int]]) -> float:
        pairs = (pair for rank, own in held.items() for pair in zip(own.values(), numbers[rank]))
        return sum(abs((stored.leaves[0].stats.norm or 0) - norms.get(number, 0)) for stored, number in pairs)

    return min(in_a_row, dealt, key=distance) if len(norms) == mixture.size else in_a_row


def number_globally(mixture: Mixture, side: Side, other: Side) -> bool:
    """Give the experts of a list the numbers that their router knows them by. Return whether any changed."""
    numbers = _global_numbers(side, other, mixture) if mixture.is_list else {}

    def renamed(site: Site, own: list[int]) -> Site:
        expert = mixture.expert_of(site.name)
        if expert is None:
            return site
        return site._replace(
            name=f"{mixture.experts}.{own[int(expert.rpartition('.')[2])]}{site.name[len(expert) :]}"
        )

    for rank, own in numbers.items():
        side.by_rank[rank] = {renamed(site, own): stored for site, stored in side.by_rank[rank].items()}
    return bool(numbers)
