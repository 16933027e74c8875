"""torchtitan. Its parallelism is torch's own, which other adapters describe."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from easy_debug.adapters.interface import Adapter, Job, is_instance
from easy_debug.schema.layouts import Layout, Local


class Torchtitan(Adapter):
    framework = package = "torchtitan"

    def layouts(self, module: Any) -> Iterator[tuple[Any, Layout]]:
        # Each rank counts its own tokens, and the counts are summed only when the experts' bias is updated.
        if is_instance(module, "torchtitan.models.moe.moe", "MoE"):
            yield module.tokens_per_expert, Local()

    def members(self, optimizer: Any) -> list[Any]:
        # One for each pipeline part. The schedule sets their rates, and not the container's.
        is_container = is_instance(optimizer, "torchtitan.components.optimizer", "OptimizersContainer")
        return optimizer.optimizers if is_container else []

    def attach(self, job: Job) -> None:
        job.when_imported("torchtitan.components.checkpoint", functools.partial(_observe_resuming, job))


def _observe_resuming(job: Job, checkpoint: Any) -> None:
    def after(was_loaded: bool, manager: Any, *args: Any, **kwargs: Any) -> None:
        job.step_is(manager.states["train_state"].step if was_loaded else 0)

    job.observe(checkpoint.CheckpointManager, "load", after=after)
