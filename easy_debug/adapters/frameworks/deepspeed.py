"""DeepSpeed's engine, with ZeRO 1, 2 and 3. Its own accessors communicate, so only what this rank holds is read."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from easy_debug.adapters.interface import Adapter, Job, Stretch
from easy_debug.adapters.process_groups import ranks_of
from easy_debug.base.selection import pack_numbers
from easy_debug.schema.layouts import Axis, FlatShard, Layout, Local, Replicated


class DeepSpeed(Adapter):
    framework, package = "deepspeed.runtime.engine", "deepspeed"
    plumbing = ("deepspeed",)

    def __init__(self) -> None:
        self._engines: weakref.WeakSet[Any] = weakref.WeakSet()

    def _is_engine(self, module: Any) -> bool:
        return isinstance(module, sys.modules[self.framework].DeepSpeedEngine)

    def wrapped(self, module: Any) -> Any:
        return module.module if self._is_engine(module) else None

    def enclosing(self, model: Any) -> Any:
        return next((engine for engine in self._engines if engine.module is model), None)

    def groups(self, module: Any) -> Mapping[Axis, Sequence[int]]:
        if not self._is_engine(module):
            return {}
        groups = {Axis.DATA: ranks_of(module.data_parallel_group)}
        if module.has_moe_layers:
            groups[Axis.EXPERT] = ranks_of(next(iter(module.expert_parallel_group.values())))
        return groups

    def layouts(self, module: Any) -> Iterator[tuple[Any, Layout]]:
        if not self._is_engine(module):
            return
        replicated = Replicated(group=pack_numbers(ranks_of(module.seq_data_parallel_group)))
        # An expert's parameters say that they are not all-reduced.
        yield from ((each, replicated) for each in module.parameters() if getattr(each, "allreduce", True))
        # Unlike DDP, the engine never broadcasts buffers.
        yield from ((buffer, Local()) for buffer in module.buffers())

    def stand_ins(self, module: Any, gradients: bool) -> Iterator[tuple[Any, Any, Layout | None]]:
        for _, parameter in () if gradients else module._parameters.items():
            if getattr(parameter, "ds_tensor", None) is not None:
                size, layout = _own_share(parameter)
                yield parameter, parameter.ds_tensor.detach()[:size], layout

    def stretches(self, module: Any) -> Iterator[Stretch]:
        if not self._is_engine(module):
            return iter(())
        is_stage_3 = module.zero_optimization_partition_weights()
        return _of_stage_3(module.optimizer) if is_stage_3 else _of_stages_1_and_2(module)

    def made_alias(self, node: Any) -> bool:
        # ZeRO 3 learns from these when to gather and free a module's parameters.
        return type(node).__name__ in (
            "PreBackwardFunctionForModuleBackward",
            "PostBackwardFunctionModuleBackward",
        )

    def set_aside(self, module: Any) -> Iterator[tuple[Any, Any]]:
        zero = module.optimizer if self._is_engine(module) else None
        for number, group in getattr(zero, "sub_group_to_group_id", {}).items():
            yield module.basic_optimizer.param_groups[group], module.optimizer.fp32_partitioned_groups_flat[number]

    def optimizers(self, module: Any) -> list[Any]:
        is_training = self._is_engine(module) and module.basic_optimizer is not None
        return [module.basic_optimizer] if is_training else []

    def attach(self, job: Job) -> None:
        def note_engine(engine: Any, /, *args: Any, **kwargs: Any) -> None:
            self._engines.add(engine)
            if engine.fp16_enabled():
                job.loss_is_scaled()

        def before_update(engine: Any, /, *args: Any, **kwargs: Any) -> None:
            job.step_is(engine.global_steps)
            if engine.fp16_enabled():
                job.loss_is_scaled(lambda: float(engine._get_optimizer_loss_scale()))
            job.update_begins(engine.basic_optimizer)

        engine_class = sys.modules[self.framework].DeepSpeedEngine
        job.observe(engine_class, "forward", note_engine)
        # ZeRO steps the user's optimizer once for each of its groups, and not at all after an overflow.
        job.observe(
            engine_class,
            "_take_model_step",
            before_update,
            after=lambda *_, **__: job.update_ends(),
            failed=lambda *_, **__: job.update_ends(completed=False),
        )


def _own_share(parameter: Any) -> tuple[int, FlatShard]:
    """Return how many elements of a ZeRO 3 parameter this rank has, without the padding, and where they lie."""
    group, each = parameter.ds_process_group, parameter.ds_tensor.ds_numel
    offset = min(group.rank() * each, parameter.ds_numel)
    layout = FlatShard(tuple(parameter.ds_shape), offset, group=pack_numbers(ranks_of(group)))
    return min(each, parameter.ds_numel - offset), layout


def _of_stage_3(optimizer: Any) -> Iterator[Stretch]:
    # A model that is only evaluated has no partitions.
    if not hasattr(optimizer, "fp16_groups"):
        return
    for parameters, holder in zip(optimizer.fp16_groups, optimizer.fp32_partitioned_groups_flat):
        start = 0
        for parameter in parameters:
            size, layout = _own_share(parameter)
            if size:
                yield Stretch(parameter, holder, slice(start, start + size), layout)
            start += parameter.partition_numel()


def _of_stages_1_and_2(engine: Any) -> Iterator[Stretch]:
    optimizer = engine.optimizer
    for parameter in engine.parameters():
        if (fragment := getattr(parameter, "_hp_mapping", None)) is not None:
            # The second is that of the optimizer which accumulates bfloat16 gradients in float32.
            holders = (
                getattr(optimizer, "single_partition_of_fp32_groups", None) or optimizer.fp32_groups_flat_partition
            )
            number, there = fragment.param_group_index, fragment.hp_fragment_address
            group = pack_numbers(ranks_of(optimizer.real_dp_process_group[number]))
            layout = FlatShard(tuple(parameter.shape), fragment.lp_fragment_address.start, group=group)
            yield Stretch(parameter, holders[number], slice(there.start, there.start + there.numel), layout)
