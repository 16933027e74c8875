"""Which modules of a model are hooked. Kept up to date as the job compiles, fuses or swaps them."""

from __future__ import annotations

import functools
import numbers
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.nn import Module

from easy_debug.adapters import registry
from easy_debug.adapters.model import ModelTree, Node, Unwrapper, join
from easy_debug.capture.runtime import hooks
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role, place


@dataclass
class ModuleSite:
    name: str
    # Where the hooks are: the module, or the wrapper that hides it.
    module: weakref.ref[Module]
    kind: type
    type_name: str
    is_root: bool
    is_modal: bool = False
    has_children: bool = False
    hooks: list[hooks.Hook] = field(default_factory=list)
    # How often it was seen in this pass.
    calls: dict[Role, int] = field(default_factory=dict)
    # Calls that made no graph, as under reentrant checkpointing: autograd's count then, and their record.
    without_graph: list[tuple[int, Record]] = field(default_factory=list)

    def unhook(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()


def _is_modal(module: Module) -> bool:
    """Whether eval mode changes what it computes."""
    if isinstance(module, nn.modules.dropout._DropoutNd):
        return not isinstance(module.p, numbers.Real) or bool(module.p)
    if isinstance(module, (nn.MultiheadAttention, nn.RNNBase)):
        return isinstance(module.dropout, numbers.Real) and bool(module.dropout)
    return isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats


# Each gets a site, and what torch gives a hook after the module.
Callback = Callable[[ModuleSite, Any, Any], object]
# Makes what a site's hook for inputs or for outputs does inside a compiled graph.
Tapper = Callable[[ModuleSite, Role], hooks.Action]


class ModuleSites:
    def __init__(
        self, prefix: str, on_model: Callback, on_input: Callback, on_output: Callback, tap: Tapper | None = None
    ):
        """With `tap`, the modules inside what is compiled are hooked too."""
        self._tap = tap
        self.prefix = prefix
        self._on_model, self._on_input, self._on_output = on_model, on_input, on_output
        self._sites: dict[int, ModuleSite] = {}
        # The names of the modules inside which nothing can be seen.
        self.hidden: list[str] = []
        # Of all modules and wrappers by their ids, hooked or not. They lack the prefix, which ranks may not share.
        self.names: dict[int, str] = {}

    @property
    def looks_inside(self) -> bool:
        return self._tap is not None

    def __iter__(self) -> Iterator[ModuleSite]:
        return iter(self._sites.values())

    def of(self, module: Module) -> ModuleSite | None:
        site = self._sites.get(id(module))
        return site if site is not None and site.module() is module else None

    def wrapped_by(self, module: Module) -> ModuleSite | None:
        """Return the site of a module, or of the one that it wraps."""
        return next(filter(None, map(self.of, Unwrapper().chain(module))), None)

    def _visible(self, tree: ModelTree) -> Iterator[tuple[Node, Module]]:
        """Yield each module whose calls can be seen, and what to hook for that."""
        refusing = registry.active("refuses_hooks")
        self.hidden = []
        inside: str | None = None
        for node in tree.nodes:
            if inside is not None and node.name.startswith(inside):
                if self._tap and not any(adapter.refuses_hooks(node.core) for adapter in refusing):
                    yield node, node.core
                continue
            target = node.core
            # A compiled module cannot be tested for truth: that asks for its length.
            opaque = list(filter(registry.hides_inside, node.chain))
            if opaque:
                target, inside = opaque[0], f"{node.name}." if node.name else ""
                self.hidden.append(join(self.prefix, node.name))
            if not any(adapter.refuses_hooks(target) for adapter in refusing):
                yield node, target

    def update(self, tree: ModelTree) -> None:
        old, self._sites = self._sites, {}
        self.names = tree.module_names
        for node, target in self._visible(tree):
            if id(target) in self._sites:
                continue
            name = join(self.prefix, node.name)
            site = old.get(id(target))
            is_current = site is not None and site.module() is target and site.name == name
            if site is not None and is_current and all(hook.keep_place() for hook in site.hooks):
                self._sites[id(target)] = old.pop(id(target))
                site.calls, site.without_graph = {}, []
            else:
                self._sites[id(target)] = self._hook(name, node, target, is_root=node is tree.nodes[0])
        for site in old.values():
            site.unhook()

    def _hook(self, name: str, node: Node, target: Module, is_root: bool) -> ModuleSite:
        kind = type(node.core)
        site = ModuleSite(name, weakref.ref(target), kind, registry.class_name(kind), is_root)
        site.is_modal = any(map(_is_modal, node.core.modules() if name in self.hidden else [node.core]))
        site.has_children = bool(node.core._modules)
        if is_root:
            on_model = functools.partial(self._on_model, site)
            site.hooks.append(hooks.before_module(target, "the model's state", on_model, first=True))
        on_input, on_output = functools.partial(self._on_input, site), functools.partial(self._on_output, site)
        site.hooks.append(hooks.before_module(target, place(Role.INPUT, name), on_input))
        site.hooks.append(hooks.after_module(target, place(Role.OUTPUT, name), on_output))
        if self._tap:
            site.hooks[-2].in_graph, site.hooks[-1].in_graph = (
                self._tap(site, Role.INPUT),
                self._tap(site, Role.OUTPUT),
            )
        return site

    @property
    def root(self) -> ModuleSite | None:
        return next((site for site in self if site.is_root), None)

    def remove(self) -> None:
        sites, self._sites = self._sites, {}
        for site in sites.values():
            site.unhook()
