"""Rewrites the records of one code base as the other would have made them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping

from msgspec import structs

from easy_debug.analysis.by_value.modules import Called, Counterpart, ModuleMap
from easy_debug.analysis.by_value.origins import Origin, made
from easy_debug.analysis.by_value.weights import WeightMap
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.store.runs.stored_record import StoredRecord

Calls = dict[str, Called]


def _renamed(stored: StoredLeaf, path: str) -> StoredLeaf:
    leaf = structs.replace(stored.leaf, path=path, producers=(), maybe=())
    return StoredLeaf(leaf, stored.file, stored.reason, stored.siblings, stored.value)


def _leaf_at(stored: StoredRecord, path: str) -> StoredLeaf | None:
    return next((stored.stored(leaf) for leaf in stored.leaves if leaf.path == path), None)


def _users(counterparts: Mapping[str, list[str]]) -> dict[str, list[str]]:
    users: dict[str, list[str]] = {}
    for name, others in counterparts.items():
        for other in dict.fromkeys(others):
            users.setdefault(other, []).append(name)
    return users


class Translation:
    """Into the target's names and shapes. What has no counterpart is dropped."""

    def __init__(self, target: Mapping[str, Assembly], other: Mapping[str, Assembly], calls: tuple[Calls, Calls]):
        self.weights, self._calls = WeightMap(target, other), calls
        self.modules = ModuleMap(self.weights, calls)
        weights = {name: [piece.name for piece in origin.pieces] for name, origin in self.weights.origins.items()}
        inputs, outputs = (
            {name: each.modules for name, each in side.items()}
            for side in (self.modules.inputs, self.modules.outputs)
        )
        # For state, inputs and outputs: the other side's names that each name is made of, and the reverse.
        self._sources = {Role.PARAM: weights, Role.INPUT: inputs, Role.OUTPUT: outputs}
        self._users = {kind: _users(sources) for kind, sources in self._sources.items()}

    def has(self, role: Role, name: str) -> bool:
        """Whether one of the target's values has a counterpart."""
        kind = _kind(role)
        return kind is None or name in self._sources[kind]

    @property
    def pairs_outputs(self) -> bool:
        """Whether the two models return something that can be compared."""
        return bool(self.modules.paths("", Role.OUTPUT, self._calls[1].get("", Called("")).outputs, None))

    def _of_state(self, origin: Origin, parts: list[StoredRecord]) -> Iterator[StoredLeaf]:
        for leaf in parts[0].leaves:
            leaves = list(filter(None, (_leaf_at(part, leaf.path) for part in parts)))
            if origin.is_plain or not leaf.shape:
                yield _renamed(leaves[0], leaf.path)
            elif [each.leaf.shape for each in leaves if each.has_value] == [
                piece.shape for piece in origin.pieces
            ]:
                yield made(origin, leaves, leaf.path)

    def _of_call(self, name: str, counterpart: Counterpart, parts: list[StoredRecord]) -> Iterator[StoredLeaf]:
        role, origin = _kind(parts[0].record.role) or Role.OUTPUT, counterpart.origin
        called = self._calls[1].get(counterpart.modules[0], Called(""))
        width = origin and origin.shape[origin.axis]
        paths = self.modules.paths(name, role, called.inputs if role is Role.INPUT else called.outputs, width)
        for leaf in parts[0].leaves:
            if parts[0].record.is_model_input and (leaf.path in paths or leaf.path not in paths.values()):
                yield _renamed(parts[0].stored(leaf), paths.get(leaf.path, leaf.path))
            elif leaf.path in paths and origin is None:
                yield _renamed(parts[0].stored(leaf), paths[leaf.path])
            elif leaf.path in paths and origin and width:
                leaves = list(filter(None, (_leaf_at(part, leaf.path) for part in parts)))
                if _fit(leaves, origin, leaf):
                    yield made(origin._replace(shape=(*leaf.shape[:-1], width)), leaves, paths[leaf.path], True)

    def _translated(self, kind: Role, name: str, parts: list[StoredRecord]) -> list[StoredLeaf]:
        if kind is Role.PARAM:
            return list(self._of_state(self.weights.origins[name], parts))
        return list(
            self._of_call(name, (self.modules.inputs if kind is Role.INPUT else self.modules.outputs)[name], parts)
        )

    def records(self, index: Index, records: list[Record]) -> list[Record]:
        """Take one process's records of a step. One that is made of several stands where the last of them did."""
        seen: dict[Hashable, StoredRecord] = {}
        counts: Counter[Hashable] = Counter()
        translated = []
        for record in records:
            kind = _kind(record.role)
            if kind is None:
                translated += [record] * (record.role is not Role.UPDATE)
                continue
            when = record.role, record.is_eval, record.generating, record.micro, record.call
            turn = counts[when, record.name] = counts[when, record.name] + 1
            seen[when, record.name, turn] = StoredRecord(record, index)
            for name in self._users[kind].get(record.name, ()):
                keys = [(when, other, turn) for other in self._sources[kind][name]]
                if all(key in seen for key in keys) and (
                    leaves := self._translated(kind, name, [seen[key] for key in keys])
                ):
                    translated.append(seen[keys[0]].with_leaves(leaves, name=name, seq=record.seq).record)
        return translated


def _fit(leaves: list[StoredLeaf], origin: Origin, first: Leaf) -> bool:
    shapes = [(*first.shape[:-1], piece.total) for piece in origin.pieces]
    return [each.leaf.shape for each in leaves if each.has_value] == shapes


def _kind(role: Role) -> Role | None:
    if role.traits.of_call:
        return Role.INPUT if role is Role.INPUT else Role.OUTPUT
    return Role.PARAM if role.traits.of_parameter or role is Role.BUFFER else None
