"""Whether a module is one of the run's models."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence

from torch.nn import Module

from easy_debug.adapters import registry
from easy_debug.adapters.model import ModelTree
from easy_debug.analysis.resharding.recipes import Shape
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import some
from easy_debug.replay.recorded import joining
from easy_debug.replay.recorded.model_step import ModelStep, RecordedModel
from easy_debug.replay.reference.model import shapes_of
from easy_debug.schema.roles import Role


def differences(step: ModelStep, shapes: Mapping[tuple[str, ...], Shape]) -> list[str]:
    """Say how a model with these parameters differs from the recorded one, in the model's order."""
    recorded, found = step.held[Role.PARAM], []
    for names, shape in shapes.items():
        records = step.records(Role.PARAM, names)
        ways = joining.ways_of_state(step, records)
        if not records:
            found.append(f"{names[0]} {list(shape)} is only in the reference")
        elif ways and not joining.of_shape(ways, shape):
            likeliest = min(ways, key=lambda way: way.build_plainly().variants)
            found.append(f"{names[0]} is {list(likeliest.shape)} in the run and {list(shape)} in the reference")
    own = {name for names in shapes for name in names}
    only_recorded = [
        f"{name} {list(records[0].leaves[0].shape)} is only in the run"
        for name, records in recorded.items()
        if name not in own and records[0].leaves
    ]
    # A renamed layer shows best with both of its names side by side.
    return [*found[:1], *only_recorded[:1], *found[1:], *only_recorded[1:]]


def overlap(step: ModelStep, model: Module) -> int:
    return sum(name in step.held[Role.PARAM] for names in shapes_of(ModelTree(model)) for name in names)


def find(step: ModelStep, models: Mapping[str, Module], taken: Collection[Module]) -> Module | None:
    """Of several that fit: the one with the model's name, of its class, and that no other has taken, in that order."""
    trees = ((name, ModelTree(model)) for name, model in models.items())
    fitting = {name: tree for name, tree in trees if not differences(step, shapes_of(tree))}
    recorded = step.passes[0].entry.record.owner_type

    def unlikeness(name: str) -> tuple[bool, ...]:
        return (
            name != step.model.prefix,
            registry.class_name(type(fitting[name].nodes[0].core)) != recorded,
            models[name] in taken,
        )

    return models[min(fitting, key=unlikeness)] if fitting else None


def pair(steps: Sequence[ModelStep], models: Mapping[str, Module]) -> dict[RecordedModel, Module | None]:
    """Take a step of each recorded model. Some may lack a reference, but not all that train."""
    found: dict[RecordedModel, Module | None] = {}
    for step in steps:
        found[step.model] = find(step, models, [model for model in found.values() if model is not None])
    needed = [step for step in steps if step.has_gradients] or steps
    if all(found[step.model] is None for step in needed):
        step, nearest = max(itertools.product(needed, models.values()), key=lambda both: overlap(*both))
        unlike = differences(step, shapes_of(ModelTree(nearest)))
        raise EasyDebugError(
            f"the reference is another model than the run's: {some(unlike, 3)}. "
            "Build the same model, map the run's names with --rename, or pass --by-value."
        )
    return found
