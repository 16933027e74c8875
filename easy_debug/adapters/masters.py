"""Pairs the master weights that a script keeps for its optimizer with the parameters that they stand for."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from easy_debug.adapters.registry import local_part
from easy_debug.device.isolation import unobserved

# So many leading elements tell two weights apart, unless they are constants.
_HEAD = 16


class Pairing(NamedTuple):
    """Both are positions in the lists that were given."""

    master: int
    parameter: int
    # Of a flat master, the elements that are this parameter's.
    cut: slice | None = None


@unobserved
def _elements(tensor: Tensor, start: int, count: int, dtype: torch.dtype) -> tuple[float, ...]:
    return tuple(tensor.detach().reshape(-1)[start : start + count].to(dtype).tolist())


class _Matcher:
    def __init__(self, masters: Sequence[Tensor], parameters: Sequence[Tensor]):
        self._masters, self._parameters = masters, parameters
        # Those that are not yet paired, by their positions.
        self._free_masters = dict(enumerate(local_part(master)[0] for master in masters))
        self._free = dict(enumerate(local_part(parameter)[0] for parameter in parameters))
        self._heads = {number: _elements(free, 0, _HEAD, free.dtype) for number, free in self._free.items()}
        self.pairings: list[Pairing] = []

    def _take(self, pairings: list[Pairing]) -> None:
        self.pairings += pairings
        for master, parameter, _ in pairings:
            self._free_masters.pop(master, None)
            del self._free[parameter]

    def by_value(self) -> None:
        """Equal constants pair in their order, which an optimizer's groups keep."""
        waiting: dict[Hashable, list[int]] = {}
        for number, free in self._free.items():
            waiting.setdefault((free.shape, free.dtype, self._heads[number]), []).append(number)
        dtypes = dict.fromkeys(free.dtype for free in self._free.values())
        for number, master in list(self._free_masters.items()):
            keys = ((master.shape, dtype, _elements(master, 0, _HEAD, dtype)) for dtype in dtypes)
            if equal := next(filter(None, map(waiting.get, keys)), None):
                self._take([Pairing(number, equal.pop(0))])

    def by_shape(self) -> None:
        """For masters that have gone stale. It is safe only where the two sides have as many of a shape."""
        for shape in dict.fromkeys(master.shape for master in self._free_masters.values()):
            masters, parameters = (
                [number for number, free in side.items() if free.shape == shape]
                for side in (self._free_masters, self._free)
            )
            if len(masters) == len(parameters):
                self._take(list(map(Pairing, masters, parameters)))

    def _laid_flat(self, number: int, by_value: bool) -> list[Pairing]:
        master, start, pairings = self._free_masters[number], 0, []
        for candidate, free in self._free.items():
            head = self._heads[candidate]
            if not by_value or _elements(master, start, len(head), free.dtype) == head:
                pairings.append(Pairing(number, candidate, slice(start, start + free.numel())))
                start += free.numel()
        return pairings if start == master.numel() else []

    def as_flat(self) -> None:
        for number, master in list(self._free_masters.items()):
            if master.dim() == 1 and master is self._masters[number]:
                self._take(self._laid_flat(number, by_value=True) or self._laid_flat(number, by_value=False))

    def is_varied(self, pairing: Pairing) -> bool:
        return len(set(self._heads[pairing.parameter])) > 1

    def is_copy(self, pairing: Pairing) -> bool:
        """Whether it differs in kind from the parameter. Otherwise it may be that of a second model like the first."""
        master, parameter = self._masters[pairing.master], self._parameters[pairing.parameter]
        is_alike = (master.dtype, master.device, master.shape) == (
            parameter.dtype,
            parameter.device,
            parameter.shape,
        )
        return not (is_alike and isinstance(master, torch.nn.Parameter))


def pair(masters: Sequence[Tensor], parameters: Sequence[Tensor]) -> list[Pairing]:
    """Take what an optimizer holds outside all models, and the trainable parameters that no optimizer holds."""
    if not (masters and parameters):
        return []
    matcher = _Matcher(masters, parameters)
    matcher.by_value()
    is_proven = any(map(matcher.is_varied, matcher.pairings))
    matcher.as_flat()
    is_proven |= any(pairing.cut for pairing in matcher.pairings)
    matcher.by_shape()
    # A vector that is trained beside the model may well have the shape and the zeros of some bias.
    is_proven |= len(matcher.pairings) == len(parameters)
    return matcher.pairings if is_proven and any(map(matcher.is_copy, matcher.pairings)) else []
