"""Which rank this process is, or works for."""

from __future__ import annotations

import multiprocessing
import sys
from typing import Any, NamedTuple

from easy_debug import config

# Slurm gives its batch and interactive shells step ids from here up.
_NOT_A_STEP = 0xFFFFFFF0


class Identity(NamedTuple):
    rank: int = 0
    # None under mp.spawn, until the process group exists.
    world_size: int | None = 1
    # Who told us: "group", "env", "spawn", "slurm", "mpi" or "single".
    told_by: str = "single"
    # Set in a DataLoader worker or another child of the rank's own process.
    worker: str | None = None


_last_group: Identity | None = None
# The parent's identity, when the parent told us.
_parent: Identity | None = None


def process_group_module() -> Any:
    """Return torch.distributed if its default group is up, without importing torch."""
    dist = sys.modules.get("torch.distributed")
    is_initialized = getattr(dist, "is_initialized", None)
    return dist if is_initialized is not None and is_initialized() else None


def spawn_index() -> int | None:
    """Return the number that torch.multiprocessing.spawn gave this process."""
    process: Any = multiprocessing.current_process()
    target = getattr(process, "_target", None)
    return process._args[1] if getattr(target, "__module__", "") == "torch.multiprocessing.spawn" else None


def _number(name: str) -> int | None:
    text = config.variable(name)
    return int(text) if text.isdecimal() else None


def is_in_slurm_step() -> bool:
    step = _number("SLURM_STEP_ID")
    return step is not None and step < _NOT_A_STEP


def _from_launcher() -> Identity:
    if (rank := _number("RANK")) is not None:
        return Identity(rank, _number("WORLD_SIZE"), "env")
    if (rank := spawn_index()) is not None:
        return Identity(rank, None, "spawn")
    # Before Slurm, whose variables all processes of an mpirun share.
    for prefix in ("OMPI_COMM_WORLD", "PMI"):
        if (rank := _number(f"{prefix}_RANK")) is not None:
            return Identity(rank, _number(f"{prefix}_SIZE"), "mpi")
    rank = _number("SLURM_PROCID")
    # Without srun, Slurm advertises tasks that never start.
    if rank is not None and (rank > 0 or is_in_slurm_step()):
        return Identity(rank, _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS"), "slurm")
    return Identity()


def rank_variables() -> tuple[str, ...]:
    return tuple(
        map(config.variable, ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "SLURM_STEP_ID"))
    )


def set_parent(parent: Identity) -> None:
    global _parent, _last_group
    _parent, _last_group = parent, None


def who() -> Identity:
    global _last_group
    if dist := process_group_module():
        _last_group = Identity(dist.get_rank(), dist.get_world_size(), "group")
    me = _last_group or _from_launcher()
    if _parent is None and multiprocessing.parent_process() is None:
        return me
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data and hasattr(data, "get_worker_info") else None
    if info is None and spawn_index() is not None:
        return me
    if _parent is not None and (me.told_by == "single" or (me[:2] == _parent[:2] and _parent.told_by != "single")):
        me = _parent
    elif info is None and me.told_by != "single":
        return me
    return me._replace(worker=me.worker or ("child" if info is None else f"worker{info.id}"))
