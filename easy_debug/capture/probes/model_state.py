"""What a watched model holds between its passes, and what its wrappers say about the other ranks."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from msgspec import structs

from easy_debug.adapters.interface import Held, Pass
from easy_debug.adapters.model import ModelTree, join
from easy_debug.base.selection import pack_numbers
from easy_debug.capture.recording.recorder import Value
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.schema.events import ModelFacts
from easy_debug.schema.layouts import Axis, FlatShard, Layout, MeshShard


class Named(NamedTuple):
    """What becomes one record."""

    name: str
    values: list[Value]
    # The class of its module, for the filters.
    kind: type | None = None
    layout: Layout | None = None


@unobserved
def _generators() -> dict[str, torch.Tensor]:
    return {"cpu": torch.get_rng_state(), **accelerator.generator_states()}


@unobserved
def _changed(before: dict[str, torch.Tensor]) -> list[str]:
    after = _generators()
    return [device for device, state in before.items() if not torch.equal(state, after[device])]


class ModelState:
    def __init__(self, prefix: str, ranks: str | None):
        self.prefix = prefix
        self.facts = ModelFacts(ranks=ranks)
        self._layouts: dict[int, Layout] = {}
        self._generators: dict[str, torch.Tensor] = {}

    def full_name(self, name: str) -> str:
        return join(self.prefix, name)

    def look(self, tree: ModelTree) -> None:
        """Ask the wrappers, which may have been put on after the watcher was made."""
        # One that encloses the model shows only while it calls it, so what it said is kept.
        self._layouts = tree.layouts() or self._layouts
        groups = {axis: pack_numbers(ranks) for axis, ranks in tree.groups().items()}
        aliases = {
            self.full_name(name): list(map(self.full_name, others)) for name, others in tree.aliases().items()
        }
        self.facts = self.facts.updated(ModelFacts(groups, aliases=aliases))

    def note_pass(self, begun: Pass) -> None:
        if begun.stage is not None and begun.stage != self.facts.stage:
            self.facts = self.facts.updated(
                ModelFacts({Axis.PIPELINE: pack_numbers(begun.pipeline_ranks)}, begun.stage)
            )

    def before_forward(self) -> None:
        self._generators = {} if self.facts.draws else _generators()

    def after_forward(self) -> bool:
        """Return whether this pass was the first to draw random numbers."""
        before, self._generators = self._generators, {}
        drawn = _changed(before) if before else []
        if drawn:
            self.facts = structs.replace(self.facts, draws=drawn[-1])
        return bool(drawn)

    def generators(self) -> Named:
        return Named(self.full_name("rng"), [Value(device, state) for device, state in _generators().items()])

    def named(self, tree: ModelTree, tensors: Iterable[Held]) -> Iterator[Named]:
        kinds = {node.name: type(node.core) for node in tree.nodes}
        for name, tensor, layout, parameter in tensors:
            kind = kinds.get(name.rpartition(".")[0])
            if isinstance(
                layout, (FlatShard, MeshShard)
            ):  # It says where the elements lie, which the sketch needs.
                yield Named(self.full_name(name), [Value("", tensor, layout)], kind)
            else:
                declared = layout or self._layouts.get(id(tensor if parameter is None else parameter))
                yield Named(self.full_name(name), [Value("", tensor)], kind, declared)
