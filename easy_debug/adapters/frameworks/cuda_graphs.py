"""`make_graphed_callables`, which puts the replay of a CUDA graph in the place of a module's `forward`."""

from __future__ import annotations

from typing import Any

from easy_debug.adapters.interface import Adapter, Job

_PACKAGE, _FUNCTION = "torch.cuda", "make_graphed_callables"


def is_graphed(module: Any) -> bool:
    forward = vars(module).get("forward")
    return forward is not None and getattr(forward, "__qualname__", "").startswith(f"{_FUNCTION}.")


class CudaGraphs(Adapter):
    framework = "torch"

    def hides_inside(self, module: Any) -> bool:
        return is_graphed(module)

    def attach(self, job: Job) -> None:
        # It refuses a module that has hooks. Scripts call it by either name.
        for module in (_PACKAGE, f"{_PACKAGE}.graphs"):
            job.hide_during(module, _FUNCTION)
