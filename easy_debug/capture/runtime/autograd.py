"""Where autograd is. Its private names are kept here."""

from __future__ import annotations

from typing import Any

import torch

from easy_debug.base.interruptions import pass_on_interruption

# The function of `torch.autograd` through which `backward` and `grad` start the engine.
RUN_BACKWARD = "_engine_run_backward"


def is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as activation checkpointing's does."""
    return torch._C._current_graph_task_id() != -1


def current_node() -> Any:
    return torch._C._current_autograd_node()


def node_number(node: Any) -> int:
    return -1 if node is None else node._sequence_nr()


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def has_target(node: Any) -> bool:
    """Whether the node is that of one of torch's loss functions."""
    return hasattr(type(node), "_raw_saved_target")


def saved_target(node: Any) -> torch.Tensor | None:
    """Return None where reading it would run the job's hooks, which may recompute or fetch it."""
    try:
        is_plain = getattr(node._raw_saved_target, "unpack_hook", True) is None
        return node._saved_target if is_plain else None
    except RuntimeError as error:  # It was freed or changed, which the backward pass will tell the job.
        pass_on_interruption(error)
        return None
