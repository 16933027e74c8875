"""Makes a model compute plainly: once, uncompiled, and in the dtype of its weights."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import checkpoint

from easy_debug.capture.runtime.patches import Patch

# What `checkpoint(use_reentrant=False)` runs up to its function, and then to its end. Torch 2.14 calls the first.
NON_REENTRANT = next(
    name
    for name in ("_checkpoint_without_reentrant_generator_impl", "_checkpoint_without_reentrant_generator")
    if hasattr(checkpoint, name)
)


def _call_directly(original: Any, function: Callable[..., Any], preserve_generators: bool, *args: Any) -> Any:
    return function(*args)


def _do_nothing_around(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    yield


def _keep_off(original: Callable[..., Any], *args: Any) -> None:
    original(*args[:-1], False)


@contextlib.contextmanager
def eager(allows_autocast: bool) -> Iterator[None]:
    """A recomputation would not be handed the job's values, so there is no checkpointing."""
    patches = [
        Patch(checkpoint.CheckpointFunction, "apply", _call_directly),
        Patch(checkpoint, NON_REENTRANT, _do_nothing_around),
    ]
    if not allows_autocast:
        patches.append(Patch(torch, "set_autocast_enabled", _keep_off))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.callback(patch.undo)
        if dynamo := sys.modules.get("torch._dynamo"):
            stack.enter_context(dynamo.config.patch(disable=True))
            if hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
