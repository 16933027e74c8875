"""`torch.distributed.checkpoint`: with one `.metadata`, with one for each rank, or as safetensors with none."""

from __future__ import annotations

import json
import os
import re
from typing import Any

from easy_debug.base.errors import EasyDebugError
from easy_debug.store.formats import safetensors
from easy_debug.store.formats.archive import Archive
from easy_debug.store.formats.buffers import Cursor, beside, open_buffer
from easy_debug.store.formats.joining import Joiner, Piece, agreed
from easy_debug.store.formats.pickled_torch import TorchBuilders
from easy_debug.store.formats.pickles import read_pickle
from easy_debug.store.formats.torch_files import read_torch_zip, torch_folder
from easy_debug.tensors.dense import Dense

# What `use_collectives=False` has each rank write.
RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_RANK_DATA = re.compile(r"__(\d+)_\d+\.distcp")
# The entry of a safetensors header that says where each shard lies.
SHARDING_INFO = "DCP_SHARDING_INFO"


class _Chunks:
    """Reads the chunks that one metadata file points to."""

    def __init__(self, path: str):
        self._path = path
        self._buffers: dict[str, Any] = {}
        self._safetensors: dict[str, dict[str, Dense]] = {}

    def read(self, name: str, where: Any) -> Any:
        file = where.relative_path
        if where.fields.get("transform_descriptors"):
            raise EasyDebugError("it was saved through a compression extension, which is not supported")
        if file not in self._buffers:
            self._buffers[file] = open_buffer(beside(self._path, file))
        buffer = self._buffers[file]
        if safetensors.is_safetensors(buffer[where.offset : where.offset + 10]):
            if file not in self._safetensors:
                self._safetensors[file] = safetensors.read_safetensors(buffer, where.offset)
            return self._safetensors[file][name]
        archive = Archive(buffer, where.offset, where.offset + where.length)
        chunk = read_torch_zip(archive, torch_folder(archive) or "", TorchBuilders())
        if isinstance(chunk, Dense):
            chunk.storage = None
        return chunk


def read_with_metadata(paths: list[str]) -> dict[str, Any]:
    shapes: dict[str, Any] = {}
    chunks: dict[str, list[tuple[str, Any, Any]]] = {}
    for path in paths:
        metadata, reader = read_pickle(Cursor(open_buffer(path)), TorchBuilders().table()), _Chunks(path)
        for name, entry in metadata.state_dict_metadata.items():
            if shapes.setdefault(name, entry.fields.get("size")) != entry.fields.get("size"):
                raise EasyDebugError(f"its ranks saved {name} in different shapes. Give one checkpoint's files.")
        for key, where in metadata.storage_data.items():
            chunk = where.relative_path, reader.read(key.fqn, where), key.fields.get("offset")
            chunks.setdefault(key.fqn, []).append(chunk)
    joiner, values = Joiner(), {}
    for name, shape in shapes.items():
        if shape is None and name in chunks:
            values[name] = agreed([chunk[:2] for chunk in chunks[name]])
        else:
            values[name] = joiner.join(name, shape, [Piece.at(*chunk) for chunk in chunks.get(name, ())])
    return values


def read_without_collectives(folder: str) -> dict[str, Any]:
    names = os.listdir(folder)
    ranks = [
        int(match[1]) for name in names if (match := RANK_METADATA.fullmatch(name) or _RANK_DATA.fullmatch(name))
    ]
    anchor = os.path.join(folder, ".")
    return read_with_metadata([beside(anchor, f"__{rank}.metadata") for rank in range(max(ranks) + 1)])


def read_as_safetensors(files: dict[str, Any]) -> dict[str, Any]:
    """Take each file's buffer by its name. No file has the whole shapes, so they end where the last shards do."""
    pieces: dict[str, list[Piece]] = {}
    for file, buffer in files.items():
        offsets = json.loads(safetensors.read_metadata(buffer)[SHARDING_INFO])
        for name, dense in safetensors.read_safetensors(buffer).items():
            pieces.setdefault(name, []).append(Piece.at(file, dense, offsets[name]["saved_offsets"]))
    joiner, values = Joiner(), {}
    for name, shards in pieces.items():
        shape = [
            max(along[-1] + 1 if len(along) else 0 for along in dim) for dim in zip(*(s.region for s in shards))
        ]
        values[name] = joiner.join(name, shape, shards)
    return values
