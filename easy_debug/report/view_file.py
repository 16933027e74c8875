"""What a file holds, for a terminal."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from easy_debug.base.text import count, number, shorten, some, tensor_type
from easy_debug.schema.layouts import describe_layout
from easy_debug.schema.leaf import Stats
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.statistics import statistics
from easy_debug.tensors.trees import CLASS_KEY, LONG_LIST, SCALARS, Disputed, numbers_as_array, walk

_BARS = " ▁▂▃▄▅▆▇█"
_BINS, _VALUES, _CHILDREN, _TEXT_LINES = 24, 8, 2000, 40


def _histogram(dense: Dense, low: float, high: float) -> str:
    counts = np.zeros(_BINS, np.int64)
    with np.errstate(all="ignore"):
        for raw in dense.raw_chunks():
            values = dtypes.decode(raw, dense.dtype)
            values = (np.abs(values) if values.dtype.kind == "c" else values).astype(np.float64)
            shares = (values[np.isfinite(values)] / 2 - low / 2) / (high / 2 - low / 2)
            counts += np.bincount(
                np.clip((np.nan_to_num(shares) * _BINS).astype(np.intp), 0, _BINS - 1), minlength=_BINS
            )
    bars = "".join(_BARS[math.ceil(8 * n / counts.max())] for n in counts)
    return f"{number(low)} |{bars}| {number(high)}"


def _first_values(dense: Dense) -> str:
    values = dtypes.decode(np.array(dense.raw.flat[:_VALUES]), dense.dtype)
    shown = [str(value) if values.dtype.kind in "mM" else number(value.item()) for value in values]
    return f"[{', '.join(shown)}{', ...' if dense.size > _VALUES else ''}]"


def _describe_stats(stats: Stats) -> str:
    names = ("min", "max", "mean", "norm") if stats.min is not None else ()
    return "  ".join(
        [*(f"{name} {number(getattr(stats, name))}" for name in names), f"NaN {stats.nan:,}", f"inf {stats.inf:,}"]
    )


def _text_lines(text: str) -> Iterator[str]:
    rows = text.split("\n")
    yield from (shorten(row, 400) for row in rows[:_TEXT_LINES])
    if len(rows) > _TEXT_LINES:
        yield f"and {len(rows) - _TEXT_LINES:,} more lines"


def _is_one_line(items: Any) -> bool:
    return all(type(item) in (SCALARS if len(items) > LONG_LIST else (int, float, bool)) for item in items)


class _TreeView:
    def __init__(self, max_depth: int | None):
        self.max_depth = max_depth
        # The first path under which each storage was seen.
        self.owners: dict[Any, str] = {}

    def notes(self, path: str, dense: Dense) -> Iterator[str]:
        if dense.note:
            yield dense.note
        if dense.layout:
            yield describe_layout(dense.layout)
        if dense.aliases:
            yield f"alias: {some(dense.aliases)}"
        if dense.device != "cpu":
            yield f"saved from {dense.device}"
        owner = self.owners.setdefault(dense.storage or id(dense), path)
        if owner != path and dense.size:
            yield f"shares storage with {owner}"

    def tensor(self, label: str, path: str, dense: Dense) -> Iterator[str]:
        yield "  ".join(
            [label + tensor_type(dense.dtype, dense.shape), *(f"({note})" for note in self.notes(path, dense))]
        )
        if not dense.size:
            return
        stats = statistics(dense)
        if dense.is_numeric:
            yield f"  {_describe_stats(stats)}"
        yield f"  {_first_values(dense)}"
        if dense.size > _VALUES and stats.min is not None and stats.max is not None and stats.min != stats.max:
            yield f"  {_histogram(dense, stats.min, stats.max)}"

    def container(self, tree: Any, label: str, path: str, depth: int) -> Iterator[str]:
        children = dict(tree if type(tree) is dict else enumerate(tree))
        kind = children.pop(CLASS_KEY, type(tree).__name__)
        if tree and type(tree) is not dict and _is_one_line(tree):
            yield f"{label}{kind} {shorten(str(list(tree)), 200)}"
            return
        heading = f"{label}{kind}, {count(len(children), 'item')}"
        if children and self.max_depth is not None and depth >= self.max_depth:
            yield f"{heading} ..."
            return
        yield heading
        for key, child in list(children.items())[:_CHILDREN]:
            inner = self.lines(child, f"{shorten(str(key))}: ", f"{path}.{key}" if path else str(key), depth + 1)
            yield from (f"  {line}" for line in inner)
        if len(children) > _CHILDREN:
            yield f"  and {len(children) - _CHILDREN:,} more"

    def lines(self, tree: Any, label: str = "", path: str = "", depth: int = 0) -> Iterator[str]:
        if type(tree) in (list, tuple) and len(tree) > LONG_LIST and (array := numbers_as_array(tree)) is not None:
            tree, array.note, array.storage = array, "list", path
        if isinstance(tree, Dense):
            yield from self.tensor(label, path, tree)
        elif type(tree) in (dict, list, tuple):
            yield from self.container(tree, label, path, depth)
        elif isinstance(tree, Disputed):
            for file, version in zip(tree.files, tree.versions):
                yield from self.lines(version, f"{label}in {file}: ", path, depth)
        elif isinstance(tree, str) and not depth:
            yield from _text_lines(tree)
        else:
            yield label + shorten(hex(tree) if type(tree) is int and tree.bit_length() > 512 else repr(tree), 200)


def view_tree(tree: Any, max_depth: int | None = None) -> Iterator[str]:
    return _TreeView(max_depth).lines(tree)


def warnings(tree: Any) -> Iterator[str]:
    leaves = [(".".join(map(str, path)) or "the value", leaf) for path, leaf in walk(tree)]
    tensors = [(name, leaf) for name, leaf in leaves if isinstance(leaf, Dense)]
    if empty := [name for name, dense in tensors if not dense.size]:
        yield (
            f"{count(len(empty), 'empty tensor')} of {len(tensors):,}: {some(empty)}. "
            "If these are a sharded model's weights, gather them before saving."
        )
    if disputed := [name for name, leaf in leaves if isinstance(leaf, Disputed)]:
        yield f"the replicas disagree on {some(disputed)}"
