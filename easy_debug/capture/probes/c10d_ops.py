"""The ops of c10d, and what their arguments are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.distributed as dist

from easy_debug.base.interruptions import pass_on_interruption
from easy_debug.schema.collectives import Call
from easy_debug.tensors.torch_tensors import dtype_name

_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
_MOST_SHAPES = 16


@dataclass(frozen=True)
class C10dOp:
    """`sent`, `received` and `shared` number the arguments. The shapes of `shared` must be equal on all ranks."""

    name: str
    sent: int | None = None
    received: int | None = None
    shared: int | None = None
    only_root_sends: bool = False
    only_root_receives: bool = False
    # Of the arguments, by their names in this version of torch.
    positions: dict[str, int] = field(default_factory=dict)

    @property
    def reduces(self) -> bool:
        return "reduce_op" in self.positions

    def argument(self, args: tuple[Any, ...], name: str) -> Any:
        """Return None if the op has no such argument, or the call leaves it out."""
        position = self.positions.get(name, len(args))
        return args[position] if position < len(args) else None

    def tensors(self, args: tuple[Any, ...], position: int | None) -> list[torch.Tensor]:
        return [] if position is None else _flat(args[position])

    def is_blocking(self, args: tuple[Any, ...]) -> bool:
        return self.argument(args, "async_op") is False

    def group(self, args: tuple[Any, ...]) -> Any:
        return dist.ProcessGroup.unbox(args[self.positions["process_group"]])

    def describe(
        self, call: Call, args: tuple[Any, ...], ranks: Sequence[int], shared: list[torch.Tensor], has_tags: bool
    ) -> None:
        """Fill in a call's types, peer, tag, root and reduction. `ranks` are the group's."""
        positions = self.positions
        if self.shared is not None and len(shared) == 1:
            call.shapes, call.dtypes = (tuple(shared[0].shape),), (dtype_name(shared[0].dtype),)
        elif self.shared is not None:
            call.shapes = tuple([tuple(tensor.shape) for tensor in shared[:_MOST_SHAPES]])
            call.dtypes = tuple([dtype_name(tensor.dtype) for tensor in shared[:_MOST_SHAPES]])
        if "tag" in positions:
            peer = positions.get("dst", positions.get("src"))
            call.peer = None if peer is None else ranks[args[peer]]
            call.tag = args[positions["tag"]] if has_tags else 0
        if "root_rank" in positions:
            call.root = ranks[args[positions["root_rank"]]]
        if "reduce_op" in positions:
            call.reduce = _reduction(args[positions["reduce_op"]])


OPS = {
    "allreduce_": C10dOp("all_reduce", 0, 0, 0),
    "allreduce_coalesced_": C10dOp("all_reduce_coalesced", 0, 0, 0),
    "broadcast_": C10dOp("broadcast", 0, 0, 0, only_root_sends=True),
    "reduce_": C10dOp("reduce", 0, 0, 0, only_root_receives=True),
    "allgather_": C10dOp("all_gather", 1, 0, 0),
    "_allgather_base_": C10dOp("all_gather_into_tensor", 1, 0, 1),
    "allgather_coalesced_": C10dOp("all_gather_coalesced", 1, 0, 1),
    "allgather_into_tensor_coalesced_": C10dOp("all_gather_into_tensor_coalesced", 1, 0, 1),
    "reduce_scatter_": C10dOp("reduce_scatter", 1, 0, 1),
    "_reduce_scatter_base_": C10dOp("reduce_scatter_tensor", 1, 0, 1),
    "reduce_scatter_tensor_coalesced_": C10dOp("reduce_scatter_tensor_coalesced", 1, 0, 1),
    "gather_": C10dOp("gather", 1, 0, 1),
    "gather_into_tensor_": C10dOp("gather_into_tensor", 1, 0, 1),
    "scatter_": C10dOp("scatter", 1, 0, 0),
    "alltoall_": C10dOp("all_to_all", 1, 0),
    "alltoall_base_": C10dOp("all_to_all_single", 1, 0),
    "barrier": C10dOp("barrier"),
    "monitored_barrier_": C10dOp("monitored_barrier"),
    "send": C10dOp("send", 0, None, 0),
    "recv_": C10dOp("recv", None, 0, 0),
    "recv_any_source_": C10dOp("recv", None, 0, 0),
}


def available_ops() -> dict[str, C10dOp]:
    """Return those that this version of torch has."""
    available = {}
    for name, op in OPS.items():
        if hasattr(torch.ops.c10d, name):
            arguments = getattr(torch.ops.c10d, name).default._schema.arguments
            available[name] = replace(op, positions={argument.name: at for at, argument in enumerate(arguments)})
    return available


def work_of(result: Any) -> Any:
    boxed = result[-1] if type(result) is tuple else result
    try:
        return None if boxed is None else dist.Work.unbox(boxed)
    except (RuntimeError, TypeError) as error:  # A backend may return an empty one.
        pass_on_interruption(error)
        return None


def _flat(argument: Any) -> list[torch.Tensor]:
    if isinstance(argument, torch.Tensor):
        return [argument]
    if not argument or isinstance(argument[0], torch.Tensor):
        return argument
    return [tensor for part in argument for tensor in _flat(part)]


def _reduction(boxed: Any) -> str | None:
    try:
        return _REDUCTIONS[boxed._get_method("op")()]
    except (AttributeError, IndexError, RuntimeError):  # An older torch does not tell.
        return None
