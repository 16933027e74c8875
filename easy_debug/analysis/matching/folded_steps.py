"""Takes the steps of a run that only infers as one. Each call is a step there, and a text may span any of them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.matching.compared_run import ComparedRun
from easy_debug.analysis.matching.step_of_one_run import Side, Sides
from easy_debug.analysis.matching.step_tokens import StepTokens, entries, given
from easy_debug.analysis.timeline.order import ByRank
from easy_debug.analysis.tokens.batch import is_integer
from easy_debug.base.selection import name_numbers
from easy_debug.schema.record import WITHOUT_GRADIENTS
from easy_debug.schema.roles import Role, StepPart

# Opens both runs anew, since a run is read only forwards.
Opener = Callable[[], tuple[ComparedRun, ComparedRun]]


class Folding(NamedTuple):
    # Of each side, in the baseline's numbers.
    steps: tuple[list[int], list[int]]
    # The side that trains, if one does, and its steps that have other weights.
    trainer: Which | None = None
    later: list[int] = []

    def side(self, which: Which, run: ComparedRun) -> Side:
        side = as_one([run.side(step) for step in self.steps[which]])
        side.only_infers = self.trainer is which.other
        return side

    def notes(self) -> list[str]:
        spans = [
            f"the {which.noun}'s {name_numbers('step', own)}"
            for which, own in zip(Which, self.steps)
            if len(own) > 1
        ]
        notes = (
            [f"no weight changes, so {' and '.join(spans)} are taken as the calls of one step"] if spans else []
        )
        if self.trainer is not None and self.later:
            notes.append(
                f"not compared: the {self.trainer.noun}'s {name_numbers('step', self.later)}, which follow an update"
            )
        return notes


def as_one(sides: list[Side]) -> Side:
    """The calls of later steps become further micro-batches. The state is that of the first step."""
    by_rank: ByRank = {}
    passes = 0
    for number, side in enumerate(sides):
        for rank, records in side.by_rank.items():
            by_rank.setdefault(rank, {}).update(
                (site._replace(micro=site.micro + passes), stored)
                for site, stored in records.items()
                if not (number and site.role.traits.part is StepPart.START)
            )
        passes += 1 + max((site.micro for records in side.by_rank.values() for site in records), default=0)
    return dataclasses.replace(sides[0], by_rank=by_rank, is_partial=any(side.is_partial for side in sides))


def _trains(side: Side) -> bool:
    sites = (site for records in side.by_rank.values() for site in records)
    return bool(side.optimizers) or any(site.role.traits.part is StepPart.BACKWARD for site in sites)


def _has_text(side: Side) -> bool:
    ids = [(stored, leaf) for stored in entries(side) for leaf in stored.leaves if is_integer(leaf)]
    return bool(ids) and all(stored.stored(leaf).has_value for stored, leaf in ids)


def _weights(side: Side) -> Hashable:
    records = (item for of_rank in side.by_rank.values() for item in of_rank.items())
    return frozenset(
        (site.name, leaf.signature)
        for site, stored in records
        if site.role is Role.PARAM
        for leaf in stored.leaves
    )


def _infers_alike(run: ComparedRun, steps: list[int], first: Side) -> dict[int, list[Hashable]] | None:
    """Return what each step was given, unless one of them trains or has other weights."""
    inputs, weights = {steps[0]: given(first)}, _weights(first)
    for step in steps[1:]:
        side = run.side(step)
        if _trains(side) or _weights(side) not in (weights, frozenset()):
            return None
        inputs[step] = given(side)
    return inputs


def _unexplained(sides: Sides) -> int:
    tokens = StepTokens(sides, are_alike=False, is_forced=True)
    return sum(stream.alignment.pairing.unexplained for stream in tokens.by_token)


def _decodes(side: Side) -> bool:
    return any(leaf.shape[1:] == (1,) for stored in entries(side) for leaf in stored.leaves if is_integer(leaf))


def _is_better_as_one(runs: tuple[ComparedRun, ComparedRun], steps: tuple[list[int], list[int]]) -> bool:
    """Step by step, a finding has its own step. So that is kept where it pairs as many tokens."""
    sources, baselines = ([run.side(step) for step in own] for run, own in zip(runs, steps))
    # One token is no text by which rows could be paired.
    if any(_decodes(side) for own in (sources, baselines) for side in own[1:]):
        return True
    together = _unexplained((as_one(sources), as_one(baselines)))
    apart = sum(map(_unexplained, zip(sources, baselines)))
    return 2 * together < apart or (not together and len(sources) != len(baselines))


def folding(open_runs: Opener, selected: list[int]) -> Folding | None:
    """Return None where the runs are to be compared step by step."""
    runs = open_runs()
    source, baseline = (
        sorted({step + run.offset for step in run.run.steps}.intersection(selected)) for run in runs
    )
    steps = source, baseline
    if not all(steps) or all(run.has_optimizer for run in runs):
        return None
    firsts = [run.side(own[0]) for run, own in zip(runs, steps)]
    trainers = [which for which in Which if _trains(firsts[which])]
    if len(trainers) > 1 or not all(map(_has_text, firsts)):
        return None
    inputs = [
        {} if which in trainers else _infers_alike(runs[which], steps[which], firsts[which]) for which in Which
    ]
    if inputs[0] is None or inputs[1] is None:
        return None
    if trainers:
        trainer = trainers[0]
        if any(stored.record.root != WITHOUT_GRADIENTS for stored in entries(firsts[trainer.other])):
            return None
        return Folding(
            (source[:1], baseline) if trainer is Which.SOURCE else (source, baseline[:1]),
            trainer,
            steps[trainer][1:],
        )
    if max(map(len, steps)) == 1 or all(inputs[1].get(step, own) == own for step, own in inputs[0].items()):
        return None
    return Folding(steps) if _is_better_as_one(open_runs(), steps) else None
