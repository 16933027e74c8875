"""FullyShardedDataParallel (FSDP1), and `fully_shard` (FSDP2), whose parameters are DTensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

from easy_debug.adapters.interface import Adapter, Held, Sink, Stretch, Substitutes
from easy_debug.adapters.process_groups import crossed, ranks_of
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

    def substitutes(self, module: Any, gradients: bool) -> Substitutes | None:
        if (flat := _flat_parameter(module)) is None:
            return None
        shard = module._handle.sharded_grad if gradients else getattr(flat, "_local_shard", flat.data)
        held = [] if shard is None else list(_stretches(flat, shard.detach()))
        return Substitutes(held, [flat, *(flat._params or ())])

    def stretches(self, module: Any) -> Iterator[Stretch]:
        # During a pass, FSDP2 puts whole parameters in the place of those that the optimizer has.
        for group in _parameter_groups(module):
            yield from (Stretch(_slot(held), held.sharded_param, is_master=False) for held in group.fsdp_params)
        if (flat := _flat_parameter(module)) is None:
            return
        for number, (owner, info) in enumerate(zip(flat._param_infos, flat._shard_param_infos)):
            if info.in_shard:
                # With `use_orig_params`, the optimizer holds this rank's stretch of each parameter.
                holder, start = (flat._params[number], 0) if flat._params else (flat, info.offset_in_shard)
                layout = FlatShard(tuple(flat._shapes[number]), info.intra_param_start_idx)
                cut = slice(start, start + info.numel_in_shard)
                yield Stretch((owner.module, owner.param_name), holder, cut, layout, is_master=False)

    def sinks(self, module: Any) -> Iterator[Sink]:
        for group in _parameter_groups(module):
            # The whole parameter is made by the first pass, and then kept.
            gathered = (held for held in group.fsdp_params if hasattr(held, "_unsharded_param"))
            yield from (Sink(_slot(held), held._unsharded_param) for held in gathered)
        if (flat := _flat_parameter(module)) is None:
            return
        stops = itertools.accumulate(flat._numels_with_padding)
        stops_of_parameters = [stop for stop, is_padding in zip(stops, flat._is_padding_mask) if not is_padding]
        for owner, shape, stop in zip(flat._param_infos, flat._shapes, stops_of_parameters):
            yield Sink((owner.module, owner.param_name), flat, slice(stop - shape.numel(), stop), tuple(shape))

    def calling_module(self, frame: FrameType) -> Any:
        # FSDP2 works in methods of a group of parameters, and FSDP1 in methods of a handle.
        caller: Any = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if hasattr(caller, "fsdp_params"):
            return caller.modules[0]
        return getattr(caller, "_fully_sharded_module", None)


def _flat_parameter(module: Any) -> Any:
    """Return None unless it is a wrapper of FSDP1 that has parameters of its own."""
    return module._handle.flat_param if _INNER in module._modules and module._handle is not None else None


def _slot(held: Any) -> tuple[Any, str]:
    return held._module_info.module, held._module_info.param_name


def _stretches(flat: Any, shard: Any) -> Iterator[Held]:
    """Cut FSDP1's flat shard back into this rank's stretch of each parameter."""
    for name, shape, info in zip(flat._fqns, flat._shapes, flat._shard_param_infos):
        if info.in_shard:
            stretch = shard[info.offset_in_shard : info.offset_in_shard + info.numel_in_shard]
            yield Held(name, stretch, FlatShard(tuple(shape), info.intra_param_start_idx))
        else:
            yield Held(name, shard[:0], FlatShard(tuple(shape), shape.numel()))


def _fsdp1_ranks(wrapper: Any) -> list[int]:
    shards = ranks_of(wrapper.process_group)
    across_nodes = getattr(wrapper, "_inter_node_pg", None)
    if across_nodes is None:
        return shards
    # Hybrid sharding: each replica of this rank has a group of shards like its own.
    return sorted(crossed(ranks_of(across_nodes), shards))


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
