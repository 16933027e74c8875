"""Files as memory, without reading more than is used."""

from __future__ import annotations

import math
import mmap
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from easy_debug.base.errors import DamagedError, EasyDebugError
from easy_debug.base.text import byte_size
from easy_debug.tensors.dense import Dense

Buffer = bytes | mmap.mmap
# A map holds a file descriptor, and below this size it is no faster than a read.
MAP_FROM = 4 << 20
MAX_HEADER = 100_000_000
MAX_EXPANDED = 256 << 30


def open_buffer(path: str) -> Buffer:
    with open(path, "rb") as file:
        if os.fstat(file.fileno()).st_size < MAP_FROM:
            return file.read()
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def beside(index: str, name: str) -> str:
    """Return the path of a shard that an index names."""
    if os.path.isabs(name) or ".." in name.split("/"):
        raise EasyDebugError(f"it names {name}, which lies outside its folder")
    path = os.path.join(os.path.dirname(index), name)
    if not os.path.isfile(path):
        raise DamagedError(f"its shard {name} is missing")
    return path


def scratch(size: int) -> Any:
    """Return zeroed, writable memory; on disk if it is large."""
    if size < 8 * MAP_FROM:
        return bytearray(size)
    folder = tempfile.gettempdir()
    if size > min(MAX_EXPANDED, shutil.disk_usage(folder).free):
        raise EasyDebugError(
            f"it expands to {byte_size(size)}, more than {folder} has free or the limit of 256 GiB; set TMPDIR"
        )
    with tempfile.TemporaryFile() as file:
        file.truncate(size)
        return mmap.mmap(file.fileno(), size)


def pieces(buffer: Any, start: int, stop: int) -> Iterator[np.ndarray]:
    """Yield a stretch of a buffer piece by piece, without keeping it resident."""
    if stop > start:
        yield from array_in(buffer, start, np.dtype("u1"), [stop - start]).raw_chunks(1 << 20)


def array_in(
    buffer: Any, offset: int, raw: np.dtype, shape: Sequence[int], dtype: str | None = None, order: Any = "C"
) -> Dense:
    if offset < 0 or not all(type(size) is int and size >= 0 for size in shape):
        raise EasyDebugError("its header holds an impossible shape or offset")
    size = math.prod(shape) * raw.itemsize
    if offset + size > len(buffer):
        raise DamagedError(
            f"it is truncated: the header claims {size:,} bytes of data and {max(len(buffer) - offset, 0):,} follow"
        )
    if raw.hasobject or not size and math.prod(filter(None, shape)) > 1 << 40 or not raw.itemsize and all(shape):
        raise EasyDebugError("its header holds an impossible dtype or shape")
    array = np.ndarray(shape, raw, buffer, offset, order=order) if size else np.empty(shape, raw)
    return Dense(array, dtype, backing=buffer if isinstance(buffer, mmap.mmap) else None)


class Cursor:
    """A file-like window on a buffer."""

    def __init__(self, buffer: Any, start: int = 0, stop: int | None = None):
        self.buffer, self.start, self.position = buffer, start, start
        self.stop = len(buffer) if stop is None else min(stop, len(buffer))

    def read(self, size: int = -1) -> bytes:
        start = min(self.position, self.stop)
        self.position = self.stop if size < 0 else min(start + size, self.stop)
        return bytes(self.buffer[start : self.position])

    def tell(self) -> int:
        return self.position - self.start

    def seek(self, offset: int, whence: int = 0) -> int:
        position = (self.start, self.position, self.stop)[whence] + offset
        if position < self.start:
            raise OSError("seek before the start")
        self.position = position
        return self.tell()

    def seekable(self) -> bool:
        return True
