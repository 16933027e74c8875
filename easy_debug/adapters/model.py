"""A model as its author wrote it, seen through whatever wraps, shards or compiles it."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from easy_debug.adapters import registry
from easy_debug.adapters.interface import Held, Sink, Stretch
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


def outermost(modules: list[Module]) -> list[Module]:
    inner = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in inner]


class Unwrapper:
    """Sees through the wrappers of the frameworks that are imported now."""

    def __init__(self) -> None:
        self._attributes = [adapter.inner_attribute for adapter in registry.active("inner_attribute")]
        self._wrapped = registry.Question("wrapped")

    def _inner(self, module: Module) -> Module | None:
        for attribute in self._attributes:
            if attribute in module._modules:
                return module._modules[attribute]
        return self._wrapped.first(module)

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
        self._unwrapper, self._child_key = Unwrapper(), registry.Question("child_key")
        self._substitute = registry.Question("substitutes")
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
                self._visit(child, join(name, self._child_key.first(key, child) or key), ancestors)
        ancestors.remove(id(chain[-1]))

    def modules(self) -> Iterator[Module]:
        """Yield all modules, wrappers included."""
        return (module for node in self.nodes for module in node.chain)

    @functools.cached_property
    def _modules_and_enclosing(self) -> list[Module]:
        return [*registry.Question("enclosing").all(self.model), *self.modules()]

    def _ask_all(self, member: str, *arguments: Any) -> list[Any]:
        """Return all that the adapters yield for any module."""
        question = registry.Question(member)
        if not question:
            return []
        return [item for module in self._modules_and_enclosing for item in question.items(module, *arguments)]

    def groups(self) -> dict[Axis, Sequence[int]]:
        """Return this rank's group along each known axis. The outermost module that tells one decides."""
        question = registry.Question("groups")
        answers = [groups for module in self._modules_and_enclosing for groups in question.all(module)]
        claims = [claim for groups in answers for claim in groups.items()]
        data = set(next((ranks for axis, ranks in claims if axis is Axis.DATA), ()))
        # A tensor group shares only this rank with the data group. One that shares more is the data axis, seen by another.
        return {
            axis: ranks
            for axis, ranks in reversed(claims)
            if axis is not Axis.TENSOR or len(data & set(ranks)) < 2
        }

    def layouts(self) -> dict[int, Layout]:
        """Return the layouts that wrappers declare, by the id of the parameter or buffer."""
        return {id(tensor): layout for tensor, layout in self._ask_all("layouts")}

    def approximates_gradients(self) -> bool:
        question = registry.Question("approximates_gradients")
        return any(answer for module in self._modules_and_enclosing for answer in question.all(module))

    def uses_cudnn(self) -> bool:
        return any(isinstance(node.core, (torch.nn.modules.conv._ConvNd, torch.nn.RNNBase)) for node in self.nodes)

    def set_aside(self) -> list[tuple[Any, torch.Tensor]]:
        return self._ask_all("set_aside")

    def optimizers(self) -> list[Any]:
        return self._ask_all("optimizers")

    @functools.cached_property
    def _own(self) -> list[list[tuple[str, torch.Tensor]]]:
        return list(map(_own_parameters, self.nodes))

    @functools.cached_property
    def _names(self) -> dict[int | tuple[int, str], str]:
        """The first name of each parameter, by its id, and by its module's id and its key there."""
        names: dict[int | tuple[int, str], str] = {}
        tied_name = registry.Question("tied_name")
        for node, own in zip(self.nodes, self._own):
            for key, parameter in own:
                name = tied_name.first(self.nodes[0].core, parameter) or join(node.name, key)
                names.setdefault((id(node.core), key), names.setdefault(id(parameter), name))
        return names

    def name_of(self, which: Any) -> str | None:
        """Take a parameter, or a module and a key. The module need not hold a parameter there just now."""
        if not isinstance(which, tuple):
            return self._names.get(id(which))
        module, key = which
        return self._names.get((id(module), key)) or join(self.module_names.get(id(module), ""), key)

    @functools.cached_property
    def module_names(self) -> dict[int, str]:
        """The first name of each module and wrapper, by its id."""
        return {id(module): node.name for node in reversed(self.nodes) for module in node.chain}

    def _by_name(self, member: str) -> list[tuple[str, Any]]:
        return [(name, item) for item in self._ask_all(member) if (name := self.name_of(item.parameter))]

    @functools.cached_property
    def stretches(self) -> list[tuple[str, Stretch]]:
        return self._by_name("stretches")

    def sinks(self) -> list[tuple[str, Sink]]:
        """Return each tensor to which backward hands a parameter's gradient."""
        sinks = dict(self._by_name("sinks"))
        for name, _, _, parameter in self.parameters():
            # Under `functional_call`, a module holds tensors that were computed from its parameters.
            if parameter is not None and parameter.is_leaf and name not in sinks:
                sinks[name] = Sink(parameter, parameter)
        return list(sinks.items())

    def parameter_ids(self) -> set[int]:
        """Return the ids of all tensors that an optimizer of this model may hold."""
        ids = {id(parameter) for module in self.modules() for _, parameter in module._parameters.items()}
        ids.update(id(stretch.holder) for _, stretch in self.stretches)
        return ids - {id(None)}

    def _substitutes(self, node: Node, gradients: bool, replaced: set[int]) -> Iterator[Held]:
        for module in node.chain:
            for found in self._substitute.all(module, gradients):
                replaced.update(map(id, found.replaced))
                for held in found.held:
                    yield held._replace(name=join(node.name, self._unwrapper.plain_name(held.name)))

    def parameters(self, gradients: bool = False) -> list[Held]:
        """Return each parameter, or its gradient, once. A tied one has its first name."""
        return self._collect(gradients=True) if gradients else self._weights

    @functools.cached_property
    def _weights(self) -> list[Held]:
        return self._collect(gradients=False)

    def _collect(self, gradients: bool) -> list[Held]:
        found: dict[str, Held] = {}
        seen: set[int] = set()
        stand_ins = {id(parameter): rest for parameter, *rest in self._ask_all("stand_ins", gradients)}
        for node, own in zip(self.nodes, self._own):
            if self._substitute:
                found.update((held.name, held) for held in self._substitutes(node, gradients, seen))
            for _, parameter in own:
                name = self._names[id(parameter)]
                if id(parameter) in seen or name in found:
                    continue
                seen.add(id(parameter))
                tensor, layout = stand_ins.get(id(parameter)) or (parameter.grad if gradients else parameter, None)
                if tensor is not None:
                    found[name] = Held(name, tensor, layout, parameter)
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
            for key, parameter in _own_parameters(node):
                if id(parameter) not in replaced:
                    names.setdefault(id(parameter), []).append(join(node.name, key))
        return {first: others for first, *others in names.values() if others}

    def buffers(self) -> Iterator[Held]:
        seen: set[int] = set()
        for node in self.nodes:
            for key, buffer in node.core._buffers.items():
                if buffer is not None and id(buffer) not in seen and not torch.nn.parameter.is_lazy(buffer):
                    seen.add(id(buffer))
                    yield Held(join(node.name, key), buffer, Local() if _keeps_own_statistics(node.core) else None)


def _own_parameters(node: Node) -> list[tuple[str, torch.Tensor]]:
    return [
        (key, parameter)
        for key, parameter in node.chain[-1]._parameters.items()
        if parameter is not None and not isinstance(parameter, torch.nn.parameter.UninitializedTensorMixin)
    ]


def _keeps_own_statistics(module: Module) -> bool:
    is_norm = isinstance(module, torch.nn.modules.batchnorm._NormBase)
    return is_norm and not isinstance(module, torch.nn.SyncBatchNorm)
