"""Files that each rank wrote with `torch.save`, and that hold its shards of DTensors or ShardedTensors."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec import structs

from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import name_ranks
from easy_debug.schema.layouts import MeshShard
from easy_debug.store.formats.joining import Joiner, Piece, agreed
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.shards import shard_region
from easy_debug.tensors.trees import CLASS_KEY, SCALARS, Disputed, StandIn, normalise

# How a pickle of any protocol names the two classes.
_SHARD_CLASS = re.compile(rb"torch\.distributed\.[\w.]+.{1,8}?(DTensor|ShardedTensor)", re.DOTALL)
_REDUCTIONS: dict[str, Any] = {"sum": np.sum, "avg": np.mean, "max": np.max, "min": np.min}
# A file's value, and the mesh of each DTensor's shard in it.
Reader = Callable[[str], tuple[Any, dict[Dense, StandIn]]]


def names_shards(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"\x80")) and _SHARD_CLASS.search(head) is not None


def family_of(name: str) -> str:
    """Return what the names of one checkpoint's files have in common."""
    return re.sub(r"\d+", "N", os.path.splitext(name)[0])


def _size(extents: Any) -> int:
    return math.prod(map(_size, extents)) if isinstance(extents, tuple) else extents


def _mesh_shape(mesh: StandIn) -> tuple[int, ...]:
    """Torch first pickled a tensor of ranks, then a layout with a shape, and now one with axes."""
    if "_layout" not in mesh.fields:
        return mesh.mesh.shape
    layout = mesh.fields["_layout"].fields
    return tuple(map(_size, [axis.shape for axis in layout["axes"]] if "axes" in layout else layout["shape"]))


def _is_sharded_tensor(tree: Any) -> bool:
    return type(tree) is dict and str(tree.get(CLASS_KEY)).endswith(".sharded_tensor.api.ShardedTensor")


@dataclass(eq=False)
class _File:
    name: str
    tree: Any
    # Of each DTensor's shard, with its place on the mesh.
    layouts: dict[Dense, MeshShard] = field(default_factory=dict)
    # The rank that wrote it, and all ranks that it knows of.
    rank: int | None = None
    world: set[int] = field(default_factory=set)

    def learn_meshes(self, meshes: dict[Dense, StandIn]) -> None:
        for shard, mesh in meshes.items():
            assert isinstance(shard.layout, MeshShard)
            coordinate = mesh.fields["_coordinate_on_dim"]
            self.layouts[shard] = structs.replace(
                shard.layout, mesh=_mesh_shape(mesh), coordinate=None if coordinate is None else tuple(coordinate)
            )
        for root in {mesh.fields.get("_root_mesh") or mesh for mesh in meshes.values()}:
            ranks = root.fields["_rank_map" if "_rank_map" in root.fields else "mesh"].values()
            self.world.update(ranks.ravel().tolist())
            if (coordinate := root.fields["_coordinate_on_dim"]) is not None:
                self.rank = int(ranks.reshape(_mesh_shape(root))[tuple(coordinate)])

    def learn_groups(self, tree: Any) -> None:
        if _is_sharded_tensor(tree):
            group = tree["__state__"][2]
            self.rank = group["global_rank"]
            self.world.update(range(group["global_world_size"]))
        elif type(tree) in (dict, list, tuple):
            for child in tree.values() if type(tree) is dict else tree:
                self.learn_groups(child)


Copies = list[tuple[_File, Any]]


def _of_terms(name: str, layout: MeshShard, terms: list[Dense | Disputed]) -> Dense | Disputed:
    """Reduce the terms of a Partial placement."""
    ops = {placement.op for placement in layout.parsed_placements() if placement.op}
    wholes = [term for term in terms if isinstance(term, Dense)]
    if len(terms) == 1 or len(wholes) < len(terms):
        return next((term for term in terms if isinstance(term, Disputed)), terms[0])
    if len(ops) > 1 or not ops <= _REDUCTIONS.keys() or wholes[0].dtype not in dtypes.NATIVE:
        raise EasyDebugError(f"the terms of {name} cannot be reduced here. Redistribute it before it is saved.")
    reduced = _REDUCTIONS[ops.pop()]([whole.values() for whole in wholes], axis=0)
    return Dense(np.asarray(reduced, wholes[0].raw.dtype), is_tensor=True)


