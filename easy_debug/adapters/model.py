"""A model as its author wrote it, seen through whatever wraps, shards or compiles it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from easy_debug.adapters import registry
from easy_debug.adapters.interface import Held
from easy_debug.schema.layouts import Axis, Layout, Local


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


class Node(NamedTuple):
    name: str
    # The wrappers from the outside in, and last the module itself.
    chain: list[Module]

    @property
    def core(self) -> Module:
        return self.chain[-1]


class Unwrapper:
    """Sees through the wrappers of the frameworks that are imported now."""

    def __init__(self) -> None:
        self._attributes = [adapter.inner_attribute for adapter in registry.active("inner_attribute")]
        self._adapters = registry.active("wrapped")

    def _inner(self, module: Module) -> Module | None:
        for attribute in self._attributes:
            if attribute in module._modules:
                return module._modules[attribute]
        for adapter in self._adapters:
            if (inner := adapter.wrapped(module)) is not None:
                return inner
        return None

    def chain(self, module: Module) -> list[Module]:
        chain = [module]
        while (inner := self._inner(chain[-1])) is not None:
            chain.append(inner)
        return chain

    def plain_name(self, name: str) -> str:
        return ".".join(part for part in name.split(".") if part not in self._attributes)


class ModelTree:
    """The modules as they are now. It holds them strongly, so make one when it is needed and let it go."""

    def __init__(self, model: Module):
        self.model = model
        self._unwrapper = Unwrapper()
        # A shared module comes once under each of its names.
        self.nodes: list[Node] = []
        self._visit(model, "", set())

    def _visit(self, module: Module, name: str, ancestors: set[int]) -> None:
        chain = self._unwrapper.chain(module)
        if id(chain[-1]) in ancestors:  # A child that keeps a reference to its parent.
            return
        self.nodes.append(Node(name, chain))
        ancestors.add(id(chain[-1]))
        for key, child in chain[-1]._modules.items():
            if child is not None:
                self._visit(child, join(name, key), ancestors)
        ancestors.remove(id(chain[-1]))

    def modules(self) -> Iterator[Module]:
        """Yield all modules, wrappers included."""
        return (module for node in self.nodes for module in node.chain)

    def _modules_and_enclosing(self) -> list[Module]:
        outer = [adapter.enclosing(self.model) for adapter in registry.active("enclosing")]
        return [*(module for module in outer if module is not None), *self.modules()]

    def groups(self) -> dict[Axis, Sequence[int]]:
        """Return this rank's group along each known axis. The outermost module that tells one decides."""
        adapters = registry.active("groups")
        claims = [
            claim
            for module in self._modules_and_enclosing()
            for a in adapters
            for claim in a.groups(module).items()
        ]
        data = set(next((ranks for axis, ranks in claims if axis is Axis.DATA), ()))
        # Groups of different axes share only this rank. One that shares more is the data axis, seen by another.
        return {axis: ranks for axis, ranks in reversed(claims) if axis is Axis.DATA or len(data & set(ranks)) < 2}

    def layouts(self) -> dict[int, Layout]:
        """Return the layouts that wrappers declare, by the id of the parameter or buffer."""
        adapters = registry.active("layouts")
        modules = self._modules_and_enclosing()
        return {id(tensor): layout for module in modules for a in adapters for tensor, layout in a.layouts(module)}

    def optimizers(self) -> list[Any]:
        adapters = registry.active("optimizers")
        return [
            found for module in self._modules_and_enclosing() for a in adapters for found in a.optimizers(module)
        ]

    def parameter_ids(self) -> set[int]:
        """Return the ids of all tensors that an optimizer of this model may hold."""
        adapters = registry.active("optimized_tensors")
        ids: set[int] = set()
        for module in self.modules():
            ids.update(id(parameter) for parameter in module._parameters.values() if parameter is not None)
            ids.update(id(tensor) for adapter in adapters for tensor in adapter.optimized_tensors(module))
        return ids

    def _substitutes(self, node: Node, gradients: bool, replaced: set[int]) -> Iterator[Held]:
        for adapter in registry.active("substitutes"):
            for module in node.chain:
                if found := adapter.substitutes(module, gradients):
                    replaced.update(map(id, found.replaced))
                    for held in found.held:
                        yield held._replace(name=join(node.name, self._unwrapper.plain_name(held.name)))

    def parameters(self, gradients: bool = False) -> list[Held]:
        """Return each parameter, or its gradient, once. A tied one has its first name."""
        found: dict[str, Held] = {}
        seen: set[int] = set()
        for node in self.nodes:
            found.update((held.name, held) for held in self._substitutes(node, gradients, seen))
            for name, parameter in _own_parameters(node):
                if id(parameter) in seen or name in found:
                    continue
                seen.add(id(parameter))
                tensor = parameter.grad if gradients else parameter
                if tensor is not None:
                    found[name] = Held(name, tensor, None, parameter)
        return list(found.values())

    def parameter_names(self) -> set[str]:
        # TorchScript's table of parameters has `items`, and cannot be iterated.
        return {join(node.name, key) for node in self.nodes for key, _ in node.core._parameters.items()}

    def aliases(self) -> dict[str, list[str]]:
        """Return the other names of each tied parameter, by its first."""
        names: dict[int, list[str]] = {}
        replaced: set[int] = set()
        for node in self.nodes:
            list(self._substitutes(node, False, replaced))
            for name, parameter in _own_parameters(node):
                if id(parameter) not in replaced:
                    names.setdefault(id(parameter), []).append(name)
        return {first: others for first, *others in names.values() if others}

    def buffers(self) -> Iterator[Held]:
        seen: set[int] = set()
        for node in self.nodes:
            for key, buffer in node.core._buffers.items():
                if buffer is not None and id(buffer) not in seen and not torch.nn.parameter.is_lazy(buffer):
                    seen.add(id(buffer))
                    yield Held(join(node.name, key), buffer, Local() if _keeps_own_statistics(node.core) else None)


def _own_parameters(node: Node) -> Iterator[tuple[str, torch.Tensor]]:
    for key, parameter in node.core._parameters.items():
        if parameter is not None and not torch.nn.parameter.is_lazy(parameter):
            yield join(node.name, key), parameter


def _keeps_own_statistics(module: Module) -> bool:
    is_norm = isinstance(module, torch.nn.modules.batchnorm._NormBase)
    return is_norm and not isinstance(module, torch.nn.SyncBatchNorm)
