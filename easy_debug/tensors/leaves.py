"""Describes values as the leaves of a record, in NumPy alone."""

from __future__ import annotations

from typing import Any

from easy_debug.schema.leaf import Leaf
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest, digest_bytes
from easy_debug.tensors.statistics import statistics

_LONGEST_INLINE = 256
# Python refuses to print far longer integers in decimal.
_DECIMAL_BITS = 512


def tensor_leaf(path: str, dense: Dense) -> Leaf:
    """Return a leaf with the tensor's type, and nothing yet of its values."""
    return Leaf(path, dense.dtype, dense.shape, None, dense.device, dense.layout, not dense.is_tensor)


def scalar_leaf(path: str, value: Any) -> Leaf:
    if isinstance(value, str):
        text = value
    elif isinstance(value, bytes):
        text = value.hex()
    elif type(value) is int and value.bit_length() > _DECIMAL_BITS:
        text = hex(value)
    else:
        text = repr(value)
    if len(text) <= _LONGEST_INLINE:
        return Leaf(path, type(value).__name__, value=text)
    return Leaf(path, type(value).__name__, digest=digest_bytes([text.encode("utf-8", "surrogatepass")]))


def describe_leaf(path: str, value: Any) -> Leaf:
    """Return a leaf with statistics and a digest."""
    if not isinstance(value, Dense):
        return scalar_leaf(path, value)
    leaf = tensor_leaf(path, value)
    leaf.stats, leaf.digest = statistics(value), digest(value)
    return leaf
