"""Do the ranks hold the same value? Asked inside the job."""

from __future__ import annotations

import sys
from typing import Any

from easy_debug.base.errors import warn
from easy_debug.base.selection import name_ranks, pack_numbers
from easy_debug.base.text import count, escape, number, table
from easy_debug.interactive.console import write_whole
from easy_debug.interactive.exchange import exchange
from easy_debug.tensors.digest import odd_ranks
from easy_debug.tensors.leaves import Entry, describe_leaf, signature
from easy_debug.tensors.shards import replica_class
from easy_debug.tensors.statistics import nonfinite
from easy_debug.tensors.trees import flatten, normalise

Described = dict[int, dict[str, Entry]]


def _describe(value: Any) -> dict[str, Entry]:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.nn.Module):
        from easy_debug.adapters.model import shared_state

        value = shared_state(value)
    return {path: describe_leaf(path, leaf) for path, leaf in flatten(normalise(value)).items()}


def _odd(entries: dict[int, Entry | None]) -> tuple[list[int], bool]:
    """Return the odd ranks, and whether any two ranks were compared at all."""
    classes: dict[Any, dict[int, Any]] = {}
    for rank, entry in entries.items():
        layout = entry and entry.get("layout")
        classes.setdefault(replica_class(layout) if layout else "all", {})[rank] = entry and signature(entry)
    classes.pop(None, None)
    odd = [rank for marks in classes.values() if len(set(marks.values())) > 1 for rank in odd_ranks(marks)]
    return sorted(odd), any(len(marks) > 1 for marks in classes.values())


def _by_leaf(described: Described) -> dict[str, dict[int, Entry | None]]:
    paths = dict.fromkeys(path for entries in described.values() for path in entries)
    return {path: {rank: entries.get(path) for rank, entries in described.items()} for path in paths}


def _row(entry: Entry | None) -> list[str]:
    if entry is None:
        return ["absent"]
    if "shape" not in entry:
        return ["-", entry["dtype"], entry.get("value", "(long)")[:40]]
    stats = entry["stats"]
    numbers = [number(stats.get(key), 6) for key in ("min", "max", "mean", "norm")]
    return [str(entry["shape"]), entry["dtype"], *numbers, f"{nonfinite(stats):,}"]


def _summary(name: str | None, described: Described) -> str:
    leaves = _by_leaf(described)
    rows = [["leaf", "ranks", "shape", "dtype", "min", "max", "mean", "norm", "non-finite", ""]]
    for path, entries in leaves.items():
        odd = _odd(entries)[0]
        equal: dict[Any, list[int]] = {}
        for rank, entry in sorted(entries.items()):
            equal.setdefault(entry and signature(entry), []).append(rank)
        for ranks in equal.values():
            row = _row(entries[ranks[0]])
            mark = "<- odd" if ranks[0] in odd and len(odd) < len(entries) else ""
            rows.append([path, pack_numbers(ranks), *row, *[""] * (7 - len(row)), mark])
    lines = table([row[1:] for row in rows] if list(leaves) == [""] else rows)
    return "".join(f"{escape(line)}\n" for line in [*([name] if name else []), *lines])


def print_summary(value: Any, name: str | None = None, *, group: Any = None) -> None:
    """Collective. Print one table in rank order. Equal ranks share a row, and the odd one is marked."""
    exchange("print_summary", group, _describe(value), lambda described: write_whole(_summary(name, described)))


def _complaint(name: str | None, described: Described) -> str | None:
    results = {path: _odd(entries) for path, entries in _by_leaf(described).items()}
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
