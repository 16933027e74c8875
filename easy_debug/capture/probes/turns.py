"""Level auto: which of a model's tensors are looked at closely in a step."""

from __future__ import annotations

import functools
import zlib

# Each is visited for two updates in a row, since some laws hold a step to the one before it.
_STAY, _LONGEST_ROUND = 2, 16
# A small model has a shorter round, so that about so many parameters begin their visit at each update.
_ARRIVALS = 3


@functools.lru_cache(maxsize=1 << 16)
def _slot(name: str) -> int:
    """By its name, so that ranks which hold different parts of a model agree."""
    return zlib.crc32(name.encode(errors="replace")) >> 8


class Turns:
    def __init__(self) -> None:
        self._turn, self._round = 0, _LONGEST_ROUND

    def fit(self, parameters: int) -> None:
        self._round = min(max(1 << (parameters // _ARRIVALS).bit_length() >> 1, _STAY), _LONGEST_ROUND)

    @property
    def begins_round(self) -> bool:
        return not self._turn % _LONGEST_ROUND

    def advance(self) -> None:
        self._turn += 1

    def visits(self, name: str) -> bool:
        return (self._turn - _slot(name)) % self._round < _STAY
