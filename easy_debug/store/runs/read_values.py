"""Reads recorded values, and tells damage from what was dropped on purpose."""

from __future__ import annotations

import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from easy_debug.base.errors import DamagedError, EasyDebugError, NoValueError
from easy_debug.schema.leaf import Leaf, Signature
from easy_debug.store.formats import detection
from easy_debug.store.formats.buffers import MAP_FROM, array_in, open_buffer, pieces
from easy_debug.store.sources import is_remote, is_safe_name, shared_source
from easy_debug.tensors import dtypes, fingerprint
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest, digest_bytes
from easy_debug.tensors.trees import flatten, normalise

DROPPED = "dropped by EASY_DUMP_KEEP_STEPS"


def raw_dtype(leaf: Leaf) -> np.dtype:
    return dtypes.RAW.get(leaf.dtype) or np.dtype(leaf.dtype)


def stored_size(leaf: Leaf) -> int:
    return leaf.size * raw_dtype(leaf).itemsize


@dataclass(slots=True)
class ValueFile:
    """A file of a run, as plain data that can go to another process."""

    place: str
    name: str
    size: int | None = None
    frame: str | None = None
    # Why the file may be gone without that being damage.
    excuse: str | None = None

    @property
    def path(self) -> str:
        return f"{self.place.rstrip('/')}/{self.name}"

    def damage(self, what: str) -> EasyDebugError:
        return DamagedError(f"{self.path} is damaged: it {what}")

    def fault(self, what: str) -> EasyDebugError:
        """Return the error for something that dropping the file on purpose could also cause."""
        return NoValueError(self.excuse) if self.excuse else self.damage(what)

    def missing(self) -> EasyDebugError:
        return NoValueError(self.excuse) if self.excuse else DamagedError(f"{self.path} is missing")

    def read(self, start: int = 0, stop: int | None = None) -> tuple[Any, int]:
        """Return a buffer that holds the range, and where the range starts in it."""
        if not is_safe_name(self.name):
            raise self.fault("lies outside its run")
        try:
            try:
                return _read_in_folder(self.path, start, stop)
            except OSError:
                if os.path.isdir(self.place):
                    raise
            version = None if is_remote(self.place) else _archive_version(self.place)
            return _read_elsewhere(self.place, self.name, start, stop, version), 0
        except FileNotFoundError:
            raise self.missing() from None
        except OSError as error:
            raise self.fault(f"cannot be read ({error.strerror})") from None

    def check(self, buffer: Any, leaves: list[Leaf]) -> None:
        """Verify a whole file against the leaves that it holds."""
        if self.size is not None and len(buffer) != self.size:
            raise self.fault(f"has {len(buffer):,} bytes where {self.size:,} were written")
        placed = {leaf.offset: leaf for leaf in leaves if leaf.offset is not None and stored_size(leaf)}
        outside, position = [], 0
        for offset, leaf in sorted(placed.items(), key=lambda item: item[0]):
            self.leaf_in(buffer, offset, leaf)
            outside.append((position, offset))
            position = offset + stored_size(leaf)
        outside.append((position, len(buffer)))
        if self.frame and digest_bytes(piece for cut in outside for piece in pieces(buffer, *cut)) != self.frame:
            raise self.damage("does not match its digest")

    def leaf_in(self, buffer: Any, offset: int, leaf: Leaf) -> Dense:
        if offset + stored_size(leaf) > len(buffer):
            raise self.fault("is truncated")
        dense = array_in(buffer, offset, raw_dtype(leaf), leaf.shape, leaf.dtype)
        dense.is_tensor = not leaf.is_array
        if digest(dense) != leaf.digest:
            raise self.damage("does not match its digest")
        return dense

    def load(self, leaves: list[Leaf]) -> Any:
        """Return the whole of a dumped value."""
        buffer = self.read()[0]
        self.check(buffer, leaves)
        if self.name.endswith(".txt"):
            return leaves[0].inline_value() if leaves[0].value is not None else buffer[:].decode()
        return detection.parse(buffer, self.name).value


def _read_in_folder(path: str, start: int, stop: int | None) -> tuple[Any, int]:
    if stop is None or stop - start >= MAP_FROM:
        return open_buffer(path), start
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.pread(descriptor, stop - start, start), 0
    finally:
        os.close(descriptor)


def _archive_version(place: str) -> int:
    return os.stat(place).st_mtime_ns


def _read_elsewhere(place: str, name: str, start: int, stop: int | None, version: Any) -> bytes | mmap.mmap:
    return shared_source(place, version).read(name, start, stop) if stop is None or stop > start else b""


@dataclass(slots=True)
class StoredLeaf:
    """What it takes to load one leaf."""

    leaf: Leaf
    file: ValueFile | None
    # Why there is no file.
    reason: str = ""
    siblings: list[Leaf] | None = None
    # A leaf that was never stored, or that a folder without an index has already read.
    value: Any = None

    @property
    def has_value(self) -> bool:
        return self.file is not None or self.value is not None or self.leaf.value is not None

    def load(self) -> Any:
        leaf = self.leaf
        if leaf.value is not None:
            return leaf.inline_value()
        if self.value is not None:
            return self.value() if callable(self.value) else self.value
        if self.file is None:
            raise NoValueError(self.reason)
        if leaf.offset is not None:
            buffer, start = self.file.read(leaf.offset, leaf.offset + stored_size(leaf))
            return self.file.leaf_in(buffer, start, leaf)
        return flatten(normalise(self.file.load(self.siblings or [leaf])))[leaf.path]

    def portable_signature(self) -> Signature:
        """Load a tensor, and return the signature that its fingerprint would have."""
        return self.leaf.dtype, fingerprint.exact_digest(self.load()), self.leaf.shape
