"""Under --by-value, finds which of the run's weights and modules are the reference's."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping

from torch.nn import Module

from easy_debug.adapters.model import ModelTree
from easy_debug.adapters.registry import local_part
from easy_debug.analysis.by_value import recorded_weights
from easy_debug.analysis.by_value.modules import first_calls
from easy_debug.analysis.by_value.translation import Calls, Translation
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import some
from easy_debug.replay import values
from easy_debug.replay.recorded.steps import Steps
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index


class _ForReference(Translation):
    """A replay hands values over, so it leaves out the modules whose counterparts are only likely."""

    def __init__(self, tree: ModelTree, recorded: Mapping[str, Assembly], calls: Calls):
        held = (*tree.parameters(), *tree.buffers())
        super().__init__(
            {each.name: values.as_whole(local_part(each.tensor)[0]) for each in held}, recorded, ({}, calls)
        )
        self.tree, self._takes = tree, inspect.signature(tree.nodes[0].core.forward).parameters

    def _for_reference(self, entry: Record) -> None:
        """Settings such as `use_cache` are each code base's own, and so are its dropouts."""
        entry.eval_mode = True
        takes_all = any(each.kind is each.VAR_KEYWORD for each in self._takes.values())
        if entry.arguments and not takes_all:
            given = entry.arguments["kwargs"].items()
            kept = {key: value for key, value in given if key in self._takes or isinstance(value, dict)}
            entry.arguments = entry.arguments | {"kwargs": kept}

    def records(self, index: Index, records: list[Record]) -> list[Record]:
        translated = super().records(index, records)
        for record in translated:
            if record.role.traits.of_call and not record.name:
                self._for_reference(record)
        return [
            each for each in translated if not (each.role.traits.of_call and each.name in self.modules.guessed)
        ]


def translation(steps: Steps, models: Iterable[Module]) -> Translation:
    """Of several models, the one is taken that has the most of the run's weights."""
    writers, path = steps.first_writers(), steps.run.path
    recorded = recorded_weights.unsharded(writers, path, "Verify it by names, with --rename.")
    records = [record for _, own in writers for record in own]
    trained = {record.name for record in records if record.role is Role.PARAM}
    found = (_ForReference(ModelTree(model), recorded, first_calls(records)) for model in models)
    best = max(found, key=lambda each: len(each.weights.origins))
    unpaired = (
        ("reference", [each.name for each in best.tree.parameters() if each.name not in best.weights.origins]),
        ("run", [name for name in best.weights.only_in_other() if name in trained]),
    )
    if alone := [f"only the {noun} has the values of {some(names)}" for noun, names in unpaired if names]:
        raise EasyDebugError(
            f"--by-value: {'; '.join(alone)}. The reference must load the weights with which the run began."
        )
    return best
