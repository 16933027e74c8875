"""Tells a file of a model's outputs, in which each fed the next, from a checkpoint, whose tensors nothing fed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense


def are_outputs(values: Iterable[Any]) -> bool:
    """The outputs of one batch all begin with its size, and most have two more dims. No model's weights look so."""
    shapes = [
        value.shape for value in values if isinstance(value, Dense) and value.shape and dtypes.noise(value.dtype)
    ]
    if len(shapes) < 2:
        return [len(shape) for shape in shapes] == [3]
    # A table of positions is broadcast over the batch.
    batch_sizes = {shape[0] for shape in shapes} - {1}
    deep = sum(len(shape) > 2 for shape in shapes)
    return len(batch_sizes) < 2 and min(map(len, shapes)) > 1 and 2 * deep > len(shapes)
