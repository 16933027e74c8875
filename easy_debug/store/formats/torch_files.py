"""Torch's zip and legacy files, TorchScript archives, and plain pickles that hold tensors."""

from __future__ import annotations

import struct
from typing import Any

from easy_debug.base.errors import DamagedError
from easy_debug.store.formats.archive import Archive
from easy_debug.store.formats.buffers import Cursor
from easy_debug.store.formats.pickled_torch import TorchBuilders, storage_dtype, storage_in
from easy_debug.store.formats.pickles import read_pickle
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.trees import StandIn

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C


def torch_folder(archive: Archive) -> str | None:
    """Return the folder inside a zip that torch wrote, if it did."""
    names = (name for name in archive.members if name.count("/") == 1 and name.endswith("/data.pkl"))
    return next((name.removesuffix("data.pkl") for name in names), None)


def read_torch_zip(archive: Archive, folder: str, builders: TorchBuilders) -> Any:
    big = f"{folder}byteorder" in archive.members and archive.read(f"{folder}byteorder") == b"big"

    def read(name: str) -> Any:
        def storage(key: tuple[Any, ...]) -> Dense:
            _, kind, member, device = key[:4]
            buffer, start, stop = archive.locate(f"{folder}{name}/{member}")
            dtype = storage_dtype(kind)
            size = (stop - start) // dtypes.RAW[dtype].itemsize
            return storage_in(buffer, start, size, dtype, ">" if big else "<", f"{name}/{member}", str(device))

        return read_pickle(Cursor(archive.read(f"{folder}{name}.pkl")), builders.table(), storage)

    value = read("data")
    if f"{folder}constants.pkl" not in archive.members:
        return value
    # TorchScript: the tensors, under the names of the module's state_dict().
    tensors = dict(_tensors_of(value, "", set()))
    return tensors | dict(_tensors_of(read("constants"), "CONSTANTS.", set()))


def _tensors_of(value: Any, prefix: str, seen: set[int]) -> Any:
    if isinstance(value, Dense):
        yield prefix[:-1], value
    elif isinstance(value, (StandIn, dict, list, tuple)) and id(value) not in seen:
        seen.add(id(value))
        fields = value.fields if isinstance(value, StandIn) else value
        for key, child in fields.items() if isinstance(fields, dict) else enumerate(fields):
            yield from _tensors_of(child, f"{prefix}{key}.", seen)


def read_pickle_or_legacy(buffer: Any, builders: TorchBuilders) -> tuple[Any, bool]:
    """Return the value, and whether the file is a legacy torch file."""
    cursor = Cursor(buffer)
    table = builders.table() | {
        "torch.storage._load_from_bytes": lambda data: read_pickle_or_legacy(data, builders)[0]
    }
    value = read_pickle(cursor, table)
    if type(value) is int and value == _LEGACY_MAGIC:
        return _read_legacy(cursor, builders), True
    # pickle.dump called in a loop: reading only the first would hide the rest.
    values = [value]
    while cursor.position < cursor.stop and cursor.buffer[cursor.position : cursor.position + 64].strip():
        values.append(read_pickle(cursor, table))
    return values if len(values) > 1 else value, False


def _read_legacy(cursor: Cursor, builders: TorchBuilders) -> Any:
    read_pickle(cursor)
    order = "<" if read_pickle(cursor).get("little_endian", True) else ">"
    # The storages follow the pickle, which alone says how wide their elements are. So read it twice.
    start = cursor.position
    kinds: dict[str, str] = {}
    read_pickle(
        cursor, persistent=lambda key: key[0] == "storage" and kinds.setdefault(key[2], storage_dtype(key[1]))
    )
    places = {}
    for name in read_pickle(cursor):
        header = cursor.read(8)
        if len(header) < 8:
            raise DamagedError("it is truncated: a storage is missing")
        (size,) = struct.unpack(f"{order}Q", header)
        places[name] = (cursor.position, size)
        cursor.position += size * dtypes.RAW[kinds[name]].itemsize

    def storage(key: tuple[Any, ...]) -> Any:
        if key[0] != "storage":
            return key[1]  # A module's class, saved with its source.
        dense = storage_in(cursor.buffer, *places[key[2]], kinds[key[2]], order, key[2], str(key[3]))
        if len(key) > 5 and key[5] is not None:
            _, offset, size = key[5]
            dense.raw = dense.raw[offset : offset + size]
        return dense

    return read_pickle(Cursor(cursor.buffer, start), builders.table(), storage)
