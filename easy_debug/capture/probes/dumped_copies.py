"""What a dumped value without a graph is a copy of: a weight, a gradient, or a value in a half dtype."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from easy_debug.capture.probes.live_tensors import Range, live, range_of, readable
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.schema.leaf import Use
from easy_debug.schema.record import Record
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense

# Looking for equal values reads every weight of that shape, so it is done in so many steps only.
_STEPS_WITH_READING = 4
_MOST_REMEMBERED, _GLIMPSE = 20_000, 4096
# A plain tensor, or an array.
Numbers = Any


class Copy(NamedTuple):
    use: Use | None = None
    arithmetic: str | None = None
    has_kink: bool = False


def _numbers(value: Any) -> Numbers | None:
    """Return None for what holds no floats."""
    if type(value) is float:
        return np.array(value)
    if isinstance(value, Dense):
        return value.raw if value.raw.dtype.kind == "f" and value.size else None
    return readable(value) if isinstance(value, torch.Tensor) else None


def _range(numbers: Numbers) -> Range:
    return range_of(numbers) if isinstance(numbers, torch.Tensor) else (float(numbers.min()), float(numbers.max()))


@unobserved
def _glimpse(numbers: Numbers) -> np.ndarray:
    if isinstance(numbers, np.ndarray):
        return numbers.flat[:: numbers.size // _GLIMPSE + 1]
    accelerator.refuse_during_capture(numbers)
    where = torch.arange(0, numbers.numel(), numbers.numel() // _GLIMPSE + 1, device=numbers.device)
    return numbers.detach().take(where).cpu().double().numpy()


class Copies:
    """Of one run."""

    def __init__(self) -> None:
        live.begin_run()
        # What each leaf has turned out to be. None for one that is neither a copy nor widened.
        self._uses: dict[Hashable, Use | None] = {}
        self._searched: set[str | None] = set()
        self._steps_read: set[int] = set()

    def of(self, record: Record, values: dict[str, Any]) -> dict[str, Copy]:
        if len(self._uses) + len(self._searched) > _MOST_REMEMBERED:
            self._uses, self._searched = {}, set()
        paths = [path for path in values if self._uses.get((record.name, path), True) is not None]
        return self._of_unsettled(record, {path: values[path] for path in paths}) if paths else {}

    def _of_unsettled(self, record: Record, values: dict[str, Any]) -> dict[str, Copy]:
        held = functools.cache(live.by_shape)
        copies: dict[str, Copy] = {}
        for path, value in values.items():
            key = record.name, path
            if (numbers := _numbers(value)) is None:
                continue
            use = self._uses.get(key)
            if use is None and numbers.ndim:
                if live.is_stale:
                    live.search()
                use = self._use(record, numbers, held().get(tuple(numbers.shape), []))
            if copy := self._copy(record, key, numbers, use):
                copies[path] = copy
        return copies

    def _use(self, record: Record, numbers: Numbers, alike: list[tuple[Use, torch.Tensor]]) -> Use | None:
        for use, tensor in alike if isinstance(numbers, torch.Tensor) else ():
            if tensor.device == numbers.device and tensor.data_ptr() == numbers.data_ptr():
                return use
        if not alike or len(self._steps_read | {record.step}) > _STEPS_WITH_READING:
            return None
        self._steps_read.add(record.step)
        low, high = values = _range(numbers)
        return (
            next((use for use, tensor in alike if live.range_of(tensor) == values), None) if low < high else None
        )

    def _search_for(self, record: Record) -> None:
        """The graph of the job's loss is alive at some of its lines only."""
        if record.source not in self._searched:
            self._searched.add(record.source)
            live.search()

    def _copy(self, record: Record, key: Hashable, numbers: Numbers, use: Use | None) -> Copy | None:
        if use is not None:
            self._uses[key] = use
            self._search_for(record)
            return Copy(use, live.training.arithmetic, live.training.has_kink and use is Use.GRADIENT)
        glimpse = _glimpse(numbers)
        if numbers.itemsize > 2 and (half := dtypes.narrowest_half(glimpse)):
            # The numbers alone would only be a guess.
            self._search_for(record)
            return Copy(None, half) if live.computes_in(half) else None
        # A constant may be anything, and one number too round to tell.
        if glimpse.min() < glimpse.max():
            self._uses[key] = None
        return None
