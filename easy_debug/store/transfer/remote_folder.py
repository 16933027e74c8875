"""A folder behind a URL that takes copies of files, and of a grown file only the new end where it can."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from typing import IO, Any, NamedTuple

from easy_debug.schema.file_names import TEMPORARY
from easy_debug.store.sources import is_object_store, open_url

# From what size on each kind of store is appended to. Others cannot be, and some would replace the file if asked.
# S3 copies the old part on the server, which it does only for 5 MiB or more.
_APPENDS_FROM = {"file": 64 << 10, "s3": 5 << 20}
_AT_ONCE, _PIECE, _SAMPLE = 32 << 20, 8 << 20, 4096
# A file that has been forgotten only goes whole once more.
_MOST_REMEMBERED = 4096


class _Copy(NamedTuple):
    size: int
    # Of its first and last bytes, which show a file that was written anew or cut back.
    ends: int

    @classmethod
    def of(cls, file: IO[bytes], size: int) -> _Copy:
        length = min(size, _SAMPLE)
        return cls(size, hash(tuple(os.pread(file.fileno(), length, at) for at in (0, size - length))))


class RemoteFolder:
    def __init__(self, url: str):
        self.url = url
        # What has arrived of the files that were sent last.
        self.copies: dict[str, _Copy] = {}
        self.progress = time.monotonic()

    @functools.cached_property
    def _target(self) -> tuple[Any, str]:
        fs, root = open_url(self.url)
        if not is_object_store(fs):
            fs.makedirs(root, exist_ok=True)
        self.progress = time.monotonic()
        return fs, root

    def _can_append_to(self, size: int) -> bool:
        protocol = self._target[0].protocol
        names = [protocol] if isinstance(protocol, str) else protocol
        return any(size >= _APPENDS_FROM[name] for name in names if name in _APPENDS_FROM)

    def size_of(self, name: str) -> int:
        return self.copies[name].size if name in self.copies else 0

    def waste(self, name: str) -> int:
        """Return how many bytes would be stored again, if the file were sent now that it has grown."""
        size = self.size_of(name)
        return 0 if not size or (self._can_append_to(size) and not is_object_store(self._target[0])) else size

    def send(self, path: str, size: int | None = None) -> bool:
        """Send a file, or its first `size` bytes. Return False if it is gone."""
        name = os.path.basename(path)
        try:
            file = open(path, "rb")
        except FileNotFoundError:
            return False
        with file:
            new = _Copy.of(file, os.fstat(file.fileno()).st_size if size is None else size)
            old = self.copies.pop(name, None)
            has_grown = old is not None and old.size <= new.size and old == _Copy.of(file, old.size)
            if not (old and has_grown and self._append(file, name, old.size, new.size)):
                self._replace(file, name, new.size)
        self.copies[name], self.progress = new, time.monotonic()
        if len(self.copies) > _MOST_REMEMBERED:
            del self.copies[next(iter(self.copies))]
        return True

    def _append(self, file: IO[bytes], name: str, start: int, stop: int) -> bool:
        fs, root = self._target
        if not self._can_append_to(start):
            return False
        path = f"{root}/{name}"
        # What a store refuses here, such as an object too large to copy, it may still take whole.
        with contextlib.suppress(Exception):
            fs.invalidate_cache(path)
            if fs.size(path) == start:
                if stop > start:
                    self._write(file, path, "ab", start, stop)
                return True
        return False

    def _replace(self, file: IO[bytes], name: str, size: int) -> None:
        fs, root = self._target
        final = f"{root}/{name}"
        path = final if is_object_store(fs) else f"{root}/.{name}{TEMPORARY}"
        if size <= _AT_ONCE:
            file.seek(0)
            fs.pipe_file(path, file.read(size))
        else:
            self._write(file, path, "wb", 0, size)
        if path != final:
            fs.mv(path, final)

    def _write(self, file: IO[bytes], path: str, mode: str, start: int, stop: int) -> None:
        file.seek(start)
        with self._target[0].open(path, mode) as remote:
            while piece := file.read(min(stop - file.tell(), _PIECE)):
                remote.write(piece)
                self.progress = time.monotonic()

    def remove(self, names: list[str]) -> None:
        """Delete these files, and then the folder and its parent if nothing else is in them."""
        fs, root = self._target
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                fs.rm_file(f"{root}/{name}")
        for folder in () if is_object_store(fs) else (root, root.rpartition("/")[0]):
            with contextlib.suppress(OSError):
                fs.rmdir(folder)
