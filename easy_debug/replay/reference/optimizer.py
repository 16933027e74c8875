"""A copy of an optimizer that holds the reference's parameters, with the script's class and settings."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from easy_debug.adapters import holdings, masters
from easy_debug.replay.reference.model import Reference

Settings = dict[str, Any]
_HOOK_TABLES = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def _with_masters(optimizer: Any, reference: Reference) -> dict[int, list[str]]:
    """Add the master weights that the script keeps by hand."""
    strays = [held for held in holdings.held_parameters(optimizer) if id(held) not in reference.holders]
    known = {name for held in holdings.held_parameters(optimizer) for name in reference.holders.get(id(held), ())}
    free = [held for name, held in reference.held.items() if name not in known and held.tensor.requires_grad]
    holders: dict[int, list[str]] = defaultdict(list, reference.holders)
    for master, parameter, _ in masters.pair(strays, [held.tensor for held in free]):
        holders[id(strays[master])].append(free[parameter].name)
    return holders


class ReferenceOptimizer:
    def __init__(self, optimizer: Any, reference: Reference, runs_hooks: bool):
        """A hook may change what its author still needs, such as an average of the weights."""
        self._weights, self.type_name = reference.weights, type(optimizer).__name__
        holders = _with_masters(optimizer, reference)
        # The settings of each parameter's group, and the state that it has before its first step.
        self.settings: dict[str, Settings] = {}
        self._initial: dict[str, dict[Any, Any]] = {}
        for group in optimizer.param_groups:
            own = {key: value for key, value in group.items() if key not in ("params", "param_names")}
            for held in (*group["params"], *(held for of, held in reference.set_aside if of is group)):
                for name in holders.get(id(held), ()):
                    self.settings[name] = own
                    state = optimizer.state.get(held, {}) if held.shape == reference.shapes[name] else {}
                    self._initial[name] = {} if float(state.get("step", 0)) else state
        working = holdings.working_optimizer(optimizer)
        self.defaults: Settings = working.defaults
        formula, is_extended = holdings.formula(optimizer)
        # Whether it is known to treat each element by itself.
        self.is_elementwise = formula is not None and not is_extended
        self.hides_another = bool(holdings.inner_optimizers(working))
        self._copy: Any = object.__new__(type(working))
        vars(self._copy).update(vars(working), state=defaultdict(dict), param_groups=[])
        # A scheduler has put a function there that steps the original.
        vars(self._copy).pop("step", None)
        self.lacks_hooks = not runs_hooks and any(vars(working).get(table) for table in _HOOK_TABLES)
        vars(self._copy).update({} if runs_hooks else {table: {} for table in _HOOK_TABLES})

    def state(self, name: str) -> dict[Any, Any]:
        return self._copy.state[self._weights[name]]

    def reset(self, name: str) -> None:
        self._copy.state[self._weights[name]] = copy.deepcopy(self._initial[name])

    def step(self, changes: Mapping[str, Settings]) -> None:
        """Update these parameters, each with its own settings but for the changes."""
        groups: dict[tuple[int, str], Settings] = {}
        for name, changed in changes.items():
            key = id(self.settings[name]), repr(changed)
            if key not in groups:
                groups[key] = self.settings[name] | changed | {"params": []}
            groups[key]["params"].append(self._weights[name])
        self._copy.param_groups = list(groups.values())
        self._copy.step()


def optimizers_of(reference: Reference, optimizers: Iterable[Any], runs_hooks: bool) -> list[ReferenceOptimizer]:
    """Return those that train the reference. A wrapper and what it wraps count once."""
    members = dict.fromkeys(member for optimizer in optimizers for member in holdings.members(optimizer))
    ready = [each for each in members if isinstance(each, torch.optim.Optimizer) and hasattr(each, "param_groups")]
    inner = {id(each) for outer in ready for each in holdings.inner_optimizers(outer)}
    copies = (ReferenceOptimizer(each, reference, runs_hooks) for each in ready if id(each) not in inner)
    return [each for each in copies if each.settings]
