"""Pairs the leaves of two values, such as two checkpoints, whatever formats they came in."""

from __future__ import annotations

from typing import Any

from easy_debug.analysis.findings.evidence import TypesDiffer, Which
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.measuring.measure_pair import Task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.timeline.order import merge_orders
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import some, suggestion
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.leaves import scalar_leaf, tensor_leaf
from easy_debug.tensors.trees import LONG_LIST, Path, named_leaves, numbers_as_array

# By dotted path: the keys that lead to a leaf, and its value.
Leaves = dict[str, tuple[Path, Any]]
_SITE = Site(Role.FILE, "")
_LONGEST_PREFIX = 3


def _is_sequence(tree: Any) -> bool:
    return type(tree) in (list, tuple)


def _as_array(tree: Any) -> Dense | None:
    if not _is_sequence(tree):
        return tree if isinstance(tree, Dense) else None
    array = numbers_as_array(tree)
    if array is not None:
        array.note = "list"
    return array


def _as_list(tree: Any) -> Any:
    """An array of texts, or an empty one, can only be compared with a list as a list."""
    is_listlike = isinstance(tree, Dense) and (tree.raw.dtype.kind in "SU" or not tree.size)
    return tree.raw.tolist() if is_listlike else tree


def _alike_dicts(a: dict[Any, Any], b: dict[Any, Any]) -> tuple[dict[Any, Any], dict[Any, Any]]:
    pairs = {key: _alike(a[key], b[key]) for key in a if key in b}
    return a | {key: pair[0] for key, pair in pairs.items()}, b | {key: pair[1] for key, pair in pairs.items()}


def _alike_sequences(a: Any, b: Any) -> tuple[Any, Any]:
    if max(len(a), len(b)) > LONG_LIST:
        arrays = _as_array(a), _as_array(b)
        if None not in arrays:
            return arrays
        if any(arrays):  # Or the one would become an array later, and the other stay a list.
            return _alike_dicts(dict(enumerate(a)), dict(enumerate(b)))
    pairs = list(map(_alike, a, b))
    return [*(pair[0] for pair in pairs), *a[len(pairs) :]], [*(pair[1] for pair in pairs), *b[len(pairs) :]]


def _alike(a: Any, b: Any) -> tuple[Any, Any]:
    """Make a list of numbers an array where the other side has one, so that formats compare."""
    if type(a) is dict and type(b) is dict:
        return _alike_dicts(a, b)
    if _is_sequence(a) and _is_sequence(b):
        return _alike_sequences(a, b)
    if isinstance(a, Dense) != isinstance(b, Dense) and (_is_sequence(a) or _is_sequence(b)):
        arrays = _as_array(a), _as_array(b)
        return (_as_list(a), _as_list(b)) if None in arrays else arrays
    return a, b


def _without_prefix(own: Leaves, other: Leaves) -> tuple[Leaves, str] | None:
    """Find a wrapper's prefix, such as `module.`, without which most of the unpaired keys pair."""
    alone = [name for name in own if name not in other]
    parts = alone[0].split(".") if alone else []
    for start in range(len(parts)):
        for stop in range(start + 1, min(start + _LONGEST_PREFIX + 1, len(parts))):
            head, prefix = ("".join(f"{part}." for part in cut) for cut in (parts[:start], parts[start:stop]))
            moved = {
                name: head + name.removeprefix(head + prefix) for name in alone if name.startswith(head + prefix)
            }
            paired = sum(new in other for new in moved.values())
            if 2 * paired > len(moved) and own.keys().isdisjoint(moved.values()):
                renamed = {
                    moved.get(name, name): ((), leaf[1]) if name in moved else leaf for name, leaf in own.items()
                }
                return renamed, prefix
    return None


def _chosen(names: list[str], options: Options) -> list[str]:
    def is_under(name: str, key: str) -> bool:
        return name == key or name.startswith(key + ".")

    for key in options.keys:
        if not any(is_under(name, key) for name in names):
            known = {".".join(name.split(".")[:depth]) for name in names for depth in (1, key.count(".") + 1)}
            hint = suggestion(key, known) or f" There are {some(sorted(known), 4)}."
            raise EasyDebugError(f"the key {key!r} is in neither file.{hint}")
    wanted = [name for name in names if not options.keys or any(is_under(name, key) for key in options.keys)]
    return [name for name in wanted if options.wants(name)]


def _stored(path: str, value: Any) -> StoredLeaf:
    if not isinstance(value, Dense):
        return StoredLeaf(scalar_leaf(path, value), None, value=value)
    leaf = tensor_leaf(path, value)
    if value.note == "list":
        leaf.dtype = {"f": "float", "i": "int"}.get(value.raw.dtype.kind, value.dtype)
    return StoredLeaf(leaf, None, value=value)


def _key_types(a: Path, b: Path) -> TypesDiffer | None:
    """The keys 1 and "1" read the same in a dotted path."""
    for x, y in zip(a, b) if len(a) == len(b) else ():
        if str(x) == str(y) and isinstance(x, str) != isinstance(y, str):
            return TypesDiffer(f"the key {x!r}", f"the key {y!r}")
    return None


def _pair(name: str, a: Leaves, b: Leaves, options: Options) -> Pair:
    pair = Pair(None, _SITE, name)
    if name not in a or name not in b:
        pair.lacking = Which.SOURCE if name in b else Which.BASELINE
        return pair
    (source_keys, source_value), (baseline_keys, baseline_value) = a[name], b[name]
    source, baseline = (assembly.single(_stored(name, value), 0) for value in (source_value, baseline_value))
    if source.shape == baseline.shape:
        pair.shapes = _key_types(source_keys, baseline_keys)
        pair.tasks = [] if pair.shapes else [Task([(source, baseline)], options.bounds)]
        return pair
    pair.shapes = TypesDiffer(source.leaf.type_name, baseline.leaf.type_name)
    if isinstance(source_value, Dense) and isinstance(baseline_value, Dense):
        pair.tensors = source_value, baseline_value
    return pair


def pair_trees(source: Any, baseline: Any, options: Options, outcome: Outcome) -> list[Pair]:
    a, b = map(named_leaves, _alike(source, baseline))
    sides = [{options.renamed(name): leaf for name, leaf in a.items()}, b]
    for which in Which:
        if stripped := _without_prefix(sides[which], sides[which.other]):
            sides[which], prefix = stripped
            outcome.warn(f"the {which.noun}'s keys have the prefix {prefix!r}; they were paired without it")
            outcome.inexact = f"the prefix {prefix!r}"
    return [_pair(name, sides[0], sides[1], options) for name in _chosen(merge_orders(sides[::-1]), options)]
