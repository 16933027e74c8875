"""Compares the ranks of one run by their digests: replicas must be equal, and distinct values must not be."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from easy_debug.analysis.findings import charts
from easy_debug.analysis.findings.finding import Finding, Outcome, place
from easy_debug.analysis.options import Options
from easy_debug.analysis.rules.replica_mismatch import Disagreement, Spot
from easy_debug.analysis.timeline import completeness as health
from easy_debug.analysis.timeline.order import match_calls, merge_orders
from easy_debug.analysis.timeline.topology import watcher_facts
from easy_debug.base.selection import Selection, name_ranks, selects
from easy_debug.base.text import some
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.run import Run
from easy_debug.tensors.digest import odd_ranks
from easy_debug.tensors.shards import Layout, replica_class

_STATE = frozenset(("param", "buffer", "grad"))
_COMPARED = _STATE | {"dump", "optimizer"}
# A phase, a name, and the DataLoader worker or "eval" if any.
Name = tuple[str, str, str | None]


class Call(NamedTuple):
    """What is needed of a record to compare it, small enough to keep for every rank."""

    source: str | None
    # The ranks that it was meant for, or what kept it from being recorded.
    only: str | None
    gap: str | None
    # Of each leaf: path, peers, dtype, digest and shape. `peers` is None where nothing was declared.
    leaves: tuple[tuple[Any, ...], ...]


def _peers(layout: Layout) -> tuple[str, Any]:
    """Return how a leaf relates to other ranks', and what the ranks that it relates to have in common."""
    if layout["kind"] == "distinct":
        return "distinct", layout.get("group", "all")
    if layout.get("assumed"):
        return "assumed", layout["group"]
    group = replica_class(layout)
    return ("local", None) if group is None else ("replicated", group)


@dataclass
class _Gap:
    order: tuple[int, float]
    name: Name
    ranks: set[int]
    spot: Spot
    count: int = 1


@dataclass
class _Step:
    variants: dict[Name, dict[tuple[Any, ...], list[int]]] = field(default_factory=dict)
    sequences: dict[tuple[Name, ...], list[int]] = field(default_factory=dict)


