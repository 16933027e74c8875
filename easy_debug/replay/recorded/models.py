"""Finds the models of a run, and sorts the records of a step among them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from msgspec import structs

from easy_debug.analysis.options import Options
from easy_debug.replay.recorded.model_step import ModelStep, RecordedModel
from easy_debug.replay.recorded.passes import Call, calls_of_process
from easy_debug.replay.recorded.shares import add_passes
from easy_debug.schema.record import Record, is_inside
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.step_reader import Writers
from easy_debug.store.runs.stored_record import StoredRecord

_GENERATORS = "rng"
_HELD = {Role.BUFFER, *(role for role in Role if role.traits.of_parameter)}


def _state_blocks(records: list[Record]) -> Iterator[tuple[str, list[Record]]]:
    """A model's weights and buffers are recorded in a row, and then its generators, whose name has its prefix."""
    block: list[Record] = []
    for record in records:
        if record.role in (Role.PARAM, Role.BUFFER) and not record.name.startswith("optimizer.outside."):
            block.append(record)
        elif block and record.role is not Role.COLLECTIVE:
            is_named = record.role is Role.RNG or record.is_model_input
            prefix = record.name.removesuffix(_GENERATORS).removesuffix(".") if is_named else ""
            yield (prefix if all(is_inside(each.name, prefix) for each in block) else ""), block
            block = []
    if block:
        yield "", block


class RecordedModels:
    """Learns the models from the steps that it is shown."""

    def __init__(self, options: Options, run: Run):
        self._options, self._run = options, run
        self.models: list[RecordedModel] = []

    def _learn(self, index: Index, prefix: str, block: list[Record]) -> None:
        names = [record.name for record in block if record.role is Role.PARAM]
        alike = [model for model in self.models if model.prefix == prefix]
        known = (model for model in alike if not model.weights.keys().isdisjoint(names))
        # Another rank's, or another stage's, weights under this prefix are a part of the same model.
        parted = (model for model in alike if index.rank not in model.ranks or index.facts.stage is not None)
        model = next(itertools.chain(known, parted), None)
        if not names:
            return
        if model is None:
            self.models.append(model := RecordedModel(prefix, self._options))
        model.ranks.add(index.rank)
        model.buffers.update(record.name for record in block if record.role is Role.BUFFER)
        for name in names:
            model.add_weight(name)

    def _owner(self, name: str) -> RecordedModel | None:
        return next((model for model in self.models if name in model.weights or name in model.buffers), None)

    def _callee(self, call: Call) -> RecordedModel | None:
        """Return the model whose weights a call used, or the only one that it can be."""
        if call[0].record.kept and (owner := self._owner(call[0].record.module or "")):
            return owner
        for boundary in call:
            if owner := next((model for model in self.models if boundary.name in model.modules), None):
                return owner
        name = call[0].name
        around = (model for model in self.models if name == model.prefix or is_inside(name, model.prefix))
        return max(around, key=lambda model: len(model.prefix), default=None)

    def _hold(self, steps: _Steps, index: Index, record: Record) -> None:
        if record.role is Role.UPDATE:
            for leaf in record.leaves:
                # Its samples stand for its bits, so that replicas which differ are told apart.
                alone = structs.replace(leaf, path="", digest=leaf.samples)
                if model := self._owner(leaf.path):
                    steps.of(model, False).hold(structs.replace(record, name=leaf.path, leaves=[alone]), index)
        elif record.role in _HELD and (model := self._owner(record.name)):
            steps.of(model, record.is_eval).hold(record, index)

    def steps(self, number: int, writers: Writers) -> list[ModelStep]:
        writers = sorted(writers, key=lambda each: each[0].rank)
        for index, records in writers:
            for prefix, block in _state_blocks(records):
                self._learn(index, prefix, block)
        steps = _Steps(number)
        calls: dict[tuple[RecordedModel, bool], dict[Index, list[Call]]] = {}
        for index, records in writers:
            for record in records:
                self._hold(steps, index, record)
            for call in calls_of_process(index, records):
                if model := self._callee(call):
                    calls.setdefault((model, call[0].record.is_eval), {}).setdefault(index, []).append(call)
        for key, own in calls.items():
            step = steps.of(*key)
            add_passes(step, own)
            step.lacks_ranks = len(writers) < self._run.attempt_at(number).world_size
        steps.note_surroundings(writers)
        return list(steps.by_model.values())


class _Steps:
    def __init__(self, number: int):
        self._number = number
        self.by_model: dict[tuple[RecordedModel, bool], ModelStep] = {}

    def of(self, model: RecordedModel, is_eval: bool) -> ModelStep:
        if (model, is_eval) not in self.by_model:
            self.by_model[model, is_eval] = ModelStep(model, self._number, is_eval)
        return self.by_model[model, is_eval]

    def note_surroundings(self, writers: Writers) -> None:
        stored = [StoredRecord(record, index) for index, records in writers for record in records]
        losses = [each for each in stored if each.record.role is Role.LOSS]
        passes = (each for step in self.by_model.values() for each in step.passes)
        users = [*losses, *(own for each in passes for own in each.entry.records)]
        used = {(each.origin, number) for each in users for leaf in each.leaves for number in leaf.producers}
        settings = [each for each in stored if each.record.role is Role.OPTIMIZER]
        for step in self.by_model.values():
            step.settings, step.used_outside = settings, used
            step.has_loss = any(leaf.producers for each in losses for leaf in each.leaves)
