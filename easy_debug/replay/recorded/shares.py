"""How a step was spread: the stage and the share of each rank, and the passes that ranks made together."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable

from easy_debug.base.selection import unpack_numbers
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.recorded.passes import Call, Pass, across_ranks, across_stages
from easy_debug.schema.events import OptimizerFacts
from easy_debug.schema.layouts import Axis
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index


def _first_in_group(index: Index, axis: Axis) -> int:
    return min(unpack_numbers(index.facts.groups[axis])) if axis in index.facts.groups else index.rank


def _is_same_stage(own: Call, others: list[Call], weighted: set[str]) -> bool:
    """A later stage calls other layers, and is given what an earlier one returned, or else another kind of input."""
    inputs = own[0].record.leaves
    if {leaf.signature for leaf in inputs} & {
        leaf.signature for call in others for leaf in call[-1].record.leaves if leaf.shape
    }:
        return False
    called = [weighted.intersection(each.name for each in call) for call in (own, others[0])]
    kinds = [
        [(leaf.dtype, len(leaf.shape)) for leaf in leaves[:1]] for leaves in (inputs, others[0][0].record.leaves)
    ]
    return kinds[0] == kinds[1] and (not any(called) or not called[0].isdisjoint(called[1]))


def _stages(calls: dict[Index, list[Call]], weighted: set[str]) -> dict[int, int]:
    """`weighted` are the modules that have weights."""
    guessed: list[list[Call]] = []
    stages = {}
    for index, (first, *_) in calls.items():
        if index.facts.stage is not None:
            stages[index.rank] = index.facts.stage
            continue
        alike = (stage for stage, others in enumerate(guessed) if _is_same_stage(first, others, weighted))
        stage = stages[index.rank] = next(alike, len(guessed))
        if stage == len(guessed):
            guessed.append([])
        guessed[stage].append(first)
    return stages


def _shares(calls: dict[Index, list[Call]], stages: dict[int, int]) -> dict[int, int]:
    """Where no adapter tells, the ranks of a stage that were given the same inputs have one share of the batch."""
    batches: dict[int, dict[Hashable, int]] = defaultdict(dict)
    shares: dict[int, int] = {}
    for index, own in calls.items():
        rank, groups = index.rank, index.facts.groups
        if Axis.DATA in groups and rank in (group := sorted(unpack_numbers(groups[Axis.DATA]))):
            shares[rank] = group.index(rank)
        elif (first := _first_in_group(index, Axis.TENSOR)) in shares:
            shares[rank] = shares[first]
        else:
            batch = tuple(leaf.signature for call in own[:1] for leaf in call[0].record.leaves)
            shares[rank] = batches[stages[rank]].setdefault(batch, len(batches[stages[rank]]))
    return shares


def _passes(step: ModelStep, calls: dict[Index, list[Call]]) -> list[Pass]:
    # By share and call; then by a rank's part of the model, and its stage.
    parts: dict[tuple[int, Hashable], dict[tuple[int, int], list[Call]]] = {}
    for index, own in calls.items():
        seen: Counter[Hashable] = Counter()
        for call in own:
            record = call[0].record
            key = record.generating, record.micro, record.name, record.call
            # A rank of a pipeline that makes one call several times runs several parts of the model.
            part, repeat = (seen[key], 0) if index.facts.stage is not None else (0, seen[key])
            seen[key] += 1
            stage = step.stages[index.rank] if record.stage is None else record.stage
            of_call = parts.setdefault((step.shares[index.rank], (key, repeat)), {})
            of_call.setdefault((part, stage), []).append(call)
    passes: list[Pass] = []
    numbers: Counter[int] = Counter()
    for (share, _), stages in sorted(parts.items(), key=lambda item: item[0][0]):
        whole = across_stages([across_ranks(stages[place], step.model.local_name) for place in sorted(stages)])
        passes.append(Pass(share, whole, numbers[share]))
        numbers[share] += 1
    return passes


def _note_moved_weights(step: ModelStep) -> None:
    """Weights are recorded once a step. A batch that comes again, or a call after the update, may meet others.

    So may the training after a validation in train mode, if the update then found other weights.
    """
    seen: set[Hashable] = set()
    updates = [stored for records in step.held[Role.UPDATE].values() for stored in records]
    updated_at = {stored.origin: stored.record.seq for stored in updates}
    has_formula = any(facts.formula for index in step.indexes for facts in index.events(OptimizerFacts))
    were_others = bool(updates) and (not has_formula or any(stored.leaves[0].before for stored in updates))
    for each in step.passes:
        record, index = each.entry.records[0]
        batch = each.share, each.entry.name, tuple(leaf.signature for leaf in record.leaves)
        is_late = record.seq > updated_at.get(index, record.seq)
        follows_validation = were_others and each.builds_graph and not step.passes[0].builds_graph
        each.may_have_moved = is_late or follows_validation or (batch in seen and record.is_model_input)
        seen.add(batch)


def add_passes(step: ModelStep, calls: dict[Index, list[Call]]) -> None:
    """Take each process's calls of the model."""
    step.stages = _stages(calls, step.model.modules)
    step.shares = _shares(calls, step.stages)
    step.passes = _passes(step, calls)
    _note_moved_weights(step)
