"""Places that hold files: folders, archives, ssh hosts and fsspec URLs."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import shlex
import subprocess
import tarfile
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from easy_debug.base.errors import EasyDebugError, NotFoundError, describe, import_extra

_URL = re.compile(r"[a-zA-Z][\w+.-]*(://|::)")
_HOST = re.compile(r"((?:[^/:@\s]+@)?(?:\[[^\]]+\]|[^/:@\s]+)):(.*)", re.DOTALL)
_ARCHIVE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, EOFError, zlib.error)
_RANGE = 32 << 20


def is_remote(place: str) -> bool:
    return bool(_URL.match(place)) or (bool(_HOST.fullmatch(place)) and not os.path.exists(place))


def is_archive(place: str) -> bool:
    if not os.path.isfile(place):
        return False
    return place.lower().endswith((".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")) or _is_tar(place)


def _is_tar(place: str) -> bool:
    with open(place, "rb") as file:
        return file.read(262)[257:] == b"ustar"


def is_safe_name(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.replace("\\", "/").split("/") and "\0" not in name


class Source:
    """Files by their relative names."""

    # Whether several threads gain by fetching at once.
    parallel = True

    def __init__(self, place: str):
        self.place = place

    def files(self) -> dict[str, int]:
        """Return each file's size."""
        raise NotImplementedError

    def open(self, name: str) -> Any:
        raise NotImplementedError

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with self.open(name) as file:
            file.seek(start)
            return file.read(-1 if stop is None else stop - start)

    def in_order(self, names: list[str]) -> list[str]:
        """Return the names in the order that is quickest to fetch."""
        return names

    def stream(self, names: Sequence[str]) -> Iterator[tuple[str, IO[bytes]]]:
        """Yield the files that still exist, one open at a time."""
        for name in self.in_order(list(names)):
            try:
                file = self.open(name)
            except FileNotFoundError:
                continue
            with file as opened:
                yield name, opened


class Folder(Source):
    def files(self) -> dict[str, int]:
        sizes, pending = {}, [""]
        while pending:
            prefix = pending.pop()
            for entry in os.scandir(os.path.join(self.place, prefix)):
                if entry.is_dir() and (not entry.is_symlink() or entry.name.startswith("rank_")):
                    pending.append(f"{prefix}{entry.name}/")
                elif entry.is_file():
                    with contextlib.suppress(FileNotFoundError):
                        sizes[prefix + entry.name] = entry.stat().st_size
        return sizes

    def open(self, name: str) -> Any:
        return open(os.path.join(self.place, name), "rb")


class Packed(Source):
    """A tar or zip file. Members are only ever read as data, never unpacked by their names."""

    parallel = False

    def __init__(self, place: str):
        super().__init__(place)
        self._lock = threading.Lock()
        self._members: dict[str, Any] = {}
        with self._reading():
            if not _is_tar(place) and zipfile.is_zipfile(place):
                archive = zipfile.ZipFile(place)
                found: list[Any] = [(i.filename, i.file_size, i) for i in archive.infolist() if not i.is_dir()]
                self._open: Any = archive.open
            else:
                tar = tarfile.open(place)
                found = [(i.name, i.size, i) for i in tar if i.isfile() or i.islnk()]
                self._open = tar.extractfile
        for name, size, info in found:
            if not is_safe_name(name):
                raise EasyDebugError(f"{place}: the member {name} points outside the archive. Pack the run again.")
            self._members[os.path.normpath(name)] = (size, info)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except _ARCHIVE_ERRORS as error:
            raise EasyDebugError(
                f"{self.place}: truncated or damaged ({describe(error)}). Pack it again."
            ) from None

    def files(self) -> dict[str, int]:
        return {name: size for name, (size, _) in self._members.items()}

    def in_order(self, names: list[str]) -> list[str]:
        # Going back in a compressed tar means unpacking it from the start.
        positions = {name: position for position, name in enumerate(self._members)}
        return sorted(names, key=lambda name: positions.get(name, -1))

    def open(self, name: str) -> Any:
        if name not in self._members:
            raise FileNotFoundError(name)
        return self._opened(name)

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[IO[bytes]]:
        with self._lock, self._reading(), self._open(self._members[name][1]) as file:
            yield file


class _InRanges:
    """Reads an object as far as it was listed.

    A client's own files fail once the object is replaced. Ours only grow, so any version has these bytes.
    """

    def __init__(self, fetch: Callable[[int, int], bytes], size: int):
        self._fetch, self._size, self._fetched = fetch, size, 0
        # At once, so that it is the opening that fails if the object is gone.
        self._piece = self._next_piece()

    def _next_piece(self) -> io.BytesIO:
        start, stop = self._fetched, min(self._fetched + _RANGE, self._size)
        data = self._fetch(start, stop) if start < stop else b""
        self._fetched += len(data)
        return io.BytesIO(data)

    def read(self, size: int) -> bytes:
        data = self._piece.read(size)
        while len(data) < size and self._fetched < self._size:
            self._piece = self._next_piece()
            if not (more := self._piece.read(size - len(data))):
                break
            data += more
        return data