class _Merger:
    def __init__(self) -> None:
        self._joiner = Joiner()

    def merge(self, copies: Copies, path: tuple[Any, ...] = ()) -> Any:
        """A key that only some ranks have is theirs, as a pipeline stage's is."""
        name, trees = ".".join(map(str, path)) or "the value", [tree for _, tree in copies]
        if all(map(_is_sharded_tensor, trees)):
            return self._sharded_tensor(name, copies)
        if all(isinstance(tree, Dense) for tree in trees):
            return self._tensor(name, copies)
        if all(type(tree) is dict for tree in trees):
            keys = dict.fromkeys(key for tree in trees for key in tree)
            return {key: self.merge([(f, t[key]) for f, t in copies if key in t], (*path, key)) for key in keys}
        are_alike = all(type(tree) in (list, tuple) and len(tree) == len(trees[0]) for tree in trees)
        if are_alike and not all(type(child) in SCALARS for child in trees[0]):
            children = (self.merge([(f, t[n]) for f, t in copies], (*path, n)) for n in range(len(trees[0])))
            return type(trees[0])(children)
        return agreed([(file.name, tree) for file, tree in copies])

    def _sharded_tensor(self, name: str, copies: Copies) -> Dense | Disputed:
        pieces = [
            Piece.at(file.name, shard["tensor"], shard["metadata"]["shard_offsets"])
            for file, tree in copies
            for shard in tree["__state__"][0]
        ]
        return self._joiner.join(name, copies[0][1]["__state__"][1]["size"], pieces)

    def _tensor(self, name: str, copies: Copies) -> Any:
        """Stages that share a weight may each cut it in their own way, or hold it whole."""
        wholes = [(file.name, dense) for file, dense in copies if dense not in file.layouts]
        by_cut: dict[MeshShard, Copies] = {}
        for file, dense in copies:
            if dense in file.layouts:
                by_cut.setdefault(structs.replace(file.layouts[dense], coordinate=None), []).append((file, dense))
        wholes += [(shards[0][0].name, self._dtensor(name, cut, shards)) for cut, shards in by_cut.items()]
        return agreed(wholes)

    def _dtensor(self, name: str, cut: MeshShard, shards: Copies) -> Dense | Disputed:
        placed = [(file, dense, file.layouts[dense]) for file, dense in shards if file.layouts[dense].coordinate]
        if len({layout.coordinate for *_, layout in placed}) < math.prod(cut.mesh):
            raise EasyDebugError(f"not all ranks of its mesh saved {name}. Give the files of one checkpoint.")
        by_term: dict[tuple[int, ...], list[Piece]] = {}
        for file, dense, layout in placed:
            region = shard_region(layout)
            shape = tuple(map(len, region))
            if dense.shape != shape and (dense.size or math.prod(shape)):
                raise EasyDebugError(
                    f"{file.name} holds {list(dense.shape)} of {name}, where its placements give {list(shape)}. "
                    "Save full_tensor() instead."
                )
            axes = zip(layout.coordinate or (), layout.parsed_placements())
            term = tuple(at for at, placement in axes if placement.op)
            by_term.setdefault(term, []).append(Piece(file.name, dense, region))
        return _of_terms(name, cut, [self._joiner.join(name, cut.shape, pieces) for pieces in by_term.values()])


def _without_rank(file: _File) -> str:
    return re.sub(rf"(.*)(?<!\d)0*{file.rank}(?!\d)", r"\1N", os.path.splitext(file.name)[0])


def _checkpoints(files: list[_File]) -> dict[str, list[_File]]:
    """A rank that wrote twice under one family's name shows that another number in it counts steps."""
    if len({file.rank for file in files}) == len(files):
        return {"": files}
    ranks = [(family_of(file.name), file.rank) for file in files if file.rank is not None]
    has_steps = len(set(ranks)) < len(ranks)
    checkpoints: dict[str, list[_File]] = {}
    for file in files:
        checkpoints.setdefault(_without_rank(file) if has_steps else family_of(file.name), []).append(file)
    return checkpoints


def read_rank_files(names: Iterable[str], read: Reader) -> Any:
    """Return the joined value; or, if the ranks saved several, such as a model and its optimizer, a dict of them."""
    files = []
    for name in names:
        value, meshes = read(name)
        files.append(file := _File(name, normalise(value)))
        file.learn_meshes(meshes)
        file.learn_groups(file.tree)
    merger, values = _Merger(), {}
    for family, members in _checkpoints(files).items():
        if absent := set().union(*(file.world for file in members)) - {file.rank for file in members}:
            raise EasyDebugError(
                f"beside {members[0].name}, no file holds the shards of {name_ranks(sorted(absent))}. "
                "Copy every rank's file into the folder."
            )
        values[family] = merger.merge([(file, file.tree) for file in members])
    return values if len(values) > 1 else values.popitem()[1]
