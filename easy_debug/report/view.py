"""What a file or a run holds, for a terminal."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from easy_debug.analysis.findings.finding import place
from easy_debug.analysis.options import Options
from easy_debug.base.selection import pack_numbers, selects
from easy_debug.base.text import count, number, shorten, table, tensor_type
from easy_debug.store.runs.run import Run, StepReader
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import odd_ranks
from easy_debug.tensors.leaves import Entry, entry_type, signature
from easy_debug.tensors.shards import describe_layout
from easy_debug.tensors.statistics import describe_stats, nonfinite, statistics
from easy_debug.tensors.trees import CLASS_KEY, LONG_LIST, numbers_as_array

_BARS = " ▁▂▃▄▅▆▇█"
_BINS, _VALUES, _CHILDREN, _TEXT_LINES, _VARIANTS = 24, 8, 2000, 40, 8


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
    return f"[{', '.join(shown)}{', ...' * (dense.size > _VALUES)}]"


class _TreeView:
    def __init__(self, max_depth: int | None):
        self.max_depth = max_depth
        self.owners: dict[Any, str] = {}

    def tensor(self, label: str, path: str, dense: Dense) -> Iterator[str]:
        notes: list[Any] = [
            dense.note,
            dense.layout and describe_layout(dense.layout),
            dense.device != "cpu" and f"saved from {dense.device}",
        ]
        owner = self.owners.setdefault(dense.storage or id(dense), path)
        notes.append(owner != path and dense.size and f"shares storage with {owner}")
        yield "  ".join(
            [f"{label}{tensor_type(dense.dtype, dense.shape)}", *(f"({note})" for note in notes if note)]
        )
        stats = statistics(dense)
        if stats:
            yield f"  {describe_stats(stats)}"
        if dense.size:
            yield f"  {_first_values(dense)}"
        if dense.size > _VALUES and stats.get("min") != stats.get("max"):
            yield f"  {_histogram(dense, stats['min'], stats['max'])}"

    def lines(self, tree: Any, label: str = "", path: str = "", depth: int = 0) -> Iterator[str]:
        if type(tree) in (list, tuple) and len(tree) > LONG_LIST and (array := numbers_as_array(tree)) is not None:
            tree, array.note, array.storage = array, "list", path
        if isinstance(tree, Dense):
            yield from self.tensor(label, path, tree)
        elif type(tree) in (dict, list, tuple):
            children = dict(tree if type(tree) is dict else enumerate(tree))
            kind = children.pop(CLASS_KEY, type(tree).__name__)
            flat = type(tree) is not dict and all(type(child) in (int, float, bool) for child in tree)
            if flat and tree:
                yield f"{label}{kind} {shorten(str(list(tree)), 200)}"
                return
            cut = self.max_depth is not None and depth >= self.max_depth and bool(children)
            yield f"{label}{kind}, {count(len(children), 'item')}{' ...' * cut}"
            for key, child in [] if cut else list(children.items())[:_CHILDREN]:
                inner = self.lines(
                    child, f"{shorten(str(key))}: ", f"{path}.{key}" if path else str(key), depth + 1
                )
                yield from (f"  {line}" for line in inner)
            if len(children) > _CHILDREN and not cut:
                yield f"  and {len(children) - _CHILDREN:,} more"
        elif isinstance(tree, str) and not depth:
            rows = tree.split("\n")
            yield from (shorten(row, 400) for row in rows[:_TEXT_LINES])
            yield from [f"and {len(rows) - _TEXT_LINES:,} more lines"] * (len(rows) > _TEXT_LINES)
        else:
            yield label + shorten(hex(tree) if type(tree) is int and tree.bit_length() > 512 else repr(tree), 200)


def view_tree(tree: Any, max_depth: int | None = None) -> Iterator[str]:
    return _TreeView(max_depth).lines(tree)


def _row(entry: Entry) -> list[str]:
    if "shape" not in entry:
        return [entry["dtype"], shorten(entry.get("value", "(long)"), 40), "", "", "", ""]
    stats = entry.get("stats", {})
    return [
        entry_type(entry),
        *(number(stats.get(key), 6) for key in ("min", "max", "mean", "norm")),
        f"{nonfinite(stats):,}",
    ]


def view_run(run: Run, options: Options) -> Iterator[str]:
    """Yield a table a step, with the ranks of each leaf side by side. Equal ranks share a row."""
    steps = [step for step in run.steps if selects(options.steps, step)]
    reader = StepReader(run, steps, options.ranks, options.attempt)
    for step in steps:
        leaves: dict[Any, dict[Any, tuple[Entry, list[int]]]] = {}
        for index, lines in reader.read(step):
            for line in lines:
                for entry in line["leaves"]:
                    if options.wants(line["name"], entry["path"]):
                        key = (
                            place(line["phase"], line["name"], entry["path"]),
                            line.get("micro"),
                            line.get("call"),
                        )
                        leaves.setdefault(key, {}).setdefault(signature(entry), (entry, []))[1].append(index.rank)
        rows = [[f"step {step}", "ranks", "", "min", "max", "mean", "norm", "non-finite", ""]]
        for (name, *_), variants in leaves.items():
            marks = {rank: mark for mark, (_, ranks) in variants.items() for rank in ranks}
            odd = odd_ranks(marks) if len(variants) > 1 else []
            for at, (entry, ranks) in enumerate(list(variants.values())[:_VARIANTS]):
                mark = "<- odd" if ranks[0] in odd and len(odd) < len(marks) else ""
                rows.append(
                    ["" if at else f"  {shorten(name, 70)}", shorten(pack_numbers(ranks), 24), *_row(entry), mark]
                )
            if len(variants) > _VARIANTS:
                rows.append(["", f"{len(variants) - _VARIANTS:,} more", *[""] * 7])
        if leaves:
            yield from table(rows)
