"""torch.compile: its wrapper, and how our own code stays out of its graphs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from easy_debug.adapters.interface import Adapter, Job

Function = TypeVar("Function", bound=Callable[..., Any])
_GLOBAL_HOOKS = (
    "_global_forward_pre_hooks",
    "_global_forward_hooks",
    "_global_backward_pre_hooks",
    "_global_backward_hooks",
)
# The names of the classes of modules and optimizers whose hooks Dynamo has traced, and which so never run.
traced_classes: set[str] = set()


class Compile(Adapter):
    framework = "torch._dynamo"
    inner_attribute = "_orig_mod"

    def hides_inside(self, module: Any) -> bool:
        return self.inner_attribute in module._modules or getattr(module, "_compiled_call_impl", None) is not None

    def attach(self, job: Job) -> None:
        job.observe(
            sys.modules["torch._dynamo.convert_frame"], "_compile", lambda *_, **__: job.compiling_begins()
        )
        # A compiled module warns of global hooks, which ends a job that runs with warnings as errors.
        modules = sys.modules["torch"].nn.modules.module
        if hasattr(modules, "_has_any_global_hook"):
            job.override(modules, "_has_any_global_hook", functools.partial(_has_foreign_hook, modules, job))


def _has_foreign_hook(modules: Any, job: Job) -> bool:
    return any(not job.is_ours(hook) for table in _GLOBAL_HOOKS for hook in getattr(modules, table).values())


def run_while_tracing(function: Function) -> Function:
    """Make Dynamo call a function for real and take the result as a constant, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def note_traced(class_name: str) -> bool:
    traced_classes.add(class_name)
    return True


def keep_uncompiled(function: Callable[..., Any], with_callees: bool = True) -> None:
    """Let a function run as it is where a compiled region calls it outside any graph.

    Dynamo would compile it as a frame of its own, with warnings, and again up to its limit on recompiling.
    """
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "_FrameExecStrategy"):
        skip = frames._FrameAction.SKIP
        callees = skip if with_callees else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))


def custom_op(name: str) -> Callable[[Any], Any]:
    """Define an op that reads its tensors on the host, and so must stay out of Inductor's CUDA graphs."""
    torch = sys.modules["torch"]
    tags = {"tags": (torch.Tag.cudagraph_unsafe,)} if hasattr(torch.Tag, "cudagraph_unsafe") else {}
    return torch.library.custom_op(name, mutates_args=(), **tags)


def keep_in_order(op: Any) -> None:
    """Give a custom op an effect, so that no backend drops or moves it though it returns nothing."""
    if hasattr(op, "register_effect"):
        op.register_effect(sys.modules["torch"].library.EffectType.ORDERED)
    else:
        from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

        _register_effectful_op(op._opoverload, _EffectType.ORDERED)


def is_in_subgraph() -> bool:
    """Whether Dynamo is tracing the body of a checkpoint, a branch or an autograd function."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().output.current_tracer.parent is not None


def traced_line(skip_torch: bool = False) -> tuple[str, str, int]:
    """Return the function, file and line of the user's code that Dynamo is tracing now."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        frame = InstructionTranslator.current_tx().output.current_tx
        skipped = ("easy_debug", "torch") if skip_torch else ("easy_debug",)
        # In torch 2.4 the outermost frame has no such attribute.
        while getattr(frame, "parent", None) and frame.f_globals.get("__name__", "").partition(".")[0] in skipped:
            frame = frame.parent
        return frame.f_code.co_name, frame.f_code.co_filename, frame.lineno
    except AttributeError:
        return "compiled", "<compiled>", 0
