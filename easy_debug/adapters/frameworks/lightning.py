"""Lightning, under both of its names, and Fabric."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

from easy_debug.adapters.interface import Adapter, Job, is_instance

_STEP_METHODS = ("training_step", "validation_step", "test_step", "predict_step")


class Lightning(Adapter):
    framework, package = "lightning.pytorch", "lightning"
    plumbing = ("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities")

    def training_call(self, model: Any, args: Any, kwargs: Any) -> Callable[..., Any] | None:
        if not is_instance(model, self.framework, "LightningModule"):
            return None
        # With no trainer, it may as well be called as any module is.
        if (
            model._trainer is None
            and _takes(model.forward, args, kwargs)
            and not _takes(model.training_step, args, kwargs)
        ):
            return None
        # A wrapper that is calling it now has sent `forward` to the step, and no loop is there to take a metric.
        if getattr(vars(model).get("forward"), "__module__", "").startswith(self.framework):
            del vars(model)["forward"]
        vars(model)["log"] = lambda *args, **kwargs: None
        return model.training_step

    def attach(self, job: Job) -> None:
        job.when_imported(f"{self.framework}.trainer.call", functools.partial(_observe_steps, job))


class PytorchLightning(Lightning):
    framework, package = "pytorch_lightning", "pytorch-lightning"


class Fabric(Adapter):
    framework, package = "lightning.fabric.wrappers", "lightning"

    def wrapped(self, module: Any) -> Any:
        is_wrapper = isinstance(module, sys.modules[self.framework]._FabricModule)
        return module._forward_module if is_wrapper else None


def _takes(method: Any, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _called_directly(trainer: Any, method: str) -> Any:
    """Return the module if no hook will see this call. A wrapper such as DDP reaches the method through `forward`."""
    module = trainer.lightning_module
    return module if method in _STEP_METHODS and trainer.strategy.model is module else None


def _observe_steps(job: Job, calls: Any) -> None:
    def before(trainer: Any, method: str, /, *args: Any, **kwargs: Any) -> None:
        if method == "training_step":
            # Not `global_step`, which counts each of several optimizers.
            job.step_is(trainer.fit_loop.epoch_loop._batches_that_stepped)
        if (module := _called_directly(trainer, method)) is not None:
            job.model_called(module, args, kwargs)

    def after(output: Any, trainer: Any, method: str, /, *args: Any, **kwargs: Any) -> None:
        if (module := _called_directly(trainer, method)) is not None:
            job.model_returned(module, output)

    job.observe(calls, "_call_strategy_hook", before, after, functools.partial(after, None))
