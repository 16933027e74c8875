"""Checkpoints that are folders: the Hub's sharded ones, and `torch.distributed.checkpoint`."""

from __future__ import annotations

import glob
import math
import mmap
import os
from collections.abc import Callable
from typing import Any

from easy_debug.base.errors import DamagedError, EasyDebugError
from easy_debug.store.formats.archive import Archive
from easy_debug.store.formats.buffers import Cursor, array_in, open_buffer, scratch
from easy_debug.store.formats.pickled_torch import TorchBuilders
from easy_debug.store.formats.pickles import read_pickle
from easy_debug.store.formats.torch_files import read_torch_zip, torch_folder
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense, blocks

_ENTRIES = (".metadata", "*.safetensors.index.json", "*.bin.index.json", "model.safetensors", "pytorch_model.bin")


def checkpoint_entry(folder: str) -> str | None:
    """Return the file that a checkpoint folder is read by, or None if the folder is not one."""
    for pattern in _ENTRIES:
        if found := sorted(glob.glob(os.path.join(glob.escape(folder), pattern))):
            return found[0]
    if glob.glob(os.path.join(glob.escape(folder), "*.distcp")):
        raise EasyDebugError(f"{folder}: this checkpoint has no .metadata file; copy it from the host of rank 0")
    return None


def _beside(index: str, name: str) -> str:
    if os.path.isabs(name) or ".." in name.split("/"):
        raise EasyDebugError(f"it names {name}, which lies outside its folder")
    path = os.path.join(os.path.dirname(index), name)
    if not os.path.isfile(path):
        raise DamagedError(f"its shard {name} is missing")
    return path


def read_hub_shards(index: str, weight_map: dict[str, str], read: Callable[[str], Any]) -> dict[str, Any]:
    shards = {name: read(_beside(index, name)) for name in dict.fromkeys(weight_map.values())}
    for key, name in weight_map.items():
        if key not in shards[name]:
            raise EasyDebugError(f"it lists {key} in {name}, which does not hold it")
        if isinstance(tensor := shards[name][key], Dense) and tensor.storage:
            tensor.storage = f"{name}/{tensor.storage}"
    return {key: shards[name][key] for key, name in weight_map.items()}


def read_distributed_checkpoint(path: str) -> dict[str, Any]:
    metadata = read_pickle(Cursor(open_buffer(path)), TorchBuilders().table())
    files: dict[str, Any] = {}
    chunks: dict[str, list[tuple[Any, Any]]] = {}
    for key, where in metadata.storage_data.items():
        if where.fields.get("transform_descriptors"):
            raise EasyDebugError("it was saved through a compression extension, which is not supported")
        if where.relative_path not in files:
            files[where.relative_path] = open_buffer(_beside(path, where.relative_path))
        archive = Archive(files[where.relative_path], where.offset, where.offset + where.length)
        chunk = read_torch_zip(archive, torch_folder(archive) or "", TorchBuilders())
        if isinstance(chunk, Dense):
            chunk.storage = None
        chunks.setdefault(key.fqn, []).append((key.fields.get("offset"), chunk))

    shapes = {name: entry.fields.get("size") for name, entry in metadata.state_dict_metadata.items()}
    sizes = {}
    for name, shape in shapes.items():
        if name not in chunks or shape is not None and sum(c.size for _, c in chunks[name]) != math.prod(shape):
            raise EasyDebugError(f"its shards do not cover {name}")
        if shape is not None and len(chunks[name]) > 1:
            sizes[name] = -(-sum(chunk.raw.nbytes for _, chunk in chunks[name]) // 64) * 64
    space, used = scratch(sum(sizes.values())), 0
    values = {}
    for name, shape in shapes.items():
        values[name] = chunks[name][0][1]
        if name in sizes:
            values[name] = _assemble(space, used, shape, chunks[name])
            used += sizes[name]
    return values


def _assemble(space: Any, start: int, shape: tuple[int, ...], chunks: list[tuple[Any, Dense]]) -> Dense:
    dtype = chunks[0][1].dtype
    whole = array_in(space, start, dtypes.RAW[dtype], shape, dtype)
    whole.is_tensor = True
    for offset, chunk in chunks:
        for box in blocks(chunk.shape, 1 << 22):
            whole.raw[tuple(slice(s.start + o, s.stop + o) for s, o in zip(box, offset))] = chunk.raw_block(box)
            if isinstance(space, mmap.mmap):
                whole.release()
        chunk.release()
    return whole
