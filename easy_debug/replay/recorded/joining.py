"""The ways in which the ranks' pieces of a value make a tensor of the reference's shape."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.analysis.resharding.recipes import Cell, Piece, Recipe, recipes
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.schema.layouts import FlatShard, MeshShard
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.roles import Role
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import samples
from easy_debug.tensors.fingerprint import as_array

# Positions in a flattened tensor, and its values there.
Samples = tuple[np.ndarray, np.ndarray]


def _read_once(stored: StoredRecord, leaf: Leaf) -> StoredLeaf:
    """A value is measured under each fit and then handed over."""
    lazy = stored.stored(leaf)
    return StoredLeaf(leaf, lazy.file, value=functools.cache(lazy.load)) if lazy.file else lazy


def _leaves(records: Iterable[StoredRecord], path: str) -> list[tuple[StoredRecord, Leaf]]:
    return [(stored, leaf) for stored in records for leaf in stored.leaves if leaf.path == path]


def ways_of_call(records: Sequence[StoredRecord], path: str, is_replicated: bool = False) -> list[Recipe]:
    """Take the records of one call. Where several backward passes made a gradient, it is their sum."""
    pieces, rounds = [], Counter[int]()
    for stored, leaf in _leaves(records, path):
        cell = Cell(0, rounds[stored.rank])
        rounds[stored.rank] += 1
        pieces.append(Piece(_read_once(stored, leaf), stored.rank, cell, 0, stored.record.layout_of(leaf)))
    if not pieces:
        return []
    role = Role.LOCAL_GRAD if max(rounds.values()) > 1 else records[0].record.role
    return recipes(pieces, role, "", is_replicated)


def ways_of_state(step: ModelStep, records: Sequence[StoredRecord], path: str = "") -> list[Recipe]:
    """Take the records of a weight, a buffer, or something that is cut as a weight is."""
    pieces, terms = [], Counter[int]()
    for stored, leaf in _leaves(records, path):
        record, rank = stored.record, stored.rank
        cell = Cell(step.shares.get(rank, 0), terms[rank])
        terms[rank] += record.role.traits.is_term
        forced = None if record.role.traits.is_term else step.model.options.layout(record.name, path)
        stage = step.stages.get(rank, 0) if record.stage is None else record.stage
        pieces.append(Piece(stored.stored(leaf), rank, cell, stage, forced or record.layout_of(leaf)))
    if not pieces:
        return []
    return recipes(pieces, Role.LOCAL_GRAD if records[0].record.role.traits.is_term else Role.PARAM, "")


def of_shape(ways: Iterable[Recipe], shape: Sequence[int]) -> list[Recipe]:
    return [way for way in ways if way.shape == tuple(shape)]


def has_values(whole: Assembly) -> bool:
    return all(leaf.has_value for leaf in whole.leaves())


def variant_on(whole: Assembly, ranks: Iterable[int]) -> int:
    """Return which of the replicas that disagree these ranks hold."""
    wanted = set(ranks)
    held = (
        number
        for tile in whole.tiles
        for number, copy in enumerate(tile.copies)
        if wanted.intersection(copy.ranks)
    )
    return max(held, default=0)


def extremes(whole: Assembly) -> tuple[float, float]:
    """Return the least and the largest element, by the index."""
    stats = [stored.leaf.stats for variant in range(whole.variants) for stored in whole.leaves(variant)]
    return min(each.min or 0.0 for each in stats), max(each.max or 0.0 for each in stats)


def first_replica(whole: Assembly) -> Assembly:
    return replace(whole, tiles=[replace(tile, copies=tile.copies[:1]) for tile in whole.tiles])


def sampled(whole: Assembly, variant: int = 0) -> Samples | None:
    """Return the elements that the index has of a tensor, or None if a piece has none."""
    places, values, seen = [], [], set()
    for tile in whole.tiles:
        stored = tile.copy(variant).stored
        if id(stored) in seen:  # A flat shard is several tiles.
            continue
        seen.add(id(stored))
        leaf = stored.leaf
        if leaf.samples is None:
            return None
        where, found = samples.decode(leaf)
        if leaf.shape and not isinstance(leaf.layout, (MeshShard, FlatShard)):
            indices = [as_array(held)[at] for held, at in zip(tile.region, np.unravel_index(where, leaf.shape))]
            where = np.ravel_multi_index(indices, whole.shape)
        places.append(where)
        values.append(found.astype(np.float64) * tile.weight)
    positions, slots = np.unique(np.concatenate(places), return_inverse=True)
    return positions, np.bincount(slots, np.concatenate(values), len(positions))
