"""Under --by-value, finds which of the run's weights and modules are the reference's."""

from __future__ import annotations

from collections.abc import Iterable

from torch.nn import Module

from easy_debug.adapters.model import ModelTree
from easy_debug.adapters.registry import local_part
from easy_debug.analysis.by_value import recorded_weights
from easy_debug.analysis.by_value.modules import first_calls
from easy_debug.analysis.by_value.translation import Translation
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import some
from easy_debug.replay import values
from easy_debug.replay.recorded.steps import Steps
from easy_debug.schema.roles import Role


def translation(steps: Steps, models: Iterable[Module]) -> Translation:
    """Of several models, the one is taken that has the most of the run's weights."""
    writers, path = steps.first_writers(), steps.run.path
    recorded = recorded_weights.unsharded(writers, path, "Verify it by names, with --rename.")
    records = [record for _, own in writers for record in own]
    trained = {record.name for record in records if record.role is Role.PARAM}
    found = []
    for tree in map(ModelTree, models):
        held = {
            each.name: values.as_whole(local_part(each.tensor)[0])
            for each in (*tree.parameters(), *tree.buffers())
        }
        found.append((Translation(held, recorded, ({}, first_calls(records))), tree))
    best, tree = max(found, key=lambda each: len(each[0].weights.origins))
    unpaired = (
        ("reference", [each.name for each in tree.parameters() if each.name not in best.weights.origins]),
        ("run", [name for name in best.weights.only_in_other() if name in trained]),
    )
    if alone := [f"only the {noun} has the values of {some(names)}" for noun, names in unpaired if names]:
        raise EasyDebugError(
            f"--by-value: {'; '.join(alone)}. The reference must load the weights with which the run began."
        )
    return best
