"""Reads recorded values, and tells damage from what was dropped on purpose."""

from __future__ import annotations

import math
import mmap
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from easy_debug.base.errors import DamagedError, NoValueError
from easy_debug.store.formats import detection as files
from easy_debug.store.formats.buffers import MAP_FROM, array_in, open_buffer, pieces
from easy_debug.store.sources import is_remote, is_safe_name, shared_source
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest, digest_bytes
from easy_debug.tensors.leaves import Entry, inline_value
from easy_debug.tensors.trees import flatten, normalise

DROPPED = "dropped by EASY_DUMP_KEEP_STEPS"


def raw_dtype(entry: Entry) -> np.dtype:
    return dtypes.RAW.get(entry["dtype"]) or np.dtype(entry["dtype"])


def stored_size(entry: Entry) -> int:
    return math.prod(entry["shape"]) * raw_dtype(entry).itemsize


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

    def fault(self, what: str) -> Exception:
        if self.excuse and what != "does not match its digest":
            return NoValueError(self.excuse)
        return DamagedError(
            f"{self.path} is damaged: it {what}" if what != "is missing" else f"{self.path} {what}"
        )

    def read(self, start: int = 0, stop: int | None = None) -> tuple[Any, int]:
        """Return a buffer that holds the range, and where the range starts in it."""
        if not is_safe_name(self.name):
            raise self.fault("lies outside its run")
        try:
            if not os.path.isdir(self.place):
                version = None if is_remote(self.place) else _archive_version(self.place)
                return _read_elsewhere(self.place, self.name, start, stop, version), 0
            if stop is None or stop - start >= MAP_FROM:
                return open_buffer(self.path), start
            descriptor = os.open(self.path, os.O_RDONLY)
            try:
                return os.pread(descriptor, stop - start, start), 0
            finally:
                os.close(descriptor)
        except FileNotFoundError:
            raise self.fault("is missing") from None
        except OSError as error:
            raise self.fault(f"cannot be read ({error.strerror})") from None

    def check(self, buffer: Any, entries: list[Entry]) -> None:
        """Verify a whole file against the leaves that it holds."""
        if self.size is not None and len(buffer) != self.size:
            raise self.fault(f"has {len(buffer):,} bytes where {self.size:,} were written")
        placed = {entry["offset"]: entry for entry in entries if "offset" in entry and stored_size(entry)}
        outside, position = [], 0
        for offset, entry in sorted(placed.items()):
            self.leaf_in(buffer, offset, entry)
            outside.append((position, offset))
            position = offset + stored_size(entry)
        outside.append((position, len(buffer)))
        if self.frame and digest_bytes(piece for cut in outside for piece in pieces(buffer, *cut)) != self.frame:
            raise self.fault("does not match its digest")

    def leaf_in(self, buffer: Any, offset: int, entry: Entry) -> Dense:
        if offset + stored_size(entry) > len(buffer):
            raise self.fault("is truncated")
        dense = array_in(buffer, offset, raw_dtype(entry), entry["shape"], entry["dtype"])
        dense.is_tensor = not entry.get("array")
        if digest(dense) != entry["digest"]:
            raise self.fault("does not match its digest")
        return dense

    def load(self, entries: list[Entry]) -> Any:
        """Return the whole of a dumped value."""
        buffer = self.read()[0]
        self.check(buffer, entries)
        if self.name.endswith(".txt"):
            return inline_value(entries[0]) if "value" in entries[0] else buffer[:].decode()
        return files.parse(buffer, self.name).value


def _archive_version(place: str) -> int:
    return os.stat(place).st_mtime_ns


def _read_elsewhere(place: str, name: str, start: int, stop: int | None, version: Any) -> bytes | mmap.mmap:
    return shared_source(place, version).read(name, start, stop) if stop is None or stop > start else b""


@dataclass(slots=True)
class StoredLeaf:
    """What it takes to load one leaf."""

    entry: Entry
    file: ValueFile | None
    # Why there is no file.
    reason: str = ""
    siblings: list[Entry] | None = None
    # A leaf that was never stored, or that a folder without an index has already read.
    value: Any = None

    @property
    def has_value(self) -> bool:
        return self.file is not None or self.value is not None or "value" in self.entry

    def load(self) -> Any:
        entry = self.entry
        if "value" in entry:
            return inline_value(entry)
        if self.value is not None:
            return self.value() if callable(self.value) else self.value
        if self.file is None:
            raise NoValueError(self.reason)
        if "offset" in entry:
            buffer, start = self.file.read(entry["offset"], entry["offset"] + stored_size(entry))
            return self.file.leaf_in(buffer, start, entry)
        return flatten(normalise(self.file.load(self.siblings or [entry])))[entry["path"]]
