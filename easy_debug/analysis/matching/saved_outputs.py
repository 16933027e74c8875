"""Tells a file of a model's outputs, in which each fed the next, from a checkpoint, whose tensors nothing fed."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense

_WIDEST_KERNEL = 7


def are_outputs(values: Iterable[Any]) -> bool:
    """The outputs of one batch all begin with its size, and most go on with its tokens or its images' pixels."""
    shapes = [
        value.shape for value in values if isinstance(value, Dense) and value.shape and dtypes.noise(value.dtype)
    ]
    # A table of positions is broadcast over the batch.
    if not shapes or min(map(len, shapes)) < 2 or len({shape[0] for shape in shapes} - {1}) > 1:
        return False
    tokens, images = [shape for shape in shapes if len(shape) == 3], [shape for shape in shapes if len(shape) > 3]
    if 2 * (len(tokens) + len(images)) <= len(shapes):
        return False
    if not tokens:
        return len(images) > 1 and any(shape[-1] > _WIDEST_KERNEL for shape in images)
    # Stacked experts begin alike too, but their second dim is a width, which others end in.
    lengths, widths = {shape[1] for shape in tokens}, {shape[-1] for shape in shapes if len(shape) < 4}
    return lengths.isdisjoint(widths) and len(lengths) == 1
