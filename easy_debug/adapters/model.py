"""What torch's parallel wrappers say about a model. Their private names are kept here."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from easy_debug.base.selection import pack_numbers
from easy_debug.tensors.shards import Layout

_INNER = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# A name, this rank's tensor, and its layout where the tensor itself does not tell.
State = tuple[str, Any, Layout | None]


def inner_module(module: torch.nn.Module) -> torch.nn.Module | None:
    """Return what a wrapper wraps, or None for an ordinary module."""
    if isinstance(module, (DistributedDataParallel, torch.nn.DataParallel)):
        return module.module
    return next((module._modules[name] for name in _INNER if name in module._modules), None)


def wrappers_and_core(module: torch.nn.Module) -> list[torch.nn.Module]:
    chain = [module]
    while (inner := inner_module(chain[-1])) is not None:
        chain.append(inner)
    return chain


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or getattr(module, "_compiled_call_impl", None) is not None


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def named_chains(module: torch.nn.Module, name: str = "") -> Iterator[tuple[str, list[torch.nn.Module]]]:
    """Yield each module under its unwrapped name, with its wrappers first. Shared ones come again."""
    chain = wrappers_and_core(module)
    yield name, chain
    for child_name, child in chain[-1]._modules.items():
        if child is not None:
            yield from named_chains(child, join(name, child_name))


def group_ranks(group: Any) -> list[int]:
    return torch.distributed.get_process_group_ranks(group)


def is_ddp(module: torch.nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel)


def ddp_layouts(ddp: Any) -> Iterator[tuple[int, Layout]]:
    """Yield the layout of each parameter and buffer under DDP, by its id."""
    replicated, local = replicated_in(group_ranks(ddp.process_group)), {"kind": "local"}
    for name, parameter in ddp.module.named_parameters():
        yield id(parameter), local if name in ddp.parameters_to_ignore else replicated
    for name, buffer in ddp.module.named_buffers():
        yield (
            id(buffer),
            replicated if ddp.will_sync_module_buffers() and name not in ddp.parameters_to_ignore else local,
        )


def parameter_ids(model: torch.nn.Module) -> set[int]:
    """Return the parameters that an optimizer may hold, also while FSDP2 has put whole ones in their place."""
    states = [module._get_fsdp_state() for module in model.modules() if hasattr(type(module), "_get_fsdp_state")]
    sharded = [p.sharded_param for state in states for group in _fsdp2_groups(state) for p in group.fsdp_params]
    return set(map(id, [*model.parameters(), *sharded]))


def _fsdp2_groups(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def running_ddp() -> Any:
    return DistributedDataParallel._active_ddp_module


def _is_fsdp1(module: torch.nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


def _fsdp2_mesh(module: torch.nn.Module) -> Any:
    if not hasattr(type(module), "_get_fsdp_state"):
        return None
    return next((group.mesh_info.mesh for group in _fsdp2_groups(module._get_fsdp_state())), None)


def data_ranks(model: torch.nn.Module) -> list[int] | None:
    """Return the ranks that must each see other data than this one, where a wrapper tells."""
    for _, chain in named_chains(model):
        for module in chain:
            if isinstance(module, DistributedDataParallel):
                return group_ranks(module.process_group)
            if _is_fsdp1(module):
                shards = group_ranks(module.process_group)
                if (across := getattr(module, "_inter_node_pg", None)) is None:
                    return shards
                me = torch.distributed.get_rank()
                return sorted(rank + other - me for other in group_ranks(across) for rank in shards)
            if (mesh := _fsdp2_mesh(module)) is not None:
                return mesh.mesh.flatten().tolist()
    return None


def _flat_state(name: str, wrapper: Any, gradients: bool) -> Iterator[State]:
    """Cut FSDP1's flat shard back into this rank's stretch of each parameter."""
    handle = wrapper._handle
    flat = handle.flat_param
    shard = handle.sharded_grad if gradients else getattr(flat, "_local_shard", flat.data)
    if shard is None:
        return
    for fqn, shape, info in zip(flat._fqns, flat._shapes, flat._shard_param_infos):
        start, size = (info.offset_in_shard, info.numel_in_shard) if info.in_shard else (0, 0)
        offset = info.intra_param_start_idx if info.in_shard else shape.numel()
        layout = {"kind": "flat", "shape": list(shape), "offset": offset}
        clean = ".".join(part for part in fqn.split(".") if part not in _INNER)
        yield join(name, clean), shard.detach()[start : start + size], layout


def parameters(model: torch.nn.Module, gradients: bool = False) -> tuple[list[State], dict[str, list[str]]]:
    """Return each parameter, or its gradient, once; and the other names of those that are tied."""
    found: list[State] = []
    aliases: dict[str, list[str]] = {}
    names: dict[int, str] = {}
    flattened: set[str] = set()
    for name, chain in named_chains(model):
        for wrapper in chain[:-1]:
            if _is_fsdp1(wrapper) and wrapper._handle is not None:
                found += _flat_state(name, wrapper, gradients)
                flat = wrapper._handle.flat_param
                names.update(dict.fromkeys(map(id, [flat, *(flat._params or ())]), ""))
                flattened.update(state[0] for state in found)
        for key, parameter in chain[-1]._parameters.items():
            full = join(name, key)
            if parameter is None or full in flattened or torch.nn.parameter.is_lazy(parameter):
                continue
            if id(parameter) in names:
                aliases.setdefault(names[id(parameter)], []).append(full)
                continue
            names[id(parameter)] = full
            if (tensor := parameter.grad if gradients else parameter) is not None:
                found.append((full, tensor, None))
    return found, aliases


def buffers(model: torch.nn.Module) -> Iterator[State]:
    seen = set()
    for name, chain in named_chains(model):
        core = chain[-1]
        # Batch-norm statistics are per rank by design.
        own = isinstance(core, torch.nn.modules.batchnorm._NormBase) and not isinstance(
            core, torch.nn.SyncBatchNorm
        )
        for key, buffer in core._buffers.items():
            if buffer is not None and id(buffer) not in seen and not torch.nn.parameter.is_lazy(buffer):
                seen.add(id(buffer))
                yield join(name, key), buffer, {"kind": "local"} if own else None


def shared_state(model: torch.nn.Module) -> dict[str, Any]:
    """Return the parameters and buffers that are not this rank's own."""
    return {name: tensor for name, tensor, layout in [*parameters(model)[0], *buffers(model)] if layout is None}


def replicated_in(ranks: list[int]) -> Layout:
    return {"kind": "replicated", "group": pack_numbers(ranks)}


def is_recomputing() -> bool:
    """Whether this forward pass runs inside a backward pass, as activation checkpointing's does."""
    return torch._C._current_graph_task_id() != -1


def current_node_number() -> int:
    node = torch._C._current_autograd_node()
    return -1 if node is None else node._sequence_nr()


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def _pipeline_frame(*functions: str) -> Any:
    frame: Any = sys._getframe() if "torch.distributed.pipelining.stage" in sys.modules else None
    while frame is not None and frame.f_code.co_name not in functions:
        frame = frame.f_back
    return frame


def is_pipeline_warm_up() -> bool:
    """Whether this forward pass only serves a pipeline stage to learn its shapes."""
    return (
        _pipeline_frame("_shape_inference", "_forward_metadata_inference", "_backward_metadata_inference")
        is not None
    )


def pipeline_call() -> tuple[int, int] | None:
    """Return the stage that makes this call, and the number of its micro-batch."""
    frame = _pipeline_frame("forward_one_chunk")
    return frame and (frame.f_locals["self"].stage_index, frame.f_locals["fwd_chunk_id"])
