"""The order of execution across ranks, and which of a name's calls are the same call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from easy_debug.store.runs.index import Index
from easy_debug.store.runs.recorded import Record

K = TypeVar("K", bound=Hashable)
PASSES = ("input", "output", "recompute", "grad_output")
_MOST_CELLS = 500_000


class Key(NamedTuple):
    """What makes records of one step counterparts, on any rank of any run."""

    phase: str
    name: str
    # A DataLoader worker's name, or "eval" for a forward pass without gradients.
    lane: str
    micro: int
    call: int


def keyed(
    writers: Iterable[tuple[Index, list[dict[str, Any]]]], rename: Callable[[str], str] = str
) -> dict[int, dict[Key, Record]]:
    """Return each rank's records in the order in which they ran."""
    by_rank: dict[int, dict[Key, Record]] = {}
    counts: dict[Any, int] = {}
    for index, lines in writers:
        records = by_rank.setdefault(index.rank, {})
        for line in lines:
            lane = index.worker or ("eval" if line.get("eval") else "")
            key = Key(line["phase"], rename(line["name"]), lane, line.get("micro", 0), line.get("call", 0))
            if key.phase not in PASSES:
                group = (index.rank, key[:4])
                counts[group] = counts.get(group, -1) + 1
                key = key._replace(call=counts[group])
            while key in records:
                key = key._replace(call=key.call + 1)
            records[key] = Record(line, index)
    return by_rank


def merge_orders(sequences: Iterable[Iterable[K]]) -> list[K]:
    """Join sequences into one. What is new goes as late as its successors allow, as later stages do."""
    merged: list[K] = []
    known: set[K] = set()
    for sequence in sequences:
        before: dict[K, list[K]] = {}
        waiting: list[K] = []
        for key in dict.fromkeys(sequence):
            if key not in known:
                waiting.append(key)
            elif waiting:
                before[key], waiting = waiting, []
        if before or waiting:
            merged = [new for key in merged for new in (*before.get(key, ()), key)] + waiting
            known = set(merged)
    return merged


def execution_order(by_rank: Mapping[int, Sequence[Key]], stages: Mapping[int, int]) -> list[tuple[int, Key]]:
    """Return stages and keys: forward passes go up the stages, and backward passes down."""
    by_stage: dict[int, list[Sequence[Key]]] = {}
    for rank in sorted(by_rank):
        by_stage.setdefault(stages.get(rank, 0), []).append(by_rank[rank])
    places: dict[tuple[int, Key], tuple[int, ...]] = {}
    for stage, sequences in by_stage.items():
        section: tuple[int, ...] = (0, 0, 0, stage)
        for position, key in enumerate(merge_orders(sequences)):
            if key.phase in PASSES:
                backward = key.phase in ("recompute", "grad_output")
                section = (1, key.micro, backward, -stage if backward else stage)
            elif key.phase in ("grad", "optimizer"):
                section = (2, 0, 0, stage)
            places[stage, key] = (*section, position)
    return sorted(places, key=places.__getitem__) if len(by_stage) > 1 else list(places)


def match_calls(fewer: int, more: int, cost: Callable[[int, int], float]) -> list[int]:
    """Return which of `more` calls each of `fewer` calls is, so that a skipped one shifts nothing."""
    spare = more - fewer
    if not fewer or not spare or fewer * (spare + 1) > _MOST_CELLS:
        return list(range(fewer))
    # totals[i][k] is the least cost of calls 0..i when call i has skipped k.
    totals: list[list[float]] = []
    for i in range(fewer):
        row, least = [], float("inf") if i else 0.0
        for k in range(spare + 1):
            least = min(least, totals[-1][k]) if i else least
            row.append(least + cost(i, i + k))
        totals.append(row)
    matched, k = [], spare
    for i in reversed(range(fewer)):
        k = min(range(k + 1), key=totals[i].__getitem__)
        matched.append(i + k)
    return matched[::-1]
