"""Hides our own torch calls from the job."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def unobserved(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Run a function out of sight of autograd, autocast, selective checkpointing and `watch_ops`."""

    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        native = sys.modules["torch"]._C
        # All four are written in C. A signal handler could raise inside a context manager written in Python,
        # and leave the job without gradients.
        with (
            native._DisableTorchDispatch(),
            native._DisableAutocast(),
            native.DisableTorchFunction(),
            native._AutoDispatchBelowAutograd(),
        ):
            return function(*args, **kwargs)

    return call
