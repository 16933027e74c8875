"""Compares two values, or the files that hold them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from easy_debug.analysis.commands.tally import EXPLAINED, Tally
from easy_debug.analysis.findings.charts import Charts
from easy_debug.analysis.findings.finding import Outcome
from easy_debug.analysis.matching.pair import Pair, errors_of
from easy_debug.analysis.measuring import survey as explain
from easy_debug.analysis.measuring.tasks import Task, run_task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.timeline.order import Key, merge_orders
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.progress import progress
from easy_debug.base.text import some, suggestion
from easy_debug.store.formats.detection import read_tree
from easy_debug.store.runs.value_files import StoredLeaf
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.difference import measure
from easy_debug.tensors.leaves import describe_leaf, entry_type, tensor_entry
from easy_debug.tensors.shards import describe_layout
from easy_debug.tensors.trees import CLASS_KEY, LONG_LIST, Path, named_leaves, numbers_as_array

Leaves = dict[str, tuple[Path, Any]]
_KEY = Key("", "", "", 0, 0)


def _as_array(tree: Any) -> Any:
    array = numbers_as_array(tree) if type(tree) in (list, tuple) else None
    if array is None:
        return tree
    array.note = "list"
    return array


def _alike(a: Any, b: Any) -> tuple[Any, Any]:
    """Make a list of numbers an array where the other side has one, so that formats compare."""
    sequences = [type(side) in (list, tuple) for side in (a, b)]
    if type(a) is dict and type(b) is dict:
        pairs = {key: _alike(a[key], b[key]) for key in a if key in b}
        return tuple(
            {key: pairs[key][n] if key in pairs else child for key, child in side.items()}
            for n, side in enumerate((a, b))
        )  # type: ignore[return-value]
    if isinstance(a, Dense) != isinstance(b, Dense) and any(sequences):
        arrays = _as_array(a), _as_array(b)
        if all(isinstance(side, Dense) for side in arrays):
            return arrays
        a, b = (
            side.raw.tolist()
            if isinstance(side, Dense) and (side.raw.dtype.kind in "SU" or not side.size)
            else side
            for side in (a, b)
        )
    elif all(sequences):
        if max(len(a), len(b)) > LONG_LIST:
            arrays = _as_array(a), _as_array(b)
            if all(isinstance(side, Dense) for side in arrays):
                return arrays
            if any(isinstance(side, Dense) for side in arrays):
                a, b = dict(enumerate(a)), dict(enumerate(b))
                return _alike(a, b)
        pairs = dict(enumerate(map(_alike, a, b)))
        return tuple(
            [pairs[at][n] if at in pairs else child for at, child in enumerate(side)]
            for n, side in enumerate((a, b))
        )  # type: ignore[return-value]
    return a, b


def _without_prefix(a: Leaves, b: Leaves, outcome: Outcome) -> tuple[Leaves, Leaves]:
    """Pair keys that differ only by a wrapper's prefix, such as `module.`."""
    sides = [a, b]
    for which, who in enumerate(("source", "baseline")):
        own, other = sides[which], sides[1 - which]
        alone = [name for name in own if name not in other]
        parts = alone[0].split(".") if alone else []
        for start, stop in ((i, j) for i in range(len(parts)) for j in range(i + 1, min(i + 4, len(parts)))):
            head, prefix = "".join(p + "." for p in parts[:start]), ".".join(parts[start:stop]) + "."
            moved = {name: head + name[len(head + prefix) :] for name in alone if name.startswith(head + prefix)}
            paired = [new for new in moved.values() if new in other and new not in own]
            if paired and 2 * len(paired) > len(moved) and not any(new in own for new in moved.values()):
                sides[which] = {
                    moved.get(name, name): ((), leaf) if name in moved else (path, leaf)
                    for name, (path, leaf) in own.items()
                }
                outcome.warn(f"the {who}'s keys have the prefix {prefix!r}; they were paired without it")
                outcome.inexact = f"the prefix {prefix!r}"
                break
    return sides[0], sides[1]


def _chosen(names: list[str], options: Options) -> list[str]:
    def under(name: str, key: str) -> bool:
        return name == key or name.startswith(key + ".")

    for key in options.keys:
        if not any(under(name, key) for name in names):
            known = {".".join(name.split(".")[:depth]) for name in names for depth in (1, key.count(".") + 1)}
            hint = suggestion(key, known) or f" There are {some(sorted(known), 4)}."
            raise EasyDebugError(f"the key {key!r} is in neither file.{hint}")
    wanted = [name for name in names if not options.keys or any(under(name, key) for key in options.keys)]
    return [name for name in wanted if options.wants(name)]


def _stored(path: str, leaf: Any) -> StoredLeaf:
    if not isinstance(leaf, Dense):
        return StoredLeaf(describe_leaf(path, leaf), None, value=leaf)
    entry = tensor_entry(path, leaf)
    if leaf.note == "list":
        entry["dtype"] = {"f": "float", "i": "int"}.get(leaf.raw.dtype.kind, leaf.dtype)
    return StoredLeaf(entry, None, value=leaf)


