"""What a merge has verified of one writer's files, so that the next need not read those that nothing has touched."""

from __future__ import annotations

import os
from typing import NamedTuple

import msgspec


class Stamp(NamedTuple):
    size: int
    modified: int
    # No program can set this time back.
    changed: int

    @classmethod
    def of(cls, path: str) -> Stamp | None:
        try:
            stat = os.stat(path)
        except FileNotFoundError:
            return None
        return cls(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


class Receipt(msgspec.Struct, forbid_unknown_fields=True):
    # Whether it covers all the files that the index names.
    is_whole: bool = False
    # By name: how many bytes were verified, and the file's stamp afterwards.
    files: dict[str, tuple[int, Stamp | None]] = {}

    @classmethod
    def read(cls, path: str) -> Receipt:
        try:
            with open(path, "rb") as file:
                return msgspec.json.decode(file.read(), type=cls)
        except (OSError, msgspec.DecodeError):
            return cls()

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    def vouches_for(self, folder: str, name: str, size: int = 0) -> bool:
        verified, stamp = self.files.get(name, (0, None))
        return stamp is not None and verified >= size and Stamp.of(f"{folder}/{name}") == stamp
