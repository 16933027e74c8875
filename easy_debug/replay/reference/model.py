"""A model, unwrapped and with parameters of its own, into which a job's state can be put."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter

from easy_debug.adapters import registry
from easy_debug.adapters.interface import Held
from easy_debug.adapters.model import ModelTree, join
from easy_debug.analysis.resharding.recipes import Shape
from easy_debug.schema.layouts import FlatShard, MeshShard

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs")


class Buffer(NamedTuple):
    # Each module and key under which the model has it.
    slots: list[tuple[Module, str]]
    as_built: torch.Tensor
    is_persistent: bool

    @property
    def value(self) -> torch.Tensor:
        module, key = self.slots[0]
        return getattr(module, key)

    def set(self, value: torch.Tensor) -> None:
        for module, key in self.slots:
            module._buffers[key] = value


def _whole_shape(held: Held) -> Shape:
    return held.layout.whole_shape if isinstance(held.layout, (FlatShard, MeshShard)) else tuple(held.tensor.shape)


def shapes_of(tree: ModelTree) -> dict[tuple[str, ...], Shape]:
    """Return the shape of each parameter, by all of its names."""
    aliases = tree.aliases()
    return {(held.name, *aliases.get(held.name, ())): _whole_shape(held) for held in tree.parameters()}


def _is_plumbing(hook: Any) -> bool:
    """Such a hook gathers, casts or records. What the model's author registered stays."""
    while isinstance(hook, functools.partial):
        hook = hook.func
    home = getattr(getattr(hook, "hook", hook), "__module__", None) or ""
    return home.startswith("torch.distributed") or home.partition(".")[0] in {"easy_debug", *registry.plumbing()}


def _take_over(module: Module, undo: contextlib.ExitStack) -> None:
    """Give a module tables of its own, so that putting its attributes back undoes all that is done to it."""
    attributes = vars(module)
    undo.callback(attributes.update, dict(attributes))
    undo.callback(attributes.clear)
    for key, value in list(attributes.items()):
        if type(value) is torch.Tensor and value.is_leaf and not value.requires_grad:
            attributes[key] = value.clone()
        elif type(value) in (list, dict, set):
            attributes[key] = value.copy()
    for table in _TABLES:
        attributes[table] = type(module._forward_hooks)(attributes[table].items())
    for table in _HOOK_TABLES:
        hooks = attributes[table].items()
        attributes[table] = type(module._forward_hooks)(
            (key, hook) for key, hook in hooks if not _is_plumbing(hook)
        )
    attributes["_compiled_call_impl"] = None


class Reference:
    """All weights come from the job, so only their shapes are taken from the model, however it is sharded."""

    def __init__(self, model: Module, undo: contextlib.ExitStack):
        """`undo` gets what makes the model as it was."""
        tree = ModelTree(model)
        self.root = tree.nodes[0].core
        self.modules = {tree.module_names[id(node.core)]: node.core for node in tree.nodes}
        self.held = {held.name: held for held in tree.parameters()}
        self.built_dtypes = {name: held.tensor.dtype for name, held in self.held.items()}
        self.device = next(registry.local_part(held.tensor)[0].device for held in self.held.values())
        # The names of the parameters for which each tensor of an optimizer may stand, by its id.
        self.holders, self.set_aside = _holders(tree), tree.set_aside()
        self.shapes_by_names = shapes_of(tree)
        self.shapes = {names[0]: shape for names, shape in self.shapes_by_names.items()}
        self.names = {names[0]: names for names in self.shapes_by_names}
        cores = {id(module): node.core for node in tree.nodes for module in node.chain}
        for module in self.modules.values():
            _take_over(module, undo)
            module._modules.update({key: cores.get(id(child), child) for key, child in module._modules.items()})
        self.weights = dict(self._new_parameters(tree))
        # What each of them holds now, so that it is not read again.
        self.loaded: dict[str, Hashable] = {}
        self.trainable = {name for name, weight in self.weights.items() if weight.requires_grad}
        self.uses_cudnn = tree.uses_cudnn()
        self.buffers = dict(self._own_buffers(tree))

    def _new_parameters(self, tree: ModelTree) -> Iterator[tuple[str, Parameter]]:
        """These have no hook that would reduce their gradients, and no optimizer of the script's holds them."""
        new: dict[str, Parameter] = {}
        for name, held in self.held.items():
            empty = torch.empty(0, dtype=held.tensor.dtype, device=self.device)
            new[name] = Parameter(empty, requires_grad=held.tensor.requires_grad)
            if held.tensor is held.parameter and type(held.tensor) is Parameter:
                vars(new[name]).update(vars(held.tensor))
        first_names = {other: name for name, names in self.names.items() for other in names}
        for node in tree.nodes:
            # A wrapper may keep parameters flat, and leave the module only views of them.
            for key in [*node.core._parameters, *vars(node.core)]:
                own = node.core._parameters.get(key)
                name = first_names.get(join(node.name, key)) or tree.name_of(own) or ""
                if name in new:
                    vars(node.core).pop(key, None)
                    node.core._parameters[key] = new[name]
        return iter(new.items())

    def _own_buffers(self, tree: ModelTree) -> Iterator[tuple[str, Buffer]]:
        slots: dict[int, list[tuple[Module, str]]] = {}
        for module in self.modules.values():
            for key, buffer in module._buffers.items():
                slots.setdefault(id(buffer), []).append((module, key))
        for held in list(tree.buffers()):
            module, key = slots[id(held.tensor)][0]
            plain = registry.local_part(held.tensor)[0].detach()
            yield held.name, Buffer(slots[id(held.tensor)], plain, key not in module._non_persistent_buffers_set)

    def free_original(self) -> None:
        """Give back the memory of the model's own weights, where nothing will use them again."""
        for held in self.held.values():
            plain = registry.local_part(held.tensor)[0]
            plain.data, held.tensor.grad = plain.new_empty(0), None

    def clear_gradients(self) -> None:
        for parameter in self.weights.values():
            parameter.grad = None

    def method_of(self, name: str, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        """Return the method through which a framework trains a module, if it is not `module(...)`."""
        return None if name else registry.Question("training_call").first(self.root, args, kwargs)

    def lasting_tensors(self) -> Iterable[torch.Tensor]:
        """Yield all that outlives a pass, and so must not be overwritten."""
        for module in self.modules.values():
            for table in (module._parameters, module._buffers, vars(module)):
                yield from (value for value in table.values() if isinstance(value, torch.Tensor))


def _holders(tree: ModelTree) -> dict[int, list[str]]:
    holders = {id(held.parameter): [held.name] for held in tree.parameters() if held.parameter is not None}
    for name, stretch in tree.stretches:
        if name not in (names := holders.setdefault(id(stretch.holder), [])):
            names.append(name)
    return holders
