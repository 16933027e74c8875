"""Pairs the leaves of two values, such as two checkpoints, whatever formats they came in."""

from __future__ import annotations

from typing import Any

from easy_debug.analysis.findings.evidence import TypesDiffer, Which
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.matching import tied_weights
from easy_debug.analysis.matching.columns import Column, ColumnPair, cells_to_measure, paired_columns
from easy_debug.analysis.matching.key_names import Leaves, Names, renamed
from easy_debug.analysis.matching.keys_by_value import translated
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.saved_outputs import are_outputs
from easy_debug.analysis.measuring.measure_pair import Task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding import assembly
from easy_debug.analysis.timeline.order import merge_orders
from easy_debug.base.text import count, shorten, some
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.leaves import scalar_leaf, tensor_leaf
from easy_debug.tensors.tables import Table, from_rows
from easy_debug.tensors.trees import (
    CLASS_KEY,
    LONG_LIST,
    UNSEEN_PREFIX,
    Disputed,
    Path,
    is_unseen,
    named_leaves,
    numbers_as_array,
)

_SITE = Site(Role.FILE, "")
# Looking for a lacking key's twin reads tensors again, and a model ties few.
_LIKELY_TIES = 3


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


def _alike_dicts(a: dict[Any, Any], b: dict[Any, Any], outcome: Outcome) -> tuple[dict[Any, Any], dict[Any, Any]]:
    pairs = {key: _alike(a[key], b[key], outcome) for key in a if key in b}
    return a | {key: pair[0] for key, pair in pairs.items()}, b | {key: pair[1] for key, pair in pairs.items()}


def _alike_sequences(a: Any, b: Any, outcome: Outcome) -> tuple[Any, Any]:
    if max(len(a), len(b)) > LONG_LIST:
        tables = [from_rows(rows) for rows in (a, b) if all(map(_is_sequence, rows))]
        if len(tables) == 2 and None not in tables:
            return _alike(tables[0], tables[1], outcome)
        arrays = _as_array(a), _as_array(b)
        if None not in arrays:
            return arrays
        if any(arrays):  # Or the one would become an array later, and the other stay a list.
            return _alike_dicts(dict(enumerate(a)), dict(enumerate(b)), outcome)
    pairs = [_alike(x, y, outcome) for x, y in zip(a, b)]
    return [*(pair[0] for pair in pairs), *a[len(pairs) :]], [*(pair[1] for pair in pairs), *b[len(pairs) :]]


def _alike(a: Any, b: Any, outcome: Outcome) -> tuple[Any, Any]:
    """Make a list of numbers an array where the other side has one, so that formats compare."""
    if isinstance(a, Table) and isinstance(b, Table):
        return paired_columns(a, b, outcome)
    a, b = (tree.as_tree() if isinstance(tree, Table) else tree for tree in (a, b))
    if type(a) is dict and type(b) is dict:
        return _alike_dicts(a, b, outcome)
    if _is_sequence(a) and _is_sequence(b):
        return _alike_sequences(a, b, outcome)
    if isinstance(a, Dense) != isinstance(b, Dense) and (_is_sequence(a) or _is_sequence(b)):
        arrays = _as_array(a), _as_array(b)
        return (_as_list(a), _as_list(b)) if None in arrays else arrays
    return a, b


def _stored(path: str, value: Any) -> StoredLeaf:
    if isinstance(value, StoredLeaf):
        return value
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


def _set_values(pair: Pair, source: Any, baseline: Any, options: Options) -> None:
    """Where replicas disagree, each is held against the other side."""
    sources, baselines = (
        value.versions if isinstance(value, Disputed) else [value] for value in (source, baseline)
    )
    values = [(a, baselines[0]) for a in sources] + [(sources[0], b) for b in baselines[1:]]
    for a, b in values:
        fit = assembly.single(_stored(pair.leaf, a), 0), assembly.single(_stored(pair.leaf, b), 0)
        if fit[0].shape != fit[1].shape:
            pair.tasks, pair.shapes = [], TypesDiffer(fit[0].leaf.type_name, fit[1].leaf.type_name)
            pair.tensors = (a, b) if isinstance(a, Dense) and isinstance(b, Dense) else None
            return
        # Two values that were rounded from nearly the same number may be neighbours in the coarser dtype.
        share = 2 * max(dtypes.rounding(side.leaf.dtype)[0] for side in fit)
        is_half = max(dtypes.noise(side.leaf.dtype) for side in fit) > dtypes.noise("float32")
        pair.tasks.append(Task([fit], options.bounds, share=share if pair.is_stored and is_half else 0.0))


