"""What we know of a process group, and of the backend that it uses for a device."""

from __future__ import annotations

import os
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist

from easy_debug.base.interruptions import pass_on_interruption
from easy_debug.base.selection import pack_numbers

_BLOCKING_WAIT = ("TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT")


class Nccl:
    """One group's NCCL. Its calls are kernels on streams, and the CPU does not wait for them."""

    def __init__(self, backend: Any, is_eager: bool):
        self._backend = backend
        # Otherwise each pair of ranks gets a communicator of its own for single sends and receives.
        self._has_one_communicator = is_eager and torch.__version__ >= "2.8"
        # Torch's own thread, which tells each work how it ended.
        self.has_watchdog = all(os.environ.get(name, "0") == "0" for name in _BLOCKING_WAIT)
        self.was_aborted = False

    def communicator(self, peer: int | None) -> Hashable:
        """Its kernels run one after the other. `peer` is that of a send or a receive outside a batch."""
        return self, None if self._has_one_communicator else peer

    def is_broken(self, age: float) -> bool:
        """Whether a call that was launched `age` seconds ago ends, if at all, because it is aborted."""
        if self.was_aborted:
            return True
        if hasattr(self._backend, "get_error"):
            return int(self._backend.get_error()) != 0
        timeout = getattr(getattr(self._backend, "options", None), "_timeout", None)
        return timeout is not None and age >= timeout.total_seconds()


class Group:
    """It does not refer to torch's group, which would then outlive `destroy_process_group`."""

    def __init__(self, group: Any):
        self.name: str = group.group_name
        self.ranks: list[int] = dist.get_process_group_ranks(group)
        self.members = pack_numbers(self.ranks)
        self.is_coalescing = False
        self._nccls: dict[str, Nccl | None] = {}

    def nccl(self, group: Any, device: torch.device) -> Nccl | None:
        """Return None if another backend serves the device."""
        if device.type not in self._nccls:
            try:
                backend = group._get_backend(device)
            except RuntimeError as error:  # It has none, which the call will tell the job.
                pass_on_interruption(error)
                return None
            is_eager = getattr(group, "bound_device_id", None) is not None
            self._nccls[device.type] = Nccl(backend, is_eager) if "nccl" in backend.name().lower() else None
        return self._nccls[device.type]

    def note_abort(self) -> None:
        for nccl in filter(None, self._nccls.values()):
            nccl.was_aborted = True
