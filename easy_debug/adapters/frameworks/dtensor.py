"""DTensor, and the tensors that functional collectives return."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from easy_debug.adapters.interface import Adapter
from easy_debug.base.selection import pack_numbers
from easy_debug.device.isolation import unobserved
from easy_debug.schema.layouts import Axis, Layout, MeshShard, Placement


class Dtensor(Adapter):
    framework = "torch.distributed"
    tensor_classes = ("DTensor", "AsyncCollectiveTensor")
    source_folder, label = "distributed/tensor", "DTensor"

    def groups(self, module: Any) -> Mapping[Axis, Sequence[int]]:
        # Torch's parallel styles cut parameters over the last axis of the mesh.
        sharded = next(filter(is_dtensor, module._parameters.values()), None)
        ranks = () if sharded is None else _last_axis(sharded.device_mesh)
        return {Axis.TENSOR: ranks} if len(ranks) > 1 else {}

    def local_part(self, tensor: Any) -> tuple[Any, Layout | None] | None:
        if type(tensor).__name__ == "AsyncCollectiveTensor":
            return tensor.trigger_wait(), None
        if not is_dtensor(tensor):
            return None
        placements = tuple(map(_placement, tensor.placements))
        return tensor._local_tensor, _layout(tensor.device_mesh, tuple(tensor.shape), placements)

    def gathered(self, tensor: Any) -> Any:
        return tensor.full_tensor() if is_dtensor(tensor) else None


def is_dtensor(value: Any) -> bool:
    return hasattr(type(value), "placements") and hasattr(type(value), "to_local")


def dtensor_classes() -> Any:
    """For traced code: an older Dynamo can follow `isinstance`, and not `hasattr`."""
    import torch.distributed

    if not torch.distributed.is_available():
        return ()
    from torch.distributed._tensor import DTensor

    return (DTensor,)


def _placement(placement: Any) -> str:
    # A strided shard is no subclass of Shard, and denies being one.
    if hasattr(placement, "dim"):
        return Placement(placement.dim, int(getattr(placement, "split_factor", 1))).text()
    return Placement(op=placement.reduce_op if placement.is_partial() else None).text()


@functools.lru_cache(maxsize=1024)
@unobserved
def _layout(mesh: Any, shape: tuple[int, ...], placements: tuple[str, ...]) -> MeshShard:
    coordinate = mesh.get_coordinate()
    return MeshShard(
        shape=shape,
        placements=placements,
        mesh=tuple(mesh.shape),
        ranks=pack_numbers(mesh.mesh.flatten().tolist()),
        coordinate=None if coordinate is None else tuple(coordinate),
        axes=tuple(mesh.mesh_dim_names or ()),
    )


@functools.lru_cache(maxsize=64)
@unobserved
def _last_axis(mesh: Any) -> tuple[int, ...]:
    coordinate = mesh.get_coordinate()
    return () if coordinate is None else tuple(mesh.mesh[tuple(coordinate[:-1])].tolist())