class Replicas:
    def __init__(self, run: Run, options: Options, outcome: Outcome, chart: charts.Charts):
        self.run, self.options, self.outcome, self.chart = run, options, outcome, chart
        self.ranks = {rank for rank in run.ranks if selects(options.ranks, rank)}
        self._disagreement = Disagreement(run, options)
        self._stopped = health.stopped_at(run)
        self._stage = {index.rank: watcher_facts(index).get("stage") for index in run.indexes}
        self._filtered = bool(options.include or options.exclude or options.layouts)
        self._calls: dict[int, dict[Name, list[Any]]] = {}
        self._now = _Step()
        self._recorded: dict[Name, set[int]] = {}
        self._gaps: dict[Any, _Gap] = {}
        self._last_equal: dict[Any, int] = {}
        # For parameters that nothing declared: which ranks began as replicas of each other.
        self._classes: dict[str, dict[int, Any]] = {}
        self._constant: set[str] = set()
        self._sharded: dict[str, None] = {}
        self._broken: list[tuple[tuple[int, float], Finding]] = []
        self._never: dict[Any, tuple[tuple[Any, ...], Finding]] = {}
        self._later = 0
        # The `ranks` arguments of the records; None stands for all ranks.
        self.meant_for: set[str | None] = set()

    def take(self, index: Index, lines: Iterable[dict[str, Any]]) -> None:
        """Fold one writer's lines of the step into those of the others."""
        by_name: dict[Name, list[Any]] = {}
        order, worker = [], index.worker
        for line in lines:
            phase, layout = line["phase"], line.get("layout")
            if (phase not in _COMPARED and not layout and not self.options.layouts) or "skipped" in line:
                continue
            peers = layout and _peers(layout)
            leaves = [
                (
                    entry["path"],
                    _peers(entry["layout"]) if "layout" in entry else peers,
                    entry["dtype"],
                    entry.get("digest") or entry.get("value") or entry.get("sketch"),
                    *entry.get("shape", ()),
                )
                for entry in line["leaves"]
            ]
            if self._filtered and not (leaves := self._filter(line, leaves)):
                continue
            name = (phase, line["name"], "eval" if "eval" in line else worker)
            order.append(name)
            call = (line.get("source"), line.get("ranks"), line.get("gap"), tuple(leaves))
            if name in by_name:
                by_name[name].append(call)
            else:
                by_name[name] = [call]
        if worker:  # It comes back each epoch as another process.
            earlier = self._calls.setdefault(index.rank, {})
            for name, calls in by_name.items():
                earlier.setdefault(name, []).extend(calls)
        else:
            self._fold(index.rank, by_name)
        self._now.sequences.setdefault(tuple(order), []).append(index.rank)

    def _fold(self, rank: int, by_name: dict[Name, list[Any]]) -> None:
        variants = self._now.variants
        for name, calls in by_name.items():
            if name not in variants:
                variants[name] = {}
            variants[name].setdefault(tuple(calls), []).append(rank)

    def _filter(self, line: dict[str, Any], leaves: list[Any]) -> list[Any]:
        kept = []
        for path, peers, *mark in leaves:
            forced = self.options.layout(line["name"], path)
            if self.options.wants(line["name"], path) and (forced or peers or line["phase"] in _COMPARED):
                kept.append((path, _peers(forced) if forced else peers, *mark))
        return kept

    def end_step(self, step: int) -> None:
        for rank, by_name in self._calls.items():
            self._fold(rank, by_name)
        now, self._now, self._calls = self._now, _Step(), {}
        numbered = []
        for sequence in sorted(now.sequences, key=len, reverse=True):
            seen: Counter[Name] = Counter()
            numbered.append([(name, seen.update([name]) or seen[name] - 1) for name in sequence])
        positions = {call: position for position, call in enumerate(merge_orders(numbered))}
        names = {
            rank: hash(frozenset(n[1] for n in seq if n[0] == "param"))
            for seq, ranks in now.sequences.items()
            for rank in ranks
        }
        self.chart.mark(step, names, charts.EQUAL)
        for name, variants in now.variants.items():
            self._recorded.setdefault(name, set()).update(*variants.values())
            for number, found in enumerate(_by_call(variants)):
                self._call((step, positions.get((name, number), math.inf)), name, found, names)

    def _call(
        self, order: tuple[int, float], name: Name, found: list[tuple[Call, int, list[int]]], names: dict[int, int]
    ) -> None:
        """`found` holds each variant of one call, its number on the ranks that have it, and those ranks."""
        numbers = {rank: number for _, number, ranks in found for rank in ranks} if len(found) > 1 else {}
        spot = Spot(order[0], name, "", numbers or {found[0][2][0]: found[0][1]}, found[0][0].source)
        self.meant_for.add(found[0][0].only)
        if sum(len(ranks) for *_, ranks in found) < len(self.ranks) and name[0] in _COMPARED:
            only = Selection.of(found[0][0].only)
            have = {rank for *_, ranks in found for rank in ranks}
            self._gap(order, name, {rank for rank in self.ranks - have if selects(only, rank)}, spot)
        by_path: dict[str, list[tuple[tuple[Any, ...], list[int]]]] = {}
        for call, _, ranks in found:
            if call.gap:
                self.outcome.cannot_judge(
                    f"{place(*name[:2])} was not recorded on {name_ranks(ranks)}: {call.gap}"
                )
            for leaf in call.leaves:
                by_path.setdefault(leaf[0], []).append((leaf, ranks))
        everyone = (
            {rank for call, _, ranks in found if not call.gap for rank in ranks} if len(found) > 1 else set()
        )
        for path, leaves in by_path.items():
            here = spot._replace(leaf=path) if path else spot
            if everyone and name[0] == "dump" and all(leaf[1] != ("local", None) for leaf, _ in leaves):
                lacking = everyone.difference(*(ranks for _, ranks in leaves))
                self._recorded.setdefault((*name, path), set()).update(everyone - lacking)  # type: ignore[arg-type]
                self._gap(order, (*name, path), lacking, here)  # type: ignore[arg-type]
            elif name[0] == "dump" and path and (*name, path) not in self._last_equal:
                self._recorded.setdefault((*name, path), set()).update(*(ranks for _, ranks in leaves))  # type: ignore[arg-type]
            self._leaf(order, here, leaves, names)

    def _gap(self, order: tuple[int, float], name: Name, ranks: set[int], spot: Spot) -> None:
        if ranks:
            key = (name, frozenset(ranks), any(self._stopped.get(rank, math.inf) <= order[0] for rank in ranks))
            gap = self._gaps.setdefault(key, _Gap(order, name, ranks, spot, 0))
            gap.count += 1

    def _leaf(self, order: tuple[int, float], spot: Spot, leaves: list[Any], names: dict[int, int]) -> None:
        phase, name, _ = spot.name
        groups: dict[Any, dict[Any, list[int]]] = {}
        if phase in _STATE and all(leaf[1] is None for leaf, _ in leaves):
            marks = {rank: leaf[2:] for leaf, ranks in leaves for rank in ranks}
            classes = self._replicas_of(spot, marks, names)
            for rank, mark in marks.items():
                groups.setdefault(("replicated", classes.get(rank, -rank - 1)), {}).setdefault(mark, []).append(
                    rank
                )
        else:
            for leaf, ranks in leaves:
                peers = leaf[1] or ("assumed", "all")
                if peers[0] != "local":
                    groups.setdefault(peers, {}).setdefault(leaf[2:], []).extend(ranks)
        for (relation, group), variants in groups.items():
            if len(variants) == 1 and len(next(iter(variants.values()))) < 2:
                continue
            self.outcome.compared += 1
            if relation == "distinct":
                self._duplicates(order, spot, variants)
            elif len(variants) == 1:
                if (*spot.name, spot.leaf) not in self._last_equal:
                    self.chart.name(name if phase != "dump" else ".".join(filter(None, (name, spot.leaf))))
                self._last_equal[(*spot.name, spot.leaf)] = self._last_equal[(*spot.name, spot.leaf, group)] = (
                    spot.step
                )
            else:
                self._apart(order, spot, variants, relation == "assumed", group)

    def _replicas_of(self, spot: Spot, marks: dict[int, Any], names: dict[int, int]) -> dict[int, Any]:
        """Nothing declared this parameter, so its first step shows which ranks are replicas."""
        phase, name, _ = spot.name
        sizes = Counter(marks.values())
        if name not in self._classes:
            classes: dict[int, Any] = {rank: (self._stage[rank], names.get(rank)) for rank in marks}
            # Shards split the ranks evenly. A few odd ranks, or the same numbers in another order, are a fault.
            uneven = (
                len(set(sizes.values())) > 1
                and 2 * max(sizes.values()) > len(marks)
                and len({m[2:] for m in sizes}) == 1
            )
            if len(sizes) > 1 and not uneven and not self._disagreement.is_rearranged(spot, marks):
                if len(set(classes.values())) < len(set(zip(classes.values(), marks.values()))):
                    self._sharded[name] = None
                classes = {rank: (classes[rank], mark) for rank, mark in marks.items()}
            elif phase == "param" and len(marks) > 1 and self._disagreement.is_constant(spot, min(marks)):
                self._constant.add(name)
            self._classes[name] = classes
        elif name in self._constant and (phase == "grad" or len(sizes) > 1):
            # Shards of a bias that starts at zero look like replicas, until their gradients arrive.
            self._constant.discard(name)
            module = name.rpartition(".")[0]
            sibling = next((other for other in self._sharded if other.rpartition(".")[0] == module), None)
            if sibling and len(sizes) > 1 and len(sizes) >= len(set(self._classes[sibling].values())):
                self._classes[name], self._sharded[name] = self._classes[sibling], None
        return self._classes[name]

    def _keep(self, order: tuple[int, float], spot: Spot, finding: Finding) -> None:
        self.chart.mark(spot.step, finding.ranks, charts.WRONG)
        self.chart.name(
            spot.name[1] if spot.name[0] != "dump" else ".".join(filter(None, (spot.name[1], spot.leaf))),
            wrong=True,
        )
        if len(self._broken) < 1000 or order[0] <= self._broken[0][0][0]:
            self._broken.append((order, finding))
        else:
            self._later += 1

    def _duplicates(self, order: tuple[int, float], spot: Spot, variants: dict[Any, list[int]]) -> None:
        if same := [ranks for ranks in variants.values() if len(ranks) > 1]:
            ranks = sorted(rank for its in same for rank in its)
            finding = spot.finding(
                "duplicate", f"{name_ranks(same[0])} hold the same value at step {spot.step}", ranks
            )
            finding.details = ["it was declared distinct"]
            self._keep(order, spot, finding)

    def _apart(
        self, order: tuple[int, float], spot: Spot, variants: dict[Any, list[int]], assumed: bool, group: Any
    ) -> None:
        marks = {rank: mark for mark, ranks in variants.items() for rank in ranks}
        if self.options.bounds or self.options.tolerances:
            marks = self._disagreement.within_tolerance(spot, marks)
            if len(set(marks.values())) == 1:
                self.outcome.inexact = self.outcome.inexact or f"{spot.place} at step {spot.step}"
                self._last_equal[(*spot.name, spot.leaf, group)] = spot.step
                return
        odd = odd_ranks(marks)
        rest = sorted(marks.keys() - set(odd))
        last = self._last_equal.get((*spot.name, spot.leaf, group))
        verb = ("leave" if last is not None else "differ") + "s" * (len(odd) == 1) + " from" * (last is None)
        who = (
            f"{name_ranks(odd)} {verb} {name_ranks(rest)}"
            if rest
            else f"{name_ranks(odd)} disagree, with no majority,"
        )
        other = rest[0] if rest else next(rank for rank in sorted(marks) if marks[rank] != marks[odd[0]])
        finding = spot.finding("replica", f"{who} at step {spot.step}", odd)
        finding.last_equal = last
        pair = (odd[0], other) if rest else (other, odd[0])
        if assumed and last is None and spot.name[0] == "dump":
            finding.never_agreed = True
            self._never.setdefault((spot.name, spot.leaf), ((not rest, *order), finding))
            self._disagreement.promise(finding, spot, pair)
            return
        if marks[pair[0]][2:] != marks[pair[1]][2:]:
            finding.kind = "shape"
        self._disagreement.promise(finding, spot, pair)
        self._keep(order, spot, finding)

    def _settle_gaps(self) -> None:
        never: dict[str, list[str]] = {}
        for (_, _, stopped), gap in self._gaps.items():
            spot, recorded = gap.spot, self._recorded[gap.name]
            lacking = sorted(gap.ranks & recorded)
            if len(lacking) < len(gap.ranks) and spot.name[0] == "dump":
                never.setdefault(name_ranks(self.ranks - recorded), []).append(spot.place)
            indexes = [index for index in self.run.indexes if index.rank in lacking]
            if lacking and (stopped or any(map(health.is_damaged, indexes))):
                self.outcome.cannot_judge(
                    f"from step {spot.step} on, {name_ranks(lacking)} recorded less than the others"
                )
            elif lacking and spot.name[0] != "grad":
                finding = spot.finding(
                    "missing", f"{spot.place} is missing on {name_ranks(lacking)} at step {spot.step}", lacking
                )
                finding.details = ["other ranks recorded it here, and these record it elsewhere"]
                self._keep(gap.order, spot, finding)
                self._later += gap.count - 1
        for ranks, places in never.items():
            self.outcome.warn(f"{ranks} never recorded {some(list(dict.fromkeys(places)))}")

    def finish(self) -> list[tuple[tuple[Any, ...], Finding]]:
        """Return the findings, each with its place in the order of execution."""
        self._settle_gaps()
        if self._sharded:
            self.outcome.warn(
                f"{some(list(self._sharded), 2)}: taken for shards, as they differ across ranks from the first step on; "
                "watch(layouts=...) or --layout says otherwise"
            )
        self.outcome.total_findings += self._later
        broken = sorted(self._broken, key=lambda item: item[0])
        for _, finding in broken[1:]:
            first = broken[0][1]
            finding.consequence = finding.phase != "dump" and (finding.phase, finding.step) != (
                first.phase,
                first.step,
            )
        never = [
            ((math.inf, *order), finding)
            for order, finding in sorted(self._never.values(), key=lambda item: item[0])
        ]
        self._disagreement.explain([finding for _, finding in broken + never])
        return [*broken, *never]


def _by_call(variants: dict[tuple[Any, ...], list[int]]) -> list[list[tuple[Call, int, list[int]]]]:
    """Line up the calls of a name, so that a rank which skipped one is not shifted against the others."""
    longest = max(variants, key=lambda calls: (len(calls), len(variants[calls])))
    found: list[list[tuple[Call, int, list[int]]]] = [[] for _ in longest]
    for calls, ranks in variants.items():

        def cost(own: int, other: int, calls: Any = calls) -> float:
            return (calls[own][3] != longest[other][3]) + (calls[own][0] != longest[other][0])

        for number, slot in enumerate(match_calls(len(calls), len(longest), cost)):
            found[slot].append((Call(*calls[number]), number, ranks))
    return found
