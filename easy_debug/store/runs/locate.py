"""Finds the run that a path, an archive or a URL stands for."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass

from easy_debug.base.errors import EasyDebugError, not_found
from easy_debug.base.text import some
from easy_debug.schema.file_names import INDEX_NAME, INDEX_SUFFIX, RANK_PREFIX
from easy_debug.store.formats.checkpoints import checkpoint_entry
from easy_debug.store.runs import forwarding, lost_files
from easy_debug.store.runs.index import parse_header
from easy_debug.store.sources import Folder, Source, is_archive, is_remote, open_source


@dataclass
class Location:
    source: Source
    # The run's folder inside the source: empty, or ending in a slash.
    prefix: str

    @property
    def path(self) -> str:
        place = self.source.place
        return f"{place.rstrip('/')}/{self.prefix[:-1]}" if self.prefix else place

    @property
    def is_local(self) -> bool:
        return isinstance(self.source, Folder)

    def files(self) -> dict[str, int]:
        """Return the sizes of the run's files, by their names in the run."""
        if self.is_local:
            return Folder(self.path).files()
        return {
            n[len(self.prefix) :]: size for n, size in self.source.files().items() if n.startswith(self.prefix)
        }


def index_names(names: Iterable[str]) -> list[str]:
    """Return the indexes among the names in one run."""
    # A folder may hold a million values, and this test is far cheaper than the pattern.
    likely = (name for name in names if name.endswith(INDEX_SUFFIX))
    return sorted(name for name in likely if (match := INDEX_NAME.fullmatch(name)) and match[1] is None)


def local_names(folder: str) -> list[str]:
    """Return the names in a run's folder and in those of its ranks."""
    names = []
    for name in os.listdir(folder):
        if name.startswith(RANK_PREFIX) and os.path.isdir(f"{folder}/{name}"):
            names += [f"{name}/{inner}" for inner in os.listdir(f"{folder}/{name}")]
        else:
            names.append(name)
    return names


def local_index_names(folder: str) -> list[str]:
    return index_names(local_names(folder))


def _local_runs(folder: str, prefix: str = "", depth: int = 5) -> dict[str, str]:
    if names := local_index_names(folder + "/" + prefix):
        return {prefix: prefix + names[0]}
    runs: dict[str, str] = {}
    for entry in os.scandir(folder + "/" + prefix) if depth else ():
        if entry.is_dir() and not entry.name.startswith(".") and os.access(entry.path, os.R_OK | os.X_OK):
            runs |= _local_runs(folder, f"{prefix}{entry.name}/", depth - 1)
    return runs


def _without_forwarded(folder: str, runs: dict[str, str]) -> dict[str, str]:
    """A folder whose ranks have moved on into another of these runs is no run of its own."""
    places = {os.path.abspath(f"{folder}/{prefix}") for prefix in runs}

    def has_moved(index: str) -> bool:
        target = forwarding.forwarded(os.path.dirname(os.path.abspath(f"{folder}/{index}")))
        return target is not None and os.path.dirname(target) in places

    return {prefix: index for prefix, index in runs.items() if not has_moved(index)}


def _started(source: Source, index: str) -> float:
    try:
        return parse_header(source.read(index, 0, 1 << 16).partition(b"\n")[0] + b"\n", index).started
    except EasyDebugError:
        # Chosen, so that its fault is reported and an older run is not passed in its place.
        return float("inf")


def _refuse_newer_remains(source: Folder, prefix: str, index: str) -> None:
    """An older run must not be passed in the place of one whose index is not there."""
    started = _started(source, index)
    for entry in os.scandir(os.path.join(source.place, posixpath.dirname(prefix[:-1]))):
        if not (entry.is_dir() and os.access(entry.path, os.R_OK | os.X_OK)) or entry.stat().st_mtime < started:
            continue
        names = local_names(entry.path)
        remains = None if index_names(names) else next(filter(lost_files.is_ours, names), None)
        if remains and os.stat(f"{entry.path}/{remains}").st_mtime > started:
            raise EasyDebugError(
                f"{entry.path}, the newest run there, has no index. Copy or merge it again, or name another run."
            )


def is_run(path: str) -> bool:
    """Whether a path stands for a folder of dumps, and not for one value."""
    if is_remote(path):
        return not re.search(r"\.(pt|pth|bin|ckpt|pkl|pickle|np[yz]|safetensors|jsonl?|txt)$", path)
    if os.path.isdir(path):
        return checkpoint_entry(path) is None
    try:  # Checkpoints are called model.pth.tar or model.zip too.
        return is_archive(path) and any(map(INDEX_NAME.fullmatch, open_source(path).files()))
    except EasyDebugError:
        with open(path, "rb") as file:
            return file.read(1) != b"\x80"


def locate(path: str) -> Location | None:
    """Return the run at `path`, or the newest one below it; None for a folder with no index."""
    if not is_remote(path):
        if not os.path.exists(path):
            raise not_found(path)
        if not os.path.isdir(path) and not is_archive(path):
            raise EasyDebugError(
                f"{path} is a file, not a run. Give the run's folder, or a tar or zip file of it."
            )
    source = open_source(path)
    if isinstance(source, Folder):
        runs = _without_forwarded(path, _local_runs(path))
    else:
        matches = filter(None, map(INDEX_NAME.fullmatch, sorted(source.files(), reverse=True)))
        runs = {"" if match[1] is None else f"{match[1]}/": match[0] for match in matches}
        if not runs:
            raise EasyDebugError(f"{path} holds no run. Give the folder that has the index-*.jsonl files.")
    return _newest(source, runs) if runs else None


def _newest(source: Source, runs: dict[str, str]) -> Location:
    """Take an index of each run, by the run's prefix."""
    path = source.place
    if "" in runs:
        return Location(source, "")
    experiments = sorted({posixpath.dirname(prefix[:-1]) or "." for prefix in runs})
    if len(experiments) > 1:
        raise EasyDebugError(f"{path} holds runs in several folders ({some(experiments)}). Name one of them.")
    newest = min(runs)
    if len(runs) > 1:
        newest = max(runs, key=lambda prefix: (_started(source, runs[prefix]), prefix))
    if isinstance(source, Folder):
        _refuse_newer_remains(source, newest, runs[newest])
    return Location(source, newest)
