"""The zip container of torch files and `.npz`."""

from __future__ import annotations

import mmap
import struct
import zipfile
import zlib
from typing import Any

from easy_debug.base.errors import DamagedError
from easy_debug.store.formats.buffers import Cursor, pieces, scratch

# Deflate cannot pack tighter than this.
_MAX_RATIO = 1040


class Archive:
    def __init__(self, buffer: Any, start: int = 0, stop: int | None = None):
        self._buffer, self._start = buffer, start
        try:
            self._zip = zipfile.ZipFile(Cursor(buffer, start, stop))  # type: ignore[call-overload]
        except zipfile.BadZipFile:
            raise DamagedError("it is truncated: the zip directory at its end is missing") from None
        self.members = {info.filename: info for info in self._zip.infolist() if not info.is_dir()}
        packed = [info for info in self.members.values() if info.compress_type != zipfile.ZIP_STORED]
        self._expanded_size = sum(info.file_size for info in packed)
        if sum(info.compress_size for info in self.members.values()) > len(buffer) or (
            self._expanded_size > _MAX_RATIO * len(buffer) + 4096
        ):
            raise DamagedError("its zip directory claims more data than the file holds")
        self._expanded: Any = None
        self._used = 0
        self._located: dict[str, tuple[Any, int, int]] = {}

    def locate(self, name: str) -> tuple[Any, int, int]:
        """Return a buffer and a member's start and stop in it, after checking the member's CRC."""
        if name not in self.members:
            raise DamagedError(f"its member {name} is missing")
        if name not in self._located:
            info = self.members[name]
            self._located[name] = (
                self._stored(info) if info.compress_type == zipfile.ZIP_STORED else self._expand(info)
            )
        return self._located[name]

    def read(self, name: str) -> bytes:
        return Cursor(*self.locate(name)).read()

    def _stored(self, info: zipfile.ZipInfo) -> tuple[Any, int, int]:
        header = self._start + info.header_offset
        start = header + 30 + sum(struct.unpack_from("<HH", self._buffer, header + 26))
        stop = start + info.file_size
        crc = 0
        for piece in pieces(self._buffer, start, stop):
            crc = zlib.crc32(piece.data, crc)
        # Torch leaves the CRC at 0 when told not to compute it.
        if info.CRC not in (0, crc):
            raise DamagedError(f"it is damaged: {info.filename} fails its CRC check")
        return self._buffer, start, stop

    def _expand(self, info: zipfile.ZipInfo) -> tuple[Any, int, int]:
        if self._expanded is None:
            self._expanded = scratch(self._expanded_size)
        start = self._used
        with self._zip.open(info) as member:
            while piece := member.read(4 << 20):
                self._expanded[self._used : self._used + len(piece)] = piece
                self._used += len(piece)
                for buffer in (self._expanded, self._buffer):
                    if isinstance(buffer, mmap.mmap):
                        buffer.madvise(mmap.MADV_DONTNEED)
        return self._expanded, start, self._used
