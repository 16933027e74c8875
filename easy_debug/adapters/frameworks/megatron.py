"""Megatron Core, whose shards are plain tensors that carry attributes."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from easy_debug.adapters.interface import Adapter, Job, Pass, Stretch, is_instance
from easy_debug.adapters.process_groups import crossed, ranks_of
from easy_debug.base.selection import pack_numbers
from easy_debug.schema.layouts import Axis, FlatShard, Layout, MeshShard, Placement, Replicated

_GROUPS = {
    Axis.DATA: "get_data_parallel_group",
    Axis.TENSOR: "get_tensor_model_parallel_group",
    Axis.PIPELINE: "get_pipeline_model_parallel_group",
    Axis.CONTEXT: "get_context_parallel_group",
    Axis.EXPERT: "get_expert_model_parallel_group",
}
_EMBEDDING = "embedding.word_embeddings.weight"


def _is_data_parallel(module: Any) -> bool:
    return is_instance(module, "megatron.core.distributed.data_parallel_base", "_BaseDataParallel")


class Megatron(Adapter):
    framework, package = "megatron.core.parallel_state", "megatron-core"

    def __init__(self) -> None:
        self._distributed_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._own_elements: weakref.WeakKeyDictionary[Any, dict[int, tuple[slice, FlatShard]]]
        self._own_elements = weakref.WeakKeyDictionary()

    @property
    def _state(self) -> Any:
        return sys.modules[self.framework]

    def _is_parallel(self, module: Any) -> bool:
        return (
            is_instance(module, "megatron.core.transformer.module", "MegatronModule")
            and self._state.model_parallel_is_initialized()
        )

    # Names

    def wrapped(self, module: Any) -> Any:
        is_wrapper = _is_data_parallel(module) or is_instance(
            module, "megatron.core.transformer.module", "Float16Module"
        )
        return module.module if is_wrapper else None

    def child_key(self, key: str, child: Any) -> str | None:
        is_layer = key.isdigit() and is_instance(
            child, "megatron.core.transformer.transformer_layer", "BaseTransformerLayer"
        )
        return str(child.layer_number - 1) if is_layer else None

    def tied_name(self, model: Any, parameter: Any) -> str | None:
        return _EMBEDDING if getattr(parameter, "shared_embedding", False) else None

    # Ranks

    def groups(self, module: Any) -> Mapping[Axis, Sequence[int]]:
        if not self._is_parallel(module):
            return {}
        groups = {axis: ranks_of(getattr(self._state, getter)()) for axis, getter in _GROUPS.items()}
        return {axis: ranks for axis, ranks in groups.items() if len(ranks) > 1 or axis is Axis.DATA}

    def layouts(self, module: Any) -> Iterator[tuple[Any, Layout]]:
        # Without its own initialisation, it does not mark its shards.
        is_marked = self._is_parallel(module) and getattr(module.config, "perform_initialization", False)
        # Of the modules that hold a parameter, only the outermost need speak.
        if is_marked and hasattr(module, "pre_process"):
            # An expert's parameters say that they are not all-reduced, and have groups of their own.
            yield from (
                (each, self._layout(each)) for each in module.parameters() if getattr(each, "allreduce", True)
            )

    def _layout(self, parameter: Any) -> Layout:
        import torch.distributed as dist

        state, me = self._state, dist.get_rank()
        across = ranks_of(state.get_tensor_model_parallel_group())
        copies = ranks_of(state.get_data_parallel_group(with_context_parallel=True))
        if getattr(parameter, "shared_embedding", False):
            copies = crossed(ranks_of(state.get_embedding_group()), copies)
        ranks = pack_numbers(crossed(copies, across))
        if len(across) == 1 or not getattr(parameter, "tensor_model_parallel", False):
            return Replicated(group=ranks)
        cut = Placement(parameter.partition_dim, parameter.partition_stride)
        shape = tuple(size * len(across) if dim == cut.dim else size for dim, size in enumerate(parameter.shape))
        mesh, coordinate = (len(copies), len(across)), (copies.index(me), across.index(me))
        return MeshShard(shape, (Placement().text(), cut.text()), mesh, ranks, coordinate)

    def current_pass(self) -> Pass | None:
        state = self._state
        if not state.model_parallel_is_initialized() or state.get_pipeline_model_parallel_world_size() == 1:
            return None
        ranks = ranks_of(state.get_pipeline_model_parallel_group())
        return Pass(stage=state.get_pipeline_model_parallel_rank(), pipeline_ranks=ranks)

    # Parameters

    def _flat(self, parameter: Any, offset: int, group: str | None = None) -> FlatShard:
        layout = self._layout(parameter) if getattr(parameter, "allreduce", True) else None
        return FlatShard(
            tuple(parameter.shape), offset, layout if isinstance(layout, MeshShard) else None, group=group
        )

    def _shard_of(self, parameter: Any) -> tuple[Any, slice, FlatShard] | None:
        """Return what a distributed optimizer holds of a parameter, and which elements those are."""
        for optimizer in self._distributed_optimizers:
            if parameter in getattr(optimizer, "model_param_group_index_map", ()):
                number, place = optimizer.model_param_group_index_map[parameter]
                own = optimizer._get_model_param_range_map(parameter)["param"]
                group = pack_numbers(ranks_of(optimizer.data_parallel_group))
                layout = self._flat(parameter, own.start, group)
                return optimizer.optimizer.param_groups[number]["params"][place], slice(own.start, own.end), layout
        return None

    def stretches(self, module: Any) -> Iterator[Stretch]:
        for _, parameter in module._parameters.items():
            master = getattr(parameter, "main_param", None)
            if shard := self._shard_of(parameter):
                holder, _, layout = shard
                yield Stretch(parameter, holder, slice(None), layout, is_master=master is not None)
            elif master is not None and master.shape == parameter.shape:
                yield Stretch(parameter, master)

    def stand_ins(self, module: Any, gradients: bool) -> Iterator[tuple[Any, Any, Layout | None]]:
        if not _is_data_parallel(module):
            return
        config = module.ddp_config
        for parameter in (each for each in module.parameters() if hasattr(each, "main_grad")):
            if gradients and parameter.grad is None and not config.use_distributed_optimizer:
                yield parameter, parameter.main_grad, None
            elif not gradients and config.overlap_param_gather:
                # The other ranks' updates arrive only during the forward pass.
                own, layout = self._updated_here(module, parameter)
                yield parameter, parameter.detach().view(-1)[own], layout

    def _updated_here(self, wrapper: Any, parameter: Any) -> tuple[slice, FlatShard]:
        """The last weights are read when the job ends, and the groups may be gone by then. So answers are kept."""
        import torch.distributed as dist

        known = self._own_elements.setdefault(wrapper, {})
        if dist.is_initialized() and self._state.model_parallel_is_initialized():
            if shard := self._shard_of(parameter):
                known[id(parameter)] = shard[1:]
            else:
                group = wrapper.param_to_bucket_group[parameter].intra_distributed_optimizer_instance_group
                nothing = self._flat(parameter, parameter.numel(), pack_numbers(ranks_of(group)))
                known[id(parameter)] = slice(0), nothing
        return known[id(parameter)]

    def fakes_gradient(self, attributes: Mapping[str, Any]) -> bool:
        # A fused kernel has added the gradient to `main_grad` itself.
        return attributes.get("grad_added_to_main_grad", False)

    # Steps

    def attach(self, job: Job) -> None:
        job.when_imported("megatron.core.optimizer.optimizer", functools.partial(_observe_loss_scale, job))
        job.when_imported(
            "megatron.core.optimizer.distrib_optimizer", functools.partial(self._note_optimizers, job)
        )

    def _note_optimizers(self, job: Job, module: Any) -> None:
        def note(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            self._distributed_optimizers.add(optimizer)

        # The second is for one that was made before anything was watched.
        for method in ("__init__", "zero_grad"):
            job.observe(module.DistributedOptimizer, method, note)


def _observe_loss_scale(job: Job, optimizers: Any) -> None:
    def before(optimizer: Any) -> None:
        if optimizer.grad_scaler:
            job.loss_is_scaled(lambda: optimizer.get_loss_scale().item())

    def after(has_overflowed: bool, optimizer: Any) -> None:
        if has_overflowed:
            job.before_update(optimizer.optimizer, skipped=True)
            job.after_update(optimizer.optimizer)

    job.observe(optimizers.MixedPrecisionOptimizer, "prepare_grads", before, after)
