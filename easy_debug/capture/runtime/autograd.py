"""Where autograd is. Its private names are kept here."""

from __future__ import annotations

from typing import Any

import torch


def is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as activation checkpointing's does."""
    return torch._C._current_graph_task_id() != -1


def current_node() -> Any:
    return torch._C._current_autograd_node()


def node_number(node: Any) -> int:
    return -1 if node is None else node._sequence_nr()


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()
