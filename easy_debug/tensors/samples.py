"""A few elements of a weight, gradient or moment, at positions that only the shape of the whole decides."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from easy_debug.schema.layouts import FlatShard, Layout, MeshShard
from easy_debug.schema.leaf import Leaf
from easy_debug.tensors import dtypes, fingerprint
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.shards import Region, shard_region

COUNT = 256


class Positions(NamedTuple):
    """The samples that one rank holds, as positions in flattened tensors."""

    in_whole: np.ndarray
    in_shard: np.ndarray


def _of_whole(size: int) -> np.ndarray:
    """One in each of 256 equal stretches, so that none repeats and each shard has its share."""
    if size <= COUNT:
        return np.arange(size)
    borders = np.array([size * number // COUNT for number in range(COUNT + 1)], np.uint64)
    return (borders[:-1] + fingerprint.mix(np.arange(COUNT), fingerprint.SAMPLE_SALT) % np.diff(borders)).astype(
        np.int64
    )


def _within(region: Region, whole: tuple[int, ...]) -> Positions:
    chosen = _of_whole(math.prod(whole))
    if not whole or not len(chosen):
        return Positions(chosen, chosen)
    local, is_held = np.zeros_like(chosen), np.ones(len(chosen), bool)
    for index, held, size in zip(np.unravel_index(chosen, whole), region, whole):
        place = np.full(size, -1)
        place[fingerprint.as_array(held)] = np.arange(len(held))
        is_held &= place[index] >= 0
        local = local * len(held) + place[index]
    return Positions(chosen[is_held], local[is_held])


@functools.lru_cache(maxsize=4096)
def positions(shape: tuple[int, ...], layout: Layout | None) -> Positions:
    if isinstance(layout, MeshShard) and layout.coordinate is not None:
        return _within(shard_region(layout), layout.shape)
    if isinstance(layout, FlatShard):
        in_whole, unflattened = positions(layout.shape, layout.within)
        is_held = (unflattened >= layout.offset) & (unflattened < layout.offset + math.prod(shape))
        return Positions(in_whole[is_held], unflattened[is_held] - layout.offset)
    chosen = _of_whole(math.prod(shape))
    return Positions(chosen, chosen)


def whole_shape(leaf: Leaf) -> tuple[int, ...]:
    return leaf.layout.whole_shape if isinstance(leaf.layout, (MeshShard, FlatShard)) else leaf.shape


def _code(leaf: Leaf) -> str:
    return "<f8" if leaf.dtype == "float64" else "<f4"


def can_sample(leaf: Leaf) -> bool:
    shape = leaf.tensor_shape
    return shape is not None and 0 not in shape and leaf.dtype in dtypes.REAL_FLOATS


def encode(leaf: Leaf, values: np.ndarray) -> str:
    return fingerprint.encode_numbers(values, _code(leaf))


def take(leaf: Leaf, dense: Dense) -> str:
    where = positions(leaf.shape, leaf.layout).in_shard
    # `take` is quicker, but would first copy a strided array.
    raw = dense.raw.take(where) if dense.raw.flags.c_contiguous else dense.raw.flat[where]
    return encode(leaf, dtypes.decode(raw, dense.dtype))


def values(leaves: Sequence[Leaf]) -> np.ndarray:
    """Return the samples of several leaves, one after another."""
    if len({leaf.dtype == "float64" for leaf in leaves}) > 1:
        return np.concatenate([decode(leaf)[1] for leaf in leaves])
    code = _code(leaves[0])
    size = np.dtype(code).itemsize
    parts = [
        fingerprint.checked_bytes(leaf.samples, size * len(positions(leaf.shape, leaf.layout).in_whole))
        for leaf in leaves
    ]
    return np.frombuffer(b"".join(parts), code).astype(np.float64)


def decode(leaf: Leaf) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions in the flattened whole, and the values there."""
    where = positions(leaf.shape, leaf.layout).in_whole
    return where, fingerprint.decode_numbers(leaf.samples, _code(leaf), len(where))
