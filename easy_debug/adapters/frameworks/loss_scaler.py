"""torch.amp.GradScaler. A scaler that skips a step calls no hook, so it can only be seen from outside."""

from __future__ import annotations

from typing import Any

from easy_debug.adapters.interface import Adapter, Job


class LossScaler(Adapter):
    framework = "torch"

    def attach(self, job: Job) -> None:
        from torch.amp import GradScaler

        updates_before = 0

        def before_scale(scaler: Any, *args: Any, **kwargs: Any) -> None:
            if scaler.is_enabled():
                job.loss_is_scaled()

        def before_step(scaler: Any, *args: Any, **kwargs: Any) -> None:
            nonlocal updates_before
            updates_before = job.updates_seen
            if scaler.is_enabled():
                job.loss_is_scaled(scaler.get_scale)

        def after_step(result: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            if scaler.is_enabled() and job.updates_seen == updates_before:
                job.before_update(optimizer, skipped=True)
                job.after_update(optimizer)

        job.observe(GradScaler, "scale", before_scale)
        job.observe(GradScaler, "step", before_step, after_step)
