"""Folders without an index, read as if they had one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from easy_debug.base.errors import EasyDebugError
from easy_debug.schema.events import End
from easy_debug.schema.file_names import INDEX_NAME, SIDE_FILE
from easy_debug.schema.header import Header
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.formats.detection import read_tree
from easy_debug.store.runs.index import START, Index
from easy_debug.store.sources import Folder
from easy_debug.tensors.leaves import describe_leaf
from easy_debug.tensors.trees import flatten

_DOCUMENTED = re.compile(r"(.*/)?step_(-?\d+)_(?:func_)?(.*?)_uuid_[0-9a-zA-Z-]+\.\w+", re.DOTALL)
_RANK = re.compile(r"rank_?(\d+)/(.*)", re.DOTALL)
# The leaves of a large file are read again one by one, unless there are too many for that.
_LARGE_FILE, _FEW_LEAVES = 1 << 16, 8


class _LazyLeaf:
    """A leaf that is read again when needed, since a step's files may not fit in memory together."""

    def __init__(self, path: str, leaf: str, allow_pickle: bool):
        self.path, self.leaf, self.allow_pickle = path, leaf, allow_pickle

    def __call__(self) -> Any:
        return flatten(read_tree(self.path, self.allow_pickle).value)[self.leaf]


class LooseRecord(Record, kw_only=True):
    path: str
    # Each leaf's value, or what reads it.
    values: dict[str, Any]

    def plain(self) -> Record:
        return Record(**{name: getattr(self, name) for name in Record.__struct_fields__})


class LooseFile(NamedTuple):
    step: int
    name: str
    relative_path: str


class LooseIndex(Index):
    """Its spans count files where a real index's count bytes."""

    def __init__(self, place: str, rank: int, files: list[LooseFile], allow_pickle: bool):
        self.path = self.name = self.place = place
        self.folder = ""
        run_id = os.path.basename(os.path.abspath(place))
        self._begin(Header(run_id=run_id, rank=rank, world_size=None, writer=f"rank{rank}"), b"")
        self.end = End()
        self._files, self._allow_pickle = files, allow_pickle
        spans = [(file.step, number, number + 1, 1) for number, file in enumerate(files)]
        self.spans = np.array(spans, np.int64).reshape(-1, 4)

    def scan(self) -> None:
        return

    def read_spans(self, spans: np.ndarray) -> Iterator[Record]:
        return map(self._read, spans[:, START].tolist())

    def _read(self, number: int) -> LooseRecord:
        step, name, relative_path = self._files[number]
        path = os.path.join(self.place, relative_path)
        record = LooseRecord(step=step, seq=number, role=Role.DUMP, name=name, leaves=[], path=path, values={})
        try:
            values = flatten(read_tree(path, self._allow_pickle).value)
        except EasyDebugError as error:
            record.gap = str(error)
            return record
        record.leaves = [describe_leaf(key, value) for key, value in values.items()]
        if os.path.getsize(path) >= _LARGE_FILE and len(values) <= _FEW_LEAVES:
            values = {key: _LazyLeaf(path, key, self._allow_pickle) for key in values}
        record.values = values
        return record


def loose_folder(folder: str) -> str:
    """Return the newest `run_*` folder of an experiment, or the folder itself."""
    names = [name for name in os.listdir(folder) if not name.startswith(".")]
    if names and all(name.startswith("run_") and os.path.isdir(os.path.join(folder, name)) for name in names):
        return os.path.join(folder, max(names))
    return folder


def loose_indexes(folder: str, allow_pickle: bool) -> list[Index]:
    by_rank: dict[int, list[tuple[Any, ...]]] = {}
    for relative in Folder(folder).files():
        if any(part.startswith(".") or part == "__pycache__" for part in relative.split("/")):
            continue
        if INDEX_NAME.fullmatch(relative) or SIDE_FILE.fullmatch(relative.rpartition("/")[2]):
            continue
        rank, name = (int(match[1]), match[2]) if (match := _RANK.fullmatch(relative)) else (0, relative)
        step, written = 0, 0
        if match := _DOCUMENTED.fullmatch(name):
            # Nothing but the clock is left to order the calls within a step.
            step, name = int(match[2]), (match[1] or "") + match[3]
            written = os.stat(os.path.join(folder, relative)).st_mtime_ns
        by_rank.setdefault(rank, []).append((step, written, _natural(name), LooseFile(step, name, relative)))
    if not by_rank:
        raise EasyDebugError(f"{folder} is empty: it holds no run and no files. Was ENABLE_EASY_DUMP=1 set?")
    return [
        LooseIndex(folder, rank, [file for *_, file in sorted(files)], allow_pickle)
        for rank, files in sorted(by_rank.items())
    ]


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
