"""What an optimizer holds, behind whatever wraps it."""

from __future__ import annotations

import sys
from typing import Any

import torch

from easy_debug.adapters import registry
from easy_debug.adapters.interface import is_instance
from easy_debug.device.isolation import unobserved


def plain_optimizer(optimizer: Any) -> Any:
    """Return the optimizer inside wrappers, such as Accelerate's, which run no hooks themselves."""
    while isinstance(getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def members(optimizer: Any) -> list[Any]:
    """Return the optimizers whose steps count when this one steps."""
    optimizer = plain_optimizer(optimizer)
    return registry.Question("members").items(optimizer) or [optimizer]


def held_parameters(optimizer: Any) -> list[torch.Tensor]:
    """An optimizer that is still being built has no groups."""
    return [parameter for group in getattr(optimizer, "param_groups", ()) for parameter in group["params"]]


def inner_optimizers(optimizer: Any) -> list[Any]:
    attributes = [
        inner for value in vars(optimizer).values() for inner in (value if type(value) is list else [value])
    ]
    return [inner for inner in attributes if isinstance(inner, torch.optim.Optimizer)]


def left_to_other_ranks(optimizer: Any) -> set[int]:
    """Return the ids of what a wrapper lists, and does not give to the optimizer inside it on this rank."""
    inner = {id(held) for each in inner_optimizers(optimizer) for held in held_parameters(each)}
    listed = set(map(id, held_parameters(optimizer)))
    return listed - inner if listed & inner else set()


def working_optimizer(optimizer: Any) -> Any:
    """Return the one that makes the update, where this one only shares the parameters out."""
    is_sharding = is_instance(optimizer, "torch.distributed.optim", "ZeroRedundancyOptimizer")
    return optimizer.optim if is_sharding else optimizer


def formula(optimizer: Any) -> tuple[str | None, bool]:
    """Return which of torch's formulas the update follows, and whether the job's own code may add to it."""
    working = working_optimizer(optimizer)
    known = (kind for kind in (torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD) if isinstance(working, kind))
    kind = next(known, None)
    if kind is None:
        return None, False
    has_hooks = any(
        each._optimizer_step_pre_hooks or each._optimizer_step_post_hooks for each in (optimizer, working)
    )
    shared = sys.modules[torch.optim.Optimizer.__module__]
    for hook in (*shared._global_optimizer_pre_hooks.values(), *shared._global_optimizer_post_hooks.values()):
        has_hooks |= not type(hook).__module__.startswith("easy_debug.")
    return kind.__name__, has_hooks or type(working) is not kind


def states(optimizer: Any) -> dict[int, dict[Any, Any]]:
    """Return the state of each held tensor by its id. A wrapper may leave that to an optimizer inside."""
    found: dict[int, dict[Any, Any]] = {}
    for keeper in (*inner_optimizers(optimizer), optimizer):
        for held, state in getattr(keeper, "state", {}).items():
            if isinstance(state, dict):
                found[id(held)] = found.get(id(held), {}) | state
    return found


@unobserved
def _is_zero(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.count_nonzero()


def gradients(optimizer: Any) -> list[torch.Tensor]:
    return [held.grad for held in held_parameters(optimizer) if held.grad is not None]


def are_zero(tensors: list[torch.Tensor]) -> bool:
    """This waits for an accelerator."""
    return all(_is_zero(registry.local_part(tensor)[0]) for tensor in tensors)
