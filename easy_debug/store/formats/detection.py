"""Tells a file's format by its content, and reads it."""

from __future__ import annotations

import contextlib
import copy
import io
import os
import pickle
import re
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from easy_debug.base.errors import DamagedError, EasyDebugError, NotFoundError, describe, not_found
from easy_debug.base.text import count, decode_text, wide_encoding
from easy_debug.store.formats import (
    checkpoints,
    distributed_checkpoints,
    numpy_files,
    rank_files,
    safetensors,
    text_files,
    text_tables,
    torch_files,
)
from easy_debug.store.formats.archive import Archive
from easy_debug.store.formats.buffers import open_buffer
from easy_debug.store.formats.pickled_torch import TorchBuilders
from easy_debug.store.sources import is_remote, read_remote_file
from easy_debug.tensors import tables, torch_tensors
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.trees import MAX_DEPTH, UNSEEN_PREFIX, Disputed, StandIn, normalise

_BINARY = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle", ".npy", ".npz", ".safetensors", ".distcp")
_LINES = (".jsonl", ".ndjson")
# What Python prints for an object that has no repr of its own.
_BARE_REPR = re.compile(r"<(\w+ )?[\w.<>]+ object\b.*>")
_COMPRESSED = {b"\x1f\x8b": "gzip", b"BZh9": "bzip2", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


@dataclass
class Contents:
    value: Any
    format: str
    # Whether torch would load a kind of tensor that `value` only stands for.
    unusual: bool = False
    meshes: dict[Dense, StandIn] = field(default_factory=dict)
    # The same value by its columns, and the text that these were read from.
    table: tables.Table | None = None
    text: str | None = None
    # Of a folder of shards: the names of the other files in it, and what the shards cannot tell.
    others: list[str] | None = None
    caveat: str = ""


@contextlib.contextmanager
def _blaming(path: str) -> Iterator[None]:
    """Whatever a file does to a parser becomes one line that names the file."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except NotFoundError:
        raise
    except FileNotFoundError:
        raise not_found(path) from None
    except RecursionError:
        raise EasyDebugError(f"{path}: it is nested more than {MAX_DEPTH} levels deep") from None
    except EasyDebugError as error:
        remedy = ". Copy or save it again." if isinstance(error, DamagedError) else ""
        raise EasyDebugError(str(error) if str(error).startswith(path) else f"{path}: {error}{remedy}") from None
    except OSError as error:
        raise EasyDebugError(f"{path}: cannot be read: {error.strerror or error}") from None
    except Exception as error:
        raise EasyDebugError(f"{path}: it is damaged ({describe(error)}). Copy or save it again.") from None


def _refuse_unreadable(head: bytes, suffix: str) -> None:
    if not head and suffix != ".txt":
        raise EasyDebugError("it is empty (0 bytes). Copy or save it again.")
    if head.startswith(b"version https://git-lfs"):
        raise EasyDebugError("it is a Git LFS pointer, not the data. Run `git lfs pull`.")


def _parse_zip(buffer: Any, suffix: str) -> Contents:
    archive = Archive(buffer)
    if folder := torch_files.torch_folder(archive):
        builders = TorchBuilders()
        value = torch_files.read_torch_zip(archive, folder, builders)
        return Contents(value, "torch", builders.unusual, builders.meshes)
    if suffix == ".npz" or any(name.endswith(".npy") for name in archive.members):
        return Contents(numpy_files.read_npz(archive), "npz")
    raise EasyDebugError("it is a zip file that neither torch nor NumPy wrote. Unpack it first.")


def _parse_pickle(buffer: Any) -> Contents:
    builders = TorchBuilders()
    value, legacy = torch_files.read_pickle_or_legacy(buffer, builders)
    return Contents(value, "torch legacy" if legacy else "pickle", builders.unusual, builders.meshes)


def parse(buffer: Any, path: str) -> Contents:
    head, suffix = bytes(buffer[:512]), os.path.splitext(path)[1].lower()
    _refuse_unreadable(head, suffix)
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _parse_zip(buffer, suffix)
    if head.startswith(numpy_files.MAGIC):
        return Contents(numpy_files.read_npy_file(buffer), "npy")
    if safetensors.is_safetensors(head):
        return Contents(safetensors.read_safetensors(buffer), "safetensors")
    for magic, tool in _COMPRESSED.items():
        if head.startswith(magic):
            raise EasyDebugError(f"it is compressed with {tool}. Unpack it first.")
    if re.match(rb"\x80[\x02-\x05]|L119547037146038801333356L", head):
        return _parse_pickle(buffer)
    if suffix not in (".txt", ".json", *_LINES) and (suffix in _BINARY or buffer[-1:] == b"."):
        # Pickle protocols 0 and 1 have no mark, so this is a guess.
        with contextlib.suppress(Exception):
            return _parse_pickle(buffer)
    return _parse_text(buffer, head, path, suffix)


def _parse_text(buffer: Any, head: bytes, path: str, suffix: str) -> Contents:
    wide = wide_encoding(head)
    like_json = head.decode(wide or "utf-8-sig", "ignore").lstrip().startswith(("{", "["))
    unknown = DamagedError("it is truncated, or not a torch, NumPy, safetensors, pickle, JSON or text file")
    if (b"\0" in head and not wide) or (suffix in _BINARY and not like_json):
        raise unknown
    text = decode_text(bytes(buffer))
    declared = suffix in (".json", *_LINES)
    if declared or like_json:
        try:
            value = text_files.read_json(text, lines=suffix in _LINES)
        except EasyDebugError:
            if declared or suffix in _BINARY:
                raise
        else:
            if path.endswith(".index.json") and isinstance(value, dict) and "weight_map" in value:
                shards = checkpoints.read_hub_shards(path, value["weight_map"], _read_shard)
                return Contents(shards, "sharded checkpoint")
            return Contents(value, "JSON")
    return Contents(text_files.read_text(text.replace("\r\n", "\n")), "text")


def _read_shard(path: str) -> Any:
    if path.endswith(".json"):
        raise EasyDebugError("it names another index as a shard")
    return read_contents(path).value


def _load_for_real(buffer: Any, contents: Contents) -> Any:
    file = io.BytesIO(buffer)
    if contents.format in ("npy", "npz"):
        loaded = np.load(file, allow_pickle=True)
        return dict(loaded) if contents.format == "npz" else loaded
    # As `python -m` would, so that the user's own modules are found.
    sys.path.append(os.getcwd())
    try:
        if contents.format == "pickle":
            return pickle.load(file, encoding="latin1")
        import torch

        return torch.load(file, map_location="cpu", weights_only=False)
    except (ImportError, AttributeError) as error:
        raise EasyDebugError(f"it needs code that is not here ({error}). Leave out --allow-pickle.") from None
    finally:
        sys.path.pop()


def _has_stand_in(value: Any) -> bool:
    return any(isinstance(node, StandIn) for node in _nodes(value))


def _nodes(value: Any) -> Iterator[Any]:
    pending, seen = [value], set()
    while pending:
        node = pending.pop()
        if id(node) not in seen:
            seen.add(id(node))
            yield node
            if isinstance(node, Dense) and node.raw.dtype == object:
                pending.extend(node.raw.flat)
            elif isinstance(node, dict):
                pending.extend([*node, *node.values()])
            elif isinstance(node, (list, tuple, set, frozenset)):
                pending.extend(node)


def _read_rank_file(path: str) -> tuple[Any, dict[Dense, StandIn]]:
    contents = read_contents(path)
    return contents.value, contents.meshes


def _open_safetensors(path: str) -> Any:
    with _blaming(path):
        buffer = open_buffer(path)
        safetensors.read_safetensors(buffer)
        return buffer


def _read_folder(folder: str, allow_pickle: bool) -> Contents:
    checkpoint = checkpoints.checkpoint_entry(folder)
    if checkpoint is None:
        raise EasyDebugError("it is a folder, and not a checkpoint. Name a file in it.")
    paths = {name: os.path.join(folder, name) for name in checkpoint.files}
    if checkpoint.kind is checkpoints.Kind.ENTRY:
        return read_contents(paths[checkpoint.files[0]], allow_pickle)
    if checkpoint.kind is checkpoints.Kind.WITHOUT_COLLECTIVES:
        return Contents(distributed_checkpoints.read_without_collectives(folder), "distributed checkpoint")
    if checkpoint.kind is checkpoints.Kind.RANK_FILES:
        value = rank_files.read_rank_files(paths, lambda name: _read_rank_file(paths[name]))
        return Contents(value, f"{count(len(paths), 'rank file')}, joined", others=checkpoint.others)
    value = distributed_checkpoints.read_as_safetensors({name: _open_safetensors(paths[name]) for name in paths})
    caveat = "shards in safetensors do not record the whole shapes, so files that both sides lack may not show"
    return Contents(value, "distributed checkpoint", others=checkpoint.others, caveat=caveat)


def read_contents(path: str, allow_pickle: bool = False) -> Contents:
    with _blaming(path):
        if os.path.isdir(path):
            return _read_folder(path, allow_pickle)
        if os.path.basename(path) == ".metadata":
            return Contents(distributed_checkpoints.read_with_metadata([path]), "distributed checkpoint")
        buffer = read_remote_file(path) if is_remote(path) else open_buffer(path)
        contents = parse(buffer, path)
        if allow_pickle and _has_stand_in(contents.value):
            return Contents(_load_for_real(buffer, contents), contents.format)
        return contents


def _text_tree(text: str, path: str) -> Contents:
    table = text_tables.read_table(text, path.lower().endswith(text_tables.SUFFIXES))
    text = text.removesuffix("\n")
    if table is None:
        return Contents(UNSEEN_PREFIX + text if _BARE_REPR.fullmatch(text) else text, "text")
    return Contents(table.as_tree(), "text", table=table, text=text)


def read_tree(path: str, allow_pickle: bool = False) -> Contents:
    """Return a file as the tree that is viewed and compared."""
    contents = read_contents(path, allow_pickle)
    with _blaming(path):
        if contents.format == "text" and isinstance(contents.value, str):
            return _text_tree(contents.value, path)
        return replace(contents, value=normalise(contents.value))


def for_user(value: Any, done: dict[int, Any] | None = None) -> Any:
    """Put tensors and arrays in the place of each `Dense`, keeping shared and cyclic references."""
    done = {} if done is None else done
    if id(value) in done:
        return done[id(value)]
    result = value
    if isinstance(value, Disputed):
        raise EasyDebugError(f"{value}. Load one rank's file instead.")
    if isinstance(value, Dense):
        result = done[id(value)] = torch_tensors.to_user(value)
        for index in np.ndindex(value.shape) if value.raw.dtype == object else ():
            result[index] = for_user(result[index], done)
    elif isinstance(value, str):
        result = "".join([value, ""])
    elif isinstance(value, tuple):
        result = done[id(value)] = tuple(for_user(child, done) for child in value)
    elif isinstance(value, StandIn):
        result = done[id(value)] = copy.copy(value)
        vars(result).update({name: for_user(part, done) for name, part in vars(value).items()})
    elif isinstance(value, (dict, list)):
        result = done[id(value)] = copy.copy(value)
        for key in value if isinstance(value, dict) else range(len(value)):
            result[key] = for_user(value[key], done)
    return result


def load_file(path: str | os.PathLike[str], allow_pickle: bool = False) -> Any:
    """Return the value in a file. Objects of unknown classes are inert stand-ins unless `allow_pickle`."""
    path = os.fspath(path)
    contents = read_contents(path, allow_pickle)
    if contents.unusual and contents.format.startswith("torch"):
        import torch

        # Before 2.6, weights_only=True could be made to run code.
        with contextlib.suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if torch.__version__ >= "2.6":
                return torch.load(path, map_location="cpu", weights_only=True)
    with _blaming(path):
        return for_user(contents.value)
