"""Writes what `torch.save` would, faster, and says where each tensor's bytes lie."""

from __future__ import annotations

import functools
import math
import pickle
import struct
import zlib
from typing import Any

import numpy as np

from easy_debug.store.formats.pickled_torch import STORAGE_TYPES
from easy_debug.tensors.dense import Dense

_STORAGES = {
    dtype: f"ctorch\n{name}Storage\n".encode() for name, dtype in STORAGE_TYPES.items() if name != "Untyped"
}
_UNTYPED = b"ctorch.storage\nUntypedStorage\n"
_NO_HOOKS = b"\x89ccollections\nOrderedDict\n)R"
_VERSION_AND_DATE = struct.pack("<HHHHH", 45, 0, 0, 0, 33)
_ALIGNMENT = 64
_ZIP64_FROM = 0xFFFFFFFF
# The opcodes of pickle around a container's items.
_BRACKETS: dict[type, tuple[bytes, bytes]] = {dict: (b"}(", b"u"), list: (b"](", b"e"), tuple: (b"(", b"t")}


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return bytes((75, value))
    if -(2**31) <= value < 2**31:
        return struct.pack("<ci", b"J", value)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    return b"\x8a" + bytes([len(data)]) + data


def _text(value: str) -> bytes:
    data = value.encode("utf-8", "surrogatepass")
    return struct.pack("<cI", b"X", len(data)) + data


@functools.lru_cache(maxsize=1024)
def _tensor(dtype: str, shape: tuple[int, ...], size: int, key: int) -> bytes:
    """`size` is in bytes."""
    strides, stride = [], 1
    for length in reversed(shape):
        strides.append(_integer(stride))
        stride *= max(length, 1)
    typed = _STORAGES.get(dtype)
    return b"".join(
        [
            b"ctorch._utils\n_rebuild_tensor_v2\n((" if typed else b"ctorch._utils\n_rebuild_tensor_v3\n((",
            b"X\x07\0\0\0storage",
            typed or _UNTYPED,
            _text(str(key)),
            b"X\x03\0\0\0cpu",
            _integer(math.prod(shape) if typed else size),
            b"tQK\0(",
            *map(_integer, shape),
            b"t(",
            *reversed(strides),
            b"t",
            _NO_HOOKS,
            b"" if typed else f"ctorch\n{dtype}\n".encode(),
            b"tR",
        ]
    )


def _emit(tree: Any, keys: dict[int, int], out: list[bytes]) -> None:
    """Pickle a tree with only the opcodes that `weights_only=True` accepts."""
    kind = type(tree)
    if kind is Dense:
        out.append(_tensor(tree.dtype, tree.shape, tree.raw.nbytes, keys[id(tree)]))
    elif kind in _BRACKETS:
        opening, closing = _BRACKETS[kind]
        out.append(opening)
        for child in (part for pair in tree.items() for part in pair) if kind is dict else tree:
            _emit(child, keys, out)
        out.append(closing)
    elif kind is str:
        out.append(_text(tree))
    elif kind is int:
        out.append(_integer(tree))
    elif kind is float:
        out.append(struct.pack(">cd", b"G", tree))
    elif kind is complex:
        out.append(b"cbuiltins\ncomplex\n" + struct.pack(">cdcd", b"G", tree.real, b"G", tree.imag) + b"\x86R")
    elif kind is bytes:
        out.append(b"c_codecs\nencode\n" + _text(tree.decode("latin1")) + _text("latin1") + b"\x86R")
    else:
        out.append({None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}[tree])


@functools.lru_cache(maxsize=1024)
def _headers(name: bytes, size: int, position: int) -> tuple[bytes, bytes]:
    """Return what follows the CRC in a member's own header, and in its entry of the directory."""
    large = size >= _ZIP64_FROM or position >= _ZIP64_FROM
    sizes = struct.pack("<IIH", *[0xFFFFFFFF if large else size] * 2, len(name))
    extra = struct.pack("<HHQQ", 1, 16, size, size) if large else b""
    padding = -(position + 34 + len(name) + len(extra)) % _ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding
    wide = struct.pack("<HHQQQ", 1, 24, size, size, position) if large else b""
    tail = struct.pack("<HHHHII", len(wide), 0, 0, 0, 0, 0xFFFFFFFF if large else position)
    return sizes + struct.pack("<H", len(extra)) + name + extra, sizes + tail + name + wide


def torch_file(tree: Any, tensors: list[Dense], payloads: list[np.ndarray]) -> tuple[list[Any], list[int]]:
    """Return the file as parts to write, and the offset of each tensor's payload."""
    out = [b"\x80\x02"]
    _emit(tree, {id(dense): key for key, dense in enumerate(tensors)}, out)
    members: list[tuple[bytes, Any]] = [(b"archive/data.pkl", b"".join([*out, b"."]))]
    members += [(b"archive/data/%d" % key, payload) for key, payload in enumerate(payloads)]
    members += [(b"archive/byteorder", b"little"), (b"archive/version", b"3\n")]

    parts: list[Any] = []
    directory, offsets, position = [], [], 0
    for name, data in members:
        size, start = len(data), _VERSION_AND_DATE + zlib.crc32(data).to_bytes(4, "little")
        own, listed = _headers(name, size, position)
        header = b"PK\x03\x04" + start + own
        directory.append(b"PK\x01\x02\x2d\0" + start + listed)
        parts += (header, data)
        offsets.append(position + len(header))
        position += len(header) + size
    listing, count = b"".join(directory), len(members)
    ending = b""
    if position + len(listing) >= _ZIP64_FROM or count >= 0xFFFF:
        ending = struct.pack("<4sQHHIIQQQQ", b"PK\x06\x06", 44, 45, 45, 0, 0, count, count, len(listing), position)
        ending += struct.pack("<4sIQI", b"PK\x06\x07", 0, position + len(listing), 1)
        count, position = 0xFFFF, 0xFFFFFFFF
    ending += struct.pack("<4sHHHHIIH", b"PK\x05\x06", 0, 0, count, count, len(listing), position, 0)
    return [*parts, listing + ending], offsets[1:-2]
