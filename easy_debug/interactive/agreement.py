"""Do the ranks hold the same value? Asked inside the job."""

from __future__ import annotations

import sys
from typing import Any

from easy_debug.base.errors import warn
from easy_debug.base.selection import name_ranks, pack_numbers
from easy_debug.base.text import count, escape, number, table
from easy_debug.interactive.console import write_whole
from easy_debug.interactive.exchange import exchange
from easy_debug.schema import codec
from easy_debug.schema.layouts import replica_class
from easy_debug.schema.leaf import Leaf, Signature
from easy_debug.tensors.digest import odd_ranks
from easy_debug.tensors.leaves import describe_leaf
from easy_debug.tensors.trees import flatten, normalise

# None for a rank that lacks the leaf.
ByRank = dict[int, Leaf | None]


def _describe(value: Any) -> str:
    """Return the value's leaves as text for the other ranks. Of a model, those that are not this rank's own."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.nn.Module):
        from easy_debug.adapters.model import ModelTree

        tree = ModelTree(value)
        value = {held.name: held.tensor for held in (*tree.parameters(), *tree.buffers()) if held.layout is None}
    return codec.encode_leaves([describe_leaf(path, leaf) for path, leaf in flatten(normalise(value)).items()])


def _signature(leaf: Leaf | None) -> Signature | None:
    return None if leaf is None else leaf.signature


def _odd(leaves: ByRank) -> tuple[list[int], bool]:
    """Return the odd ranks, and whether any two ranks were compared at all."""
    classes: dict[Any, dict[int, Signature | None]] = {}
    for rank, leaf in leaves.items():
        replicas = replica_class(leaf.layout) if leaf and leaf.layout else "all"
        if replicas is not None:
            classes.setdefault(replicas, {})[rank] = _signature(leaf)
    odd = [
        rank
        for signatures in classes.values()
        if len(set(signatures.values())) > 1
        for rank in odd_ranks(signatures)
    ]
    return sorted(odd), any(len(signatures) > 1 for signatures in classes.values())


def _by_path(described: dict[int, str]) -> dict[str, ByRank]:
    by_path: dict[str, ByRank] = {}
    for rank, text in described.items():
        for leaf in codec.decode_leaves(text):
            if leaf.path not in by_path:
                by_path[leaf.path] = dict.fromkeys(described)
            by_path[leaf.path][rank] = leaf
    return by_path


def _row(leaf: Leaf | None) -> list[str]:
    if leaf is None:
        return ["absent"]
    if not leaf.is_tensor:
        return ["-", leaf.dtype, "(long)" if leaf.value is None else leaf.value[:40]]
    stats = leaf.stats
    numbers = [number(value, 6) for value in (stats.min, stats.max, stats.mean, stats.norm)]
    return [str(list(leaf.shape)), leaf.dtype, *numbers, f"{stats.nonfinite:,}"]


def _summary(name: str | None, described: dict[int, str]) -> str:
    leaves = _by_path(described)
    rows = [["leaf", "ranks", "shape", "dtype", "min", "max", "mean", "norm", "non-finite", ""]]
    for path, by_rank in leaves.items():
        odd = _odd(by_rank)[0]
        equal: dict[Any, list[int]] = {}
        for rank in sorted(by_rank):
            equal.setdefault(_signature(by_rank[rank]), []).append(rank)
        for ranks in equal.values():
            row = _row(by_rank[ranks[0]])
            mark = "<- odd" if ranks[0] in odd and len(odd) < len(by_rank) else ""
            rows.append([path, pack_numbers(ranks), *row, *[""] * (7 - len(row)), mark])
    lines = table([row[1:] for row in rows] if list(leaves) == [""] else rows)
    return "".join(f"{escape(line)}\n" for line in [*([name] if name else []), *lines])


def print_summary(value: Any, name: str | None = None, *, group: Any = None) -> None:
    """Collective. Print one table in rank order. Equal ranks share a row, and the odd one is marked."""
    exchange("print_summary", group, _describe(value), lambda described: write_whole(_summary(name, described)))


def _complaint(name: str | None, described: dict[int, str]) -> str | None:
    results = {path: _odd(by_rank) for path, by_rank in _by_path(described).items()}
    wrong = [(path, odd) for path, (odd, _) in results.items() if odd]
    if not wrong:
        if len(described) > 1 and not any(compared for _, compared in results.values()):
            warn(
                f"assert_in_sync compared nothing: every part of {name or 'the value'} is a shard with no replica"
            )
        return None
    path, odd = wrong[0]
    rest = sorted(set(described) - set(odd))
    verb = "differs" if len(odd) == 1 else "differ"
    who = (
        f"{name_ranks(odd)} {verb} from {name_ranks(rest)}"
        if rest
        else f"{name_ranks(odd)} differ, with no majority"
    )
    more = f" ({count(len(wrong) - 1, 'more value')} too)" if len(wrong) > 1 else ""
    return escape(f"{' > '.join(filter(None, (name, path))) or 'the value'} is out of sync: {who}{more}")


def assert_in_sync(value_or_model: Any, name: str | None = None, *, group: Any = None) -> None:
    """Collective. Raise the same AssertionError on all ranks unless they hold the same bits."""
    if complaint := exchange("assert_in_sync", group, _describe(value_or_model), lambda d: _complaint(name, d)):
        raise AssertionError(complaint)
