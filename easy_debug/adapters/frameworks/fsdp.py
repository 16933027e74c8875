"""FullyShardedDataParallel (FSDP1), and `fully_shard` (FSDP2), whose parameters are DTensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from easy_debug.adapters.interface import Adapter, Held, Substitutes
from easy_debug.device.isolation import unobserved
from easy_debug.schema.layouts import Axis, FlatShard

_INNER = "_fsdp_wrapped_module"


class Fsdp(Adapter):
    # Before torch 2.6, `fully_shard` lives outside `torch.distributed.fsdp`.
    framework = "torch.distributed"
    inner_attribute = _INNER
    source_folder, label = "fsdp", "FSDP"

    def made_class(self, kind: type) -> bool:
        return hasattr(kind, "_get_fsdp_state")

    def groups(self, module: Any) -> Mapping[Axis, Sequence[int]]:
        if _INNER in module._modules:
            return {Axis.DATA: _fsdp1_ranks(module)}
        groups = _parameter_groups(module)
        return {Axis.DATA: _mesh_ranks(groups[0].mesh_info.mesh)} if groups else {}

    def optimized_tensors(self, module: Any) -> Iterator[Any]:
        # During a pass, FSDP2 puts whole parameters in the place of those that the optimizer has.
        return (held.sharded_param for group in _parameter_groups(module) for held in group.fsdp_params)

    def substitutes(self, module: Any, gradients: bool) -> Substitutes | None:
        if _INNER not in module._modules or module._handle is None:
            return None
        flat = module._handle.flat_param
        shard = module._handle.sharded_grad if gradients else getattr(flat, "_local_shard", flat.data)
        held = [] if shard is None else list(_stretches(flat, shard.detach()))
        return Substitutes(held, [flat, *(flat._params or ())])


def _stretches(flat: Any, shard: Any) -> Iterator[Held]:
    """Cut FSDP1's flat shard back into this rank's stretch of each parameter."""
    for name, shape, info in zip(flat._fqns, flat._shapes, flat._shard_param_infos):
        if info.in_shard:
            stretch = shard[info.offset_in_shard : info.offset_in_shard + info.numel_in_shard]
            yield Held(name, stretch, FlatShard(tuple(shape), info.intra_param_start_idx))
        else:
            yield Held(name, shard[:0], FlatShard(tuple(shape), shape.numel()))


def _fsdp1_ranks(wrapper: Any) -> list[int]:
    import torch.distributed as dist

    shards = dist.get_process_group_ranks(wrapper.process_group)
    across_nodes = getattr(wrapper, "_inter_node_pg", None)
    if across_nodes is None:
        return shards
    # Hybrid sharding: each replica of this rank has a group of shards like its own.
    offsets = [replica - dist.get_rank() for replica in dist.get_process_group_ranks(across_nodes)]
    return sorted(rank + offset for offset in offsets for rank in shards)


def _parameter_groups(module: Any) -> list[Any]:
    # Not `hasattr(module, ...)`, which a compiled wrapper would pass on to the module inside.
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    return [group for group in ([state._fsdp_param_group] if groups is None else groups) if group is not None]


@unobserved
def _mesh_ranks(mesh: Any) -> list[int]:
    return mesh.mesh.flatten().tolist()
