"""Makes one value of the shards and replicas that several files hold."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from easy_debug.base.errors import EasyDebugError
from easy_debug.store.formats.buffers import MAP_FROM, array_in, scratch
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense, blocks
from easy_debug.tensors.digest import digest
from easy_debug.tensors.shards import Region
from easy_debug.tensors.trees import Disputed, flatten, normalise

_ALIGNMENT = 64


class Piece(NamedTuple):
    file: str
    dense: Dense
    region: Region

    @classmethod
    def at(cls, file: str, dense: Dense, offset: Sequence[int]) -> Piece:
        ranges = (range(start, start + size) for start, size in zip(offset, dense.shape, strict=True))
        return cls(file, dense, tuple(ranges))

    @property
    def place(self) -> Hashable:
        """What is equal between replicas."""
        return tuple(along if isinstance(along, range) else along.tobytes() for along in self.region)


def _signature(value: Any) -> list[Any]:
    leaves = flatten(normalise(value)).items()
    return [(path, (x.dtype, x.shape, digest(x)) if isinstance(x, Dense) else repr(x)) for path, x in leaves]


def agreed(replicas: Sequence[tuple[str, Any]]) -> Any:
    """Take each file's copy of one value."""
    first_file, first = replicas[0]
    signature = _signature(first) if len(replicas) > 1 else None
    for file, value in replicas:
        if isinstance(value, Disputed):
            return value
        if value is not first and _signature(value) != signature:
            return Disputed((first_file, file), (first, value))
    return first


def _tiles_exactly(shape: Sequence[int], regions: list[Region]) -> bool:
    """Whether each element lies in just one region. The positions along a dim are counted in runs that no region cuts."""
    runs = []
    for dim, size in enumerate(shape):
        edges = {0, size}
        for along in (region[dim] for region in regions):
            edges.update((along.start, along.stop) if isinstance(along, range) else (*along, *(along + 1)))
        if min(edges) < 0 or max(edges) > size:
            return False
        runs.append(np.array(sorted(edges)[:-1], np.int64))
    counts = np.zeros([len(starts) for starts in runs], np.int32)
    for region in regions:
        inside = (
            (along.start <= starts) & (starts < along.stop) if isinstance(along, range) else np.isin(starts, along)
            for along, starts in zip(region, runs)
        )
        counts[np.ix_(*inside)] += 1
    return bool((counts == 1).all())


def _index(region: Region) -> Any:
    if all(isinstance(along, range) for along in region):
        return tuple(slice(along[0], along[-1] + 1) for along in region)
    return np.ix_(*region)


class Joiner:
    """Owns the memory of one checkpoint's joined tensors, which is on disk once it is large."""

    def __init__(self) -> None:
        self._space: Any = b""
        self._used = self._total = 0
        # Tied weights stay one tensor. The pieces are kept so that their memory is not used again.
        self._joined: dict[Hashable, tuple[Dense, list[Piece]]] = {}

    def join(self, name: str, shape: Sequence[int], pieces: Sequence[Piece]) -> Dense | Disputed:
        by_place: dict[Hashable, list[Piece]] = {}
        for piece in [piece for piece in pieces if piece.dense.size] or pieces[:1]:
            by_place.setdefault(piece.place, []).append(piece)
        firsts = [replicas[0] for replicas in by_place.values()]
        is_alike = len({(piece.dense.dtype, len(piece.region)) for piece in firsts}) == 1
        if not (is_alike and _tiles_exactly(shape, [piece.region for piece in firsts])):
            raise EasyDebugError(f"its shards do not cover {name}. Give the files of all ranks of one checkpoint.")
        whole = self._whole(shape, firsts)
        for first, *others in by_place.values():
            odd = agreed([(piece.file, piece.dense) for piece in (first, *others)])
            if isinstance(odd, Disputed):
                other = first._replace(dense=odd.versions[1])
                if other.dense.dtype != first.dense.dtype:
                    return odd
                changed = self._whole(shape, [other if piece is first else piece for piece in firsts])
                return Disputed(odd.files, (whole, changed))
        return whole

    def _whole(self, shape: Sequence[int], pieces: list[Piece]) -> Dense:
        first = pieces[0].dense
        if first.shape == tuple(shape):
            first.layout = None
            return first
        key = tuple((piece.place, piece.dense.memory) for piece in pieces)
        if key not in self._joined:
            whole = self._allocate(shape, first.dtype)
            for _, dense, region in pieces:
                for box in blocks(dense.shape, 1 << 22):
                    whole.raw[_index(tuple(along[cut] for along, cut in zip(region, box)))] = dense.raw_block(box)
                    whole.release()
                dense.release()
            self._joined[key] = whole, pieces
        return self._joined[key][0]

    def _allocate(self, shape: Sequence[int], dtype: str) -> Dense:
        size = -(-math.prod(shape) * dtypes.RAW[dtype].itemsize // _ALIGNMENT) * _ALIGNMENT
        if self._used + size > len(self._space):
            # Each map holds a file descriptor, so they grow with the checkpoint.
            self._space, self._used = scratch(max(size, self._total // 4, MAP_FROM)), 0
        whole = array_in(self._space, self._used, dtypes.RAW[dtype], shape, dtype)
        whole.is_tensor = True
        self._used += size
        self._total += size
        return whole
