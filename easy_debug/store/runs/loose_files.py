"""Folders without an index, read as if they had one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from easy_debug.base.errors import EasyDebugError
from easy_debug.schema.codec import INDEX_NAME
from easy_debug.store.formats.detection import read_tree
from easy_debug.store.runs.index import Index
from easy_debug.store.sources import Folder
from easy_debug.tensors.leaves import describe_leaf
from easy_debug.tensors.trees import flatten

_DOCUMENTED = re.compile(r"(.*/)?step_(-?\d+)_(?:func_)?(.*?)_uuid_[0-9a-zA-Z-]+\.\w+", re.DOTALL)
_RANK = re.compile(r"rank_?(\d+)/(.*)", re.DOTALL)
_OURS = re.compile(r"(.*/)?(collectives-\w+-\d+\.jsonl|stacks-\w+\.txt)")


class _LazyLeaf:
    """A leaf that is read again when needed, since a step's files may not fit in memory together."""

    def __init__(self, path: str, leaf: str, allow_pickle: bool):
        self.path, self.leaf, self.allow_pickle = path, leaf, allow_pickle

    def __call__(self) -> Any:
        return flatten(read_tree(self.path, self.allow_pickle).value)[self.leaf]


class LooseIndex(Index):
    """Its spans count files where a real index's count bytes."""

    def __init__(self, place: str, rank: int, files: list[tuple[int, str, str]], allow_pickle: bool):
        self.path = self.name = self.place = place
        self.folder, self.rank, self.world_size, self.worker, self.attempt = "", rank, None, None, 0
        self.header = {"run_id": os.path.basename(os.path.abspath(place)), "started": 0.0, "writer": f"rank{rank}"}
        self._body = 0
        self._restart()
        self.end = self.last = {"seq": -1}
        self._files, self._allow_pickle = files, allow_pickle
        self.spans = np.array([(step, n, n + 1, 1) for n, (step, _, _) in enumerate(files)], np.int64).reshape(
            -1, 4
        )

    def scan(self) -> None:
        return

    def read_spans(self, spans: np.ndarray) -> Iterator[dict[str, Any]]:
        for _, number, _, _ in spans.tolist():
            step, name, relative = self._files[number]
            path = os.path.join(self.place, relative)
            line: dict[str, Any] = {"step": step, "seq": number, "phase": "dump", "name": name, "path": path}
            try:
                leaves = flatten(read_tree(path, self._allow_pickle).value)
            except EasyDebugError as error:
                yield line | {"leaves": [], "gap": str(error)}
                continue
            small = os.path.getsize(path) < 1 << 16 or len(leaves) > 8
            values = {
                key: leaf if small else _LazyLeaf(path, key, self._allow_pickle) for key, leaf in leaves.items()
            }
            yield line | {"leaves": [describe_leaf(key, leaf) for key, leaf in leaves.items()], "values": values}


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
        if INDEX_NAME.fullmatch(relative) or _OURS.fullmatch(relative):
            continue
        rank, name = (int(match[1]), match[2]) if (match := _RANK.fullmatch(relative)) else (0, relative)
        step, written = 0, 0
        if match := _DOCUMENTED.fullmatch(name):
            # Nothing but the clock is left to order the calls within a step.
            step, name = int(match[2]), (match[1] or "") + match[3]
            written = os.stat(os.path.join(folder, relative)).st_mtime_ns
        by_rank.setdefault(rank, []).append((step, written, _natural(name), name, relative))
    if not by_rank:
        raise EasyDebugError(f"{folder} is empty: it holds no run and no files. Was ENABLE_EASY_DUMP=1 set?")
    return [
        LooseIndex(folder, rank, [(file[0], *file[3:]) for file in sorted(files)], allow_pickle)
        for rank, files in sorted(by_rank.items())
    ]


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)
