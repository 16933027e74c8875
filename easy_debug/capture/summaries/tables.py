"""The signs, multipliers and positions that kernels need, made on their device and kept within a bound."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence

import torch

from easy_debug.device import accelerator
from easy_debug.tensors.fingerprint import WIDTH
from easy_debug.tensors.shards import Region

# The positions in one table of signs. Those of a dim that needs more than a few tables are not kept.
LENGTH = 1 << 18
_MOST_KEPT_OF_A_DIM, _MOST_BYTES = 2, 64 << 20
PATTERNS = 1 << WIDTH


class _Kept:
    """The tables that were used last."""

    def __init__(self) -> None:
        self._tables: OrderedDict[Hashable, torch.Tensor] = OrderedDict()
        self._bytes = 0

    def get(self, key: Hashable, like: torch.Tensor, make: Callable[[], torch.Tensor]) -> torch.Tensor:
        # Streams are not ordered, so a table is read only on the one that made it.
        key = key, like.device, accelerator.stream_of(like)
        table = self._tables.pop(key, None)
        if table is None:
            table = make()
            self._bytes += table.nbytes
            while self._bytes > _MOST_BYTES and self._tables:
                self._bytes -= self._tables.popitem(last=False)[1].nbytes
        self._tables[key] = table
        return table

    def clear(self) -> None:
        self._tables, self._bytes = OrderedDict(), 0


kept = _Kept()


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _mix(positions: torch.Tensor, salt: int) -> torch.Tensor:
    """`fingerprint.mix` in int64, in the memory of the positions."""

    def fold(z: torch.Tensor, bits: int) -> torch.Tensor:
        return z.bitwise_xor_((z >> bits).bitwise_and_((1 << (64 - bits)) - 1))

    z = fold(positions.add_(_signed(salt + 0x9E3779B97F4A7C15)), 30).mul_(_signed(0xBF58476D1CE4E5B9))
    return fold(fold(z, 27).mul_(_signed(0x94D049BB133111EB)), 31)


def multipliers(count: int, salt: int, like: torch.Tensor) -> torch.Tensor:
    size = 1 << (count - 1).bit_length()
    return kept.get((size, salt), like, lambda: _mix(torch.arange(size, device=like.device), salt) | 1)[:count]


def _is_whole(region: Region, shape: Sequence[int]) -> bool:
    return all(isinstance(along, range) and len(along) == size for along, size in zip(region, shape))


def patterns(region: Region, shape: Sequence[int], cut: range, salt: int, like: torch.Tensor) -> torch.Tensor:
    """Return the 16 bits of sign for a stretch of the flattened positions that `region` picks of `shape`."""
    rest = positions = torch.arange(cut.start, cut.stop, device=like.device)
    if not _is_whole(region, shape):
        positions, stride = torch.zeros_like(rest), 1
        for along, size in zip(region[::-1], shape[::-1]):
            inner, rest = rest % len(along), rest // len(along)
            if isinstance(along, range):
                positions.add_(inner.add_(along.start), alpha=stride)
            else:
                positions.add_(accelerator.upload(along, like.device)[inner], alpha=stride)
            stride *= size
    return _mix(positions, salt).bitwise_and_(PATTERNS - 1)


def signs_of(bits: torch.Tensor, width: int, dtype: torch.dtype) -> torch.Tensor:
    """Return 16 signs, a one and zeros for each pattern."""
    table = torch.zeros(len(bits), width, dtype=dtype, device=bits.device)
    shifts = torch.arange(WIDTH, dtype=torch.int32, device=bits.device)
    table[:, :WIDTH] = (bits.int()[:, None] >> shifts).bitwise_and_(1).mul_(-2).add_(1)
    table[:, WIDTH : WIDTH + 1].fill_(1)
    return table


def signs_of_all_patterns(like: torch.Tensor) -> torch.Tensor:
    def make() -> torch.Tensor:
        return signs_of(torch.arange(PATTERNS, device=like.device), WIDTH + 1, like.dtype)

    return kept.get(like.dtype, like, make)


def signs(
    region: Region, shape: Sequence[int], cut: range, salt: int, like: torch.Tensor, width: int = WIDTH + 1
) -> torch.Tensor:
    """Return the signs for a stretch of a region, in the dtype of `like`."""

    def make(region: Region, shape: Sequence[int], cut: range) -> torch.Tensor:
        return signs_of(patterns(region, shape, cut, salt, like), width, like.dtype)

    total = math.prod(map(len, region))
    if total > _MOST_KEPT_OF_A_DIM * LENGTH:
        return make(region, shape, cut)
    # One table serves all stretches that lie in it, and all whole dims up to a power of two.
    start = cut.start - cut.start % LENGTH
    if _is_whole(region, shape):
        region, shape, total = (), (), start + (1 << (min(total - start, LENGTH) - 1).bit_length())
    held = range(start, max(min(total, start + LENGTH), cut.stop))
    place = tuple([along if isinstance(along, range) else along.tobytes() for along in region])
    table = kept.get((place, tuple(shape), held, salt, like.dtype, width), like, lambda: make(region, shape, held))
    return table if len(table) == len(cut) else table[cut.start - start : cut.stop - start]
