"""Tells which kind of checkpoint a folder is, and reads the Hub's sharded ones."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from easy_debug.base.errors import EasyDebugError
from easy_debug.schema.file_names import INDEX_NAME
from easy_debug.store.formats import safetensors
from easy_debug.store.formats.buffers import beside
from easy_debug.store.formats.distributed_checkpoints import RANK_METADATA, SHARDING_INFO
from easy_debug.store.formats.rank_files import family_of, names_shards
from easy_debug.tensors.dense import Dense

_ENTRIES = (".metadata", "*.safetensors.index.json", "*.bin.index.json", "model.safetensors", "pytorch_model.bin")
_RANK_FOLDER = re.compile(r"rank_?\d+")
_DUMP = re.compile(r"step_-?\d+_.*_uuid_")
# A pickle names a class where it first needs it, and safetensors has its metadata first.
_HEAD = 1 << 20


class Kind(Enum):
    # One file, which may name others.
    ENTRY = "entry"
    WITHOUT_COLLECTIVES = "without collectives"
    AS_SAFETENSORS = "as safetensors"
    RANK_FILES = "rank files"


@dataclass
class Checkpoint:
    kind: Kind
    # By their names in the folder: its files, and the others that lie there.
    files: list[str] = field(default_factory=list)
    others: list[str] = field(default_factory=list)


def _names(folder: str, prefix: str = "") -> Iterator[str]:
    with os.scandir(os.path.join(folder, prefix)) as entries:
        for entry in entries:
            if entry.is_dir() and not prefix and _RANK_FOLDER.fullmatch(entry.name):
                yield from _names(folder, f"{entry.name}/")
            elif not entry.name.startswith("."):
                yield prefix + entry.name


def _head(path: str) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return b""
    with open(path, "rb") as file:
        head = file.read(16)
        is_tensors = head.startswith((b"PK", b"\x80")) or safetensors.is_safetensors(head)
        return head + file.read(_HEAD) if is_tensors else b""


def _of_shards(folder: str) -> Checkpoint | None:
    """A family's every file belongs to the checkpoint once one of them holds shards, so that a damaged one shows."""
    families: dict[tuple[str, str], list[str]] = {}
    for name in _names(folder):
        if INDEX_NAME.fullmatch(name) or _DUMP.search(name):
            return None
        families.setdefault((family_of(name), os.path.splitext(name)[1]), []).append(name)
    by_kind: dict[Kind | None, list[str]] = {}
    for _, names in sorted(families.items()):
        names.sort(key=lambda name: (len(name), name))
        kinds = (_kind_of(_head(os.path.join(folder, name))) for name in names)
        by_kind.setdefault(next(filter(None, kinds), None), []).extend(names)
    kind = next(filter(None, by_kind), None)
    if kind is None:
        return None
    return Checkpoint(kind, by_kind.pop(kind), [name for names in by_kind.values() for name in names])


def _kind_of(head: bytes) -> Kind | None:
    if safetensors.is_safetensors(head):
        return Kind.AS_SAFETENSORS if f'"{SHARDING_INFO}"'.encode() in head else None
    return Kind.RANK_FILES if names_shards(head) else None


def checkpoint_entry(folder: str) -> Checkpoint | None:
    """Return how a checkpoint folder is read, or None if the folder is not one."""
    for pattern in _ENTRIES:
        if found := sorted(glob.glob(pattern, root_dir=folder)):
            return Checkpoint(Kind.ENTRY, found[:1])
    if any(map(RANK_METADATA.fullmatch, glob.glob("*.metadata", root_dir=folder))):
        return Checkpoint(Kind.WITHOUT_COLLECTIVES)
    if glob.glob("*.distcp", root_dir=folder):
        raise EasyDebugError(f"{folder}: this checkpoint has no .metadata file; copy it from the host of rank 0")
    return _of_shards(folder)


def read_hub_shards(index: str, weight_map: dict[str, str], read: Callable[[str], Any]) -> dict[str, Any]:
    shards = {name: read(beside(index, name)) for name in dict.fromkeys(weight_map.values())}
    for key, name in weight_map.items():
        if key not in shards[name]:
            raise EasyDebugError(f"it lists {key} in {name}, which does not hold it")
        if isinstance(tensor := shards[name][key], Dense) and tensor.storage:
            tensor.storage = f"{name}/{tensor.storage}"
    return {key: shards[name][key] for key, name in weight_map.items()}