def _key_types(a: Path, b: Path) -> tuple[str, str] | None:
    """The keys 1 and "1" read the same in a dotted path."""
    odd = [
        (x, y)
        for x, y in zip(a, b)
        if len(a) == len(b) and str(x) == str(y) and isinstance(x, str) != isinstance(y, str)
    ]
    return (f"the key {odd[0][0]!r}", f"the key {odd[0][1]!r}") if odd else None


def _pairs(a: Leaves, b: Leaves, options: Options) -> Iterator[Pair]:
    for name in _chosen(merge_orders([b, a]), options):
        pair = Pair(None, _KEY, name)
        if name not in a or name not in b:
            pair.lacking = int(name not in b)
        else:
            source, baseline = (assembly.single(_stored(name, side[name][1]), 0) for side in (a, b))
            if source.shape != baseline.shape:
                pair.shapes = entry_type(source.entry), entry_type(baseline.entry)
            else:
                pair.shapes = _key_types(a[name][0], b[name][0])
                pair.tasks = [] if pair.shapes else [Task([(source, baseline)], options.bounds)]
        yield pair


def _shape_hint(a: Any, b: Any) -> list[str]:
    if not (isinstance(a, Dense) and isinstance(b, Dense) and a.size == b.size and a.shape != b.shape and a.size):
        return []
    allowed = 3 * max(dtypes.noise(a.dtype), dtypes.noise(b.dtype)) * measure(b, b).norm
    if hint := explain.transposition(a, b, allowed):
        return [hint]
    if a.raw.flags.c_contiguous and not measure(a.like(a.raw.reshape(b.shape)), b, give_up=0).unequal:
        return ["the elements are the same, in the same order"]
    return []


def _measured(source: Any, baseline: Any, options: Options, outcome: Outcome) -> tuple[Leaves, Leaves, list[Pair]]:
    a, b = map(named_leaves, _alike(source, baseline))
    a, b = _without_prefix({options.renamed(name): leaf for name, leaf in a.items()}, b, outcome)
    pairs = list(_pairs(a, b, options))
    sizes = [math.prod(pair.tasks[0].fits[0][0].shape) if pair.tasks else 0 for pair in pairs]
    with progress("comparing", sum(sizes), " elements") as advance:
        for pair in pairs:
            pair.results = [run_task(task, advance) for task in pair.tasks]
            for leaf in (side[pair.leaf][1] for side in (a, b) if pair.tasks):
                if isinstance(leaf, Dense):
                    leaf.release()
    return a, b, pairs


def compare_trees(source: Any, baseline: Any, options: Options, noise: Any = None) -> Outcome:
    outcome = Outcome()
    a, b, pairs = _measured(source, baseline, options, outcome)
    errors = {} if noise is None else errors_of(_measured(noise, baseline, options, Outcome())[2])
    tally = Tally(options, outcome, Charts())
    tally.judge.start_step(pairs)
    for pair in pairs:
        if pair.lacking is not None and pair.leaf.rpartition(".")[2] == CLASS_KEY:
            tally.remark("an object on one side and a dict on the other", pair.leaf[: -len(CLASS_KEY) - 1])
            outcome.inexact = outcome.inexact or pair.leaf
        elif pair.lacking is not None:
            tally.missing(pair)
        elif pair.shapes:
            explained = len(outcome.findings) < EXPLAINED
            tally.mismatch(pair, _shape_hint(a[pair.leaf][1], b[pair.leaf][1]) if explained else [])
        else:
            tally.take(pair, errors.get((pair.key, pair.leaf)))
            if layout := getattr(a[pair.leaf][1], "layout", None) or getattr(b[pair.leaf][1], "layout", None):
                tally.remark(f"only this rank's {describe_layout(layout)} was compared", pair.leaf)
    if tally.judge.drifted:
        outcome.cannot_judge("the error grows until it could hide a fault, so later values were not judged")
    for which, who in enumerate(("baseline", "source")):
        if alone := [pair.leaf for pair in pairs if pair.lacking == which and not pair.leaf.endswith(CLASS_KEY)]:
            outcome.notes.append(f"only in the {who}: {some(alone, 5)}")
    for finding in outcome.findings:
        finding.ranks = []
    tally.finish()
    return outcome


def compare_files(source: str, baseline: str, noise: str | None, options: Options) -> Outcome:
    trees = [read_tree(path, options.allow_pickle).value for path in (source, baseline)]
    outcome = compare_trees(trees[0], trees[1], options, noise and read_tree(noise, options.allow_pickle).value)
    if not any(isinstance(tree, Dense) or tree not in ({}, [], ()) for tree in trees):
        outcome.compared = 0
    return outcome
