"""The ranks of torch's process groups, found without communication."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

# The last weights are read when the job ends. Torch has forgotten the ranks of a destroyed group by then.
_known: weakref.WeakKeyDictionary[Any, list[int]] = weakref.WeakKeyDictionary()


def ranks_of(group: Any) -> list[int]:
    """None stands for the default group."""
    import torch.distributed as dist

    group = dist.group.WORLD if group is None else group
    if group not in _known:
        _known[group] = dist.get_process_group_ranks(group)
    return _known[group]


def crossed(*groups: Sequence[int]) -> list[int]:
    """Return the ranks of the mesh that has these groups of this rank as its axes."""
    import torch.distributed as dist

    me = dist.get_rank()
    ranks = [me]
    for group in groups:
        ranks = [rank + other - me for rank in ranks for other in group]
    return ranks