class Url(Source):
    def __init__(self, place: str):
        super().__init__(place)
        self.fs, self.root = open_url(place)

    @contextlib.contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except Exception as error:
            raise EasyDebugError(f"{self.place}: cannot be reached ({describe(error)}). Check the URL.") from None

    def files(self) -> dict[str, int]:
        with self._reaching():
            self.fs.invalidate_cache()
            found = self.fs.find(self.root, detail=True)
        prefix = f"{self.root}/" if self.root else ""
        return {name[len(prefix) :]: info["size"] for name, info in found.items() if name.startswith(prefix)}

    def open(self, name: str) -> Any:
        path = f"{self.root}/{name}"
        with self._reaching():
            size = self.fs.size(path) if is_object_store(self.fs) else None
            if size is None:
                return self.fs.open(path, "rb")
        return contextlib.nullcontext(_InRanges(functools.partial(self.read, name), size))

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        with self._reaching():
            return self.fs.cat_file(f"{self.root}/{name}", start=start or None, end=stop)


def is_object_store(fs: Any) -> bool:
    """Object stores have no folders, and show a file only once it is whole."""
    return bool(getattr(fs, "async_impl", False))


def open_url(url: str) -> tuple[Any, str]:
    fsspec = import_extra("fsspec", "remote", url)
    try:
        fs, root = fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise EasyDebugError(f"{url}: {error}. For s3://, pip install 'torch-easy-debug[remote]'") from None
    except ValueError as error:
        raise EasyDebugError(f"{url}: {error}. Check the URL.") from None
    return fs, root.rstrip("/")


class Ssh(Source):
    """`host:path`, through the user's own ssh and its configuration. The host needs find, tail and tar."""

    parallel = False

    def __init__(self, place: str):
        super().__init__(place)
        host, path = _HOST.fullmatch(place).groups()  # type: ignore[union-attr]
        if host.startswith("-"):
            raise EasyDebugError(f"{place}: a host name cannot start with '-'")
        self.host = host.replace("[", "").replace("]", "")
        path = "." if path == "~" else path.removeprefix("~/")
        self._folder = shlex.quote(path if path.startswith("/") else f"./{path}")

    @contextlib.contextmanager
    def _running(self, command: str, given: bytes = b"") -> Iterator[IO[bytes]]:
        ssh = shlex.split(os.environ.get("EASY_DEBUG_SSH") or "ssh")
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stderr:
            stdin.write(given)
            stdin.seek(0)
            argv = [*ssh, self.host, f"cd {self._folder} || exit 200; {command}"]
            try:
                process = subprocess.Popen(argv, stdin=stdin, stdout=subprocess.PIPE, stderr=stderr)
            except OSError as error:
                raise EasyDebugError(f"{self.place}: cannot start {ssh[0]} ({error.strerror})") from None
            cut = None
            with process:
                assert process.stdout
                try:
                    yield process.stdout
                    process.stdout.read()
                except _ARCHIVE_ERRORS as error:
                    cut = describe(error)
                except BaseException:
                    process.kill()
                    raise
            if process.returncode == 200:
                raise NotFoundError(f"{self.place}: no such folder on {self.host}. Check the path.")
            # Tar and find give 1 or 2 for files that change under them, as those of a live job do.
            if cut or process.returncode not in (0, 1, 2):
                stderr.seek(0)
                cause = (stderr.read().decode(errors="replace").strip().splitlines() or [cut or ""])[-1]
                raise EasyDebugError(f"{self.place}: ssh failed ({cause}). Check that `ssh {self.host}` works.")

    def files(self) -> dict[str, int]:
        with self._running(r"find . -type f -printf '%s %P\0'") as output:
            entries = [entry.partition(b" ") for entry in output.read().split(b"\0") if entry]
        return {os.fsdecode(name): int(size.split()[-1]) for size, _, name in entries}

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        path = shlex.quote(f"./{name}")
        limit = "" if stop is None else f" | head -c {stop - start}"
        with self._running(f"test -f {path} && printf y && tail -c +{start + 1} {path}{limit}") as output:
            found, data = output.read(1), output.read()
        if not found:
            raise FileNotFoundError(name)
        return data

    def stream(self, names: Sequence[str]) -> Iterator[tuple[str, IO[bytes]]]:
        wanted = set(names)
        listing = b"".join(os.fsencode(f"./{name}") + b"\0" for name in names)
        with (
            self._running("tar -cf - --null -T -", listing) as output,
            tarfile.open(fileobj=output, mode="r|") as tar,
        ):
            for info in tar:
                name = info.name.removeprefix("./")
                if info.isfile() and name in wanted:
                    yield name, tar.extractfile(info)  # type: ignore[misc]


def open_source(place: str) -> Source:
    if _URL.match(place):
        return Url(place)
    if is_remote(place):
        return Ssh(place)
    if not os.path.exists(place):
        raise NotFoundError(f"{place}: no such file or folder. Check the path.")
    return Folder(place) if os.path.isdir(place) else Packed(place)


@functools.lru_cache(maxsize=16)
def shared_source(place: str, version: Any = None) -> Source:
    """Return one source a place and process, so that a plan can name places as text."""
    return open_source(place)


def read_remote_file(place: str) -> bytes:
    cut = max(place.rfind("/"), place.find(":"))
    return open_source(place[: cut + 1]).read(place[cut + 1 :])
