"""Makes one recorded call again on the reference."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from easy_debug.analysis.resharding.recipes import Recipe
from easy_debug.base.errors import EasyDebugError, describe
from easy_debug.replay import values
from easy_debug.replay.lockstep import arguments
from easy_debug.replay.lockstep.backward import Backward
from easy_debug.replay.lockstep.context import PassContext, Setup
from easy_debug.replay.lockstep.forward import Forward, Frame
from easy_debug.replay.lockstep.operations import TrainsInside
from easy_debug.replay.recorded import joining
from easy_debug.replay.recorded.passes import Boundary
from easy_debug.replay.referee import Doubt
from easy_debug.replay.reference.eager import eager
from easy_debug.replay.reference.model import Reference


class NotReplayed(Exception):
    """`has_begun` says that part of the call was judged, so that its parts must not be replayed by themselves."""

    def __init__(self, doubt: Doubt, has_begun: bool = False):
        self.doubt, self.has_begun = doubt, has_begun


def inputs_of(entry: Boundary, dtype: torch.dtype | None, device: torch.device) -> dict[str, Tensor]:
    tensors = {}
    for leaf in entry.record.leaves:
        wholes = list(map(Recipe.build_plainly, joining.ways_of_call(entry.records, leaf.path)[:1]))
        if not wholes or wholes[0].variants > 1:
            raise NotReplayed(
                Doubt("the ranks that share this call were given different parts of its input", True), True
            )
        recorded = values.dtype_of(wholes[0])
        tensors[leaf.path] = values.loaded(
            wholes[0], dtype if dtype and recorded.is_floating_point else recorded, device
        )
    return tensors


class _Hooks:
    """The call that is replayed has been through its module's own pre-hooks, and is ended by hand."""

    def __init__(self, forward: Forward, skipped: Frame | None):
        self._forward, self._skipped, self._depth = forward, skipped, 0

    def before(self, name: str, module: Module, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._skipped and self._depth == 1:
            return self._skipped.args, self._skipped.kwargs
        return self._forward.enter(name, module, args, kwargs)

    def after(self, name: str, module: Module, args: Any, output: Any) -> Any:
        is_outermost = self._skipped is not None and len(self._forward.frames) == 1
        return None if is_outermost else self._forward.leave(name, output)


def _call(context: PassContext, reference: Reference, setup: Setup, forward: Forward) -> None:
    recorded, name = context.recorded, context.recorded.entry.name
    if name not in reference.modules:
        raise NotReplayed(Doubt("the reference has no such module", rules_out_pass=True))
    args, kwargs = arguments.rebuilt(
        recorded.entry.record, inputs_of(recorded.entry, setup.dtype, reference.device), reference.device
    )
    module, method = reference.modules[name], reference.method_of(name, args, kwargs)
    if method and not recorded.builds_graph:
        raise NotReplayed(Doubt("its own code in an evaluation, which may log or save"))
    forward.begin(module, args, kwargs)
    hooks = _Hooks(forward, None if method else forward.frames[0])
    with contextlib.ExitStack() as stack:
        for own_name, each in reference.modules.items():
            if forward.is_recorded(own_name):
                before, after = (functools.partial(hook, own_name) for hook in (hooks.before, hooks.after))
                stack.enter_context(each.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(each.register_forward_hook(after))
            elif (
                own_name in context.step.called and not recorded.builds_graph
            ):  # As adapters that are switched off.
                stack.enter_context(each.register_forward_pre_hook(lambda *_: forward.note_left_out()))
        if setup.allows_autocast and recorded.autocast:
            stack.enter_context(torch.autocast(reference.device.type, getattr(torch, recorded.autocast)))
        stack.enter_context(torch.set_grad_enabled(recorded.builds_graph))
        with forward.operations:
            output = (method or module)(*args, **kwargs)
        forward.leave(name, output)


def replay(context: PassContext, reference: Reference, setup: Setup) -> None:
    """The parameters' gradients add up over the passes."""
    backward = Backward(context)
    forward = Forward(context, reference, backward, setup)
    try:
        with eager(setup.allows_autocast):
            _call(context, reference, setup, forward)
            if setup.goes_back and not context.step.is_skipped:
                backward.run()
    except (EasyDebugError, NotReplayed):
        raise
    except arguments.Unrecorded as lack:
        raise NotReplayed(Doubt(f"its own code, as it is given {lack}, which a run does not hold")) from None
    except TrainsInside:
        raise NotReplayed(Doubt("its own code, which makes the backward pass too")) from None
    except Exception as error:
        if forward.has_compared and os.environ.get("EASY_DEBUG_TRACEBACK"):
            raise
        reason = f"the reference failed on the job's arguments ({describe(error)})"
        raise NotReplayed(Doubt(reason, rules_out_pass=True), forward.has_compared) from error
    finally:
        backward.close()
