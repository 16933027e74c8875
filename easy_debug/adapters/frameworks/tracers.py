"""TorchScript, fx and torch.export, which call a model to turn it into a graph."""

from __future__ import annotations

import sys
from typing import Any

from easy_debug.adapters.interface import Adapter, Job, Pass


class Tracers(Adapter):
    framework = "torch"

    def hides_inside(self, module: Any) -> bool:
        return self.refuses_hooks(module)

    def refuses_hooks(self, module: Any) -> bool:
        return isinstance(module, sys.modules["torch"].jit.ScriptModule)

    def current_pass(self) -> Pass | None:
        torch = sys.modules["torch"]
        is_fake = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        is_tracing = is_fake or torch.jit.is_tracing() or _fx_is_tracing()
        return Pass(is_rehearsal=True) if is_tracing else None

    def attach(self, job: Job) -> None:
        # With any hook in place, even one that does nothing, a strict export takes another path and may fail.
        job.hide_during("torch.export._trace", "_export")


def _fx_is_tracing() -> bool:
    return getattr(sys.modules.get("torch.fx._symbolic_trace"), "CURRENT_PATCHER", None) is not None
