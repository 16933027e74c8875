"""Under --by-value, gives the tensors of one checkpoint the keys and shapes that they have in another."""

from __future__ import annotations

from easy_debug.analysis.by_value.origins import made
from easy_debug.analysis.by_value.weights import WeightMap
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.matching.key_names import Leaves
from easy_debug.analysis.resharding import assembly
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.leaves import tensor_leaf


def _tensors(leaves: Leaves) -> dict[str, StoredLeaf]:
    return {
        name: StoredLeaf(tensor_leaf(name, value), None, value=value)
        for name, (_, value) in leaves.items()
        if isinstance(value, Dense) and value.is_numeric and value.shape
    }


def translated(source: Leaves, baseline: Leaves, outcome: Outcome) -> Leaves:
    """What is not paired by value keeps its key, and so is paired by that, or is missing."""
    own, others = _tensors(source), _tensors(baseline)
    found = WeightMap(*({name: assembly.single(each, 0) for name, each in side.items()} for side in (own, others)))
    found.pair_constants(found.target, found.other)
    outcome.weight_map = found.describe()
    outcome.note_inexact("the start, as the keys differ")
    left = set(found.only_in_other())
    rest = {
        f"{name} of the baseline" if name in found.origins else name: leaf
        for name, leaf in baseline.items()
        if name not in found.other or name in left
    }
    leaves = {}
    for name, origin in found.origins.items():
        parts = [others[piece.name] for piece in origin.pieces]
        leaves[name] = source[name][0], parts[0].value if origin.is_plain else made(origin, parts, name)
    return leaves | rest
