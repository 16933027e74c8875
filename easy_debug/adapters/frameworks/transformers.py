"""transformers, and so PEFT and TRL, which train with its Trainer and sample with its `generate`."""

from __future__ import annotations

import functools
from typing import Any

from easy_debug.adapters.interface import Adapter, Job


class Transformers(Adapter):
    framework = package = "transformers"
    plumbing = ("accelerate",)

    def attach(self, job: Job) -> None:
        job.when_imported("transformers.generation.utils", functools.partial(_observe_generation, job))
        job.when_imported("transformers.trainer_callback", functools.partial(_observe_training, job))


def _observe_generation(job: Job, generation: Any) -> None:
    def before(model: Any, /, *args: Any, **kwargs: Any) -> None:
        job.generation_begins(model)

    def after(output: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
        job.generation_ends(model, getattr(output, "sequences", output))

    job.observe(generation.GenerationMixin, "generate", before, after, functools.partial(after, None))


def _observe_training(job: Job, callbacks: Any) -> None:
    def before(handler: Any, args: Any, state: Any, *rest: Any, **kwargs: Any) -> None:
        job.step_is(state.global_step)

    job.observe(callbacks.CallbackHandler, "on_train_begin", before)