def _column_pair(name: str, a: Column, b: Column, options: Options) -> Pair:
    pair = ColumnPair(None, _SITE, name, is_stored=True, lines=(a.lines, b.lines))
    if len(a.cells) != len(b.cells):
        pair.shapes = TypesDiffer(count(len(a.cells), "row"), count(len(b.cells), "row"))
    elif not a.cells:
        pair.trouble = "both tables have a header and no rows"
    else:
        pair.rows, source, baseline = cells_to_measure(a, b)
        _set_values(pair, source, baseline, options)
    return pair


def _trouble(name: str, value: Any, keys: Leaves) -> str:
    """Return why a leaf cannot be compared at all."""
    if is_unseen(value):
        return shorten(value, 200)
    # The first release wrote such a value as an object with this one field.
    parent, dot, last = name.rpartition(".")
    if last == "repr" and isinstance(value, str) and value.startswith("<") and parent + dot + CLASS_KEY in keys:
        return UNSEEN_PREFIX + shorten(value)
    is_tree = isinstance(value, Disputed) and any(type(part) in (dict, list, tuple) for part in value.versions)
    return str(value) if is_tree else ""


def _pair(name: str, a: Leaves, b: Leaves, options: Options, is_stored: bool) -> Pair:
    # Nothing says of a value without a key that it was not computed.
    pair = Pair(None, _SITE, name, is_stored=is_stored and bool(name))
    if name not in a or name not in b:
        pair.lacking = Which.SOURCE if name in b else Which.BASELINE
        return pair
    (source_keys, source), (baseline_keys, baseline) = a[name], b[name]
    if isinstance(source, Column) and isinstance(baseline, Column):
        return _column_pair(name, source, baseline, options)
    pair.trouble = _trouble(name, source, a) or _trouble(name, baseline, b)
    pair.shapes = _key_types(source_keys, baseline_keys)
    if not (pair.shapes or pair.trouble):
        _set_values(pair, source, baseline, options)
    return pair


def _say_what_keys_show(pairs: list[Pair], sides: list[Leaves], outcome: Outcome) -> None:
    for pair in pairs:
        for which, side in zip(Which, sides):
            value = side[pair.leaf][1] if pair.leaf in side else None
            if isinstance(value, Disputed) and not pair.trouble:
                outcome.cannot_judge(f"{pair.place or 'the value'}: {value} in the {which.noun}")
    lacks = [(pair.leaf, pair.lacking) for pair in pairs if pair.lacking is not None]
    for name, lacking in lacks[:_LIKELY_TIES]:
        if twin := tied_weights.equal_twin(name, sides[lacking], sides[lacking.other]):
            outcome.warn(
                f"{name} equals {twin} in the {lacking.other.noun}, so it may be an alias that safetensors dropped; "
                "neither file shows a tie, so leave it out with --exclude if it is one"
            )


def pair_trees(source: Any, baseline: Any, options: Options, outcome: Outcome) -> list[Pair]:
    a, b = (tied_weights.with_noted_aliases(named_leaves(tree)) for tree in _alike(source, baseline, outcome))
    names = Names([renamed(a, options), translated(a, b, outcome) if options.by_value else b], options)
    if not options.by_value:
        names.remove_prefixes(outcome)
    aliases = tied_weights.settle(names.sides)
    every = merge_orders(names.sides[::-1])
    chosen = names.chosen(every)
    if not chosen:
        outcome.cannot_judge(
            f"the filters match nothing; the keys are {some([name or '(none)' for name in every])}"
        )
    for which, name, kept in aliases:
        if name in chosen:
            outcome.warn(f"{name} is an alias of {kept}, which the {which.noun}'s safetensors holds in its place")
    is_chain = not options.by_value and all(
        are_outputs(value for _, value in side.values()) for side in names.sides
    )
    pairs = [_pair(name, names.sides[0], names.sides[1], options, not is_chain) for name in chosen]
    if is_chain and len(pairs) > 1:
        outcome.notes.append(
            "by their shapes these are outputs of one batch, so each may inherit the errors before it"
        )
    _say_what_keys_show(pairs, names.sides, outcome)
    return pairs
