"""Brings results from the device to the host, and waits for nothing but the streams that made them."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from easy_debug.base.errors import EasyDebugError
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved

# In seconds.
PAUSE, _LONGEST_SILENCE = 0.002, 10.0


class Patience:
    """After the job has failed, its device may never answer."""

    def __init__(self) -> None:
        self.is_limited = False
        self._waited = 0.0

    def spend(self) -> None:
        """Count one pause. Raise once there have been too many."""
        self._waited = self._waited + PAUSE if self.is_limited else 0.0
        if self._waited > _LONGEST_SILENCE:
            raise EasyDebugError("the device did not answer after the job had failed")


class Pending:
    """Work that was launched on a stream."""

    def __init__(self, like: Any):
        self.stream = accelerator.stream_of(like)
        # Small tensors that the work fills.
        self.results: list[Any] = []

    def finish(self, arrays: list[np.ndarray]) -> None:
        """Take the results' elements, each flat."""


class Transfer:
    """Starts when it is made, with one copy for each stream and dtype."""

    def __init__(self, pendings: Sequence[Pending]):
        self._pendings, self._counts = pendings, [len(pending.results) for pending in pendings]
        # Each copy, with the number and the size of each result in it.
        self._copies: list[tuple[Any, list[tuple[int, int]]]] = []
        if pendings:
            self._start()
        streams = {pending.stream for pending in pendings} - {None}
        self._markers = [accelerator.mark(stream) for stream in streams]

    @unobserved
    def _start(self) -> None:
        torch, batches = sys.modules["torch"], {}  # type: ignore[var-annotated]
        results = [(pending.stream, result) for pending in self._pendings for result in pending.results]
        for number, (stream, result) in enumerate(results):
            batches.setdefault((stream, result.device, result.dtype, not result.dim()), []).append(number)
        for (stream, _, dtype, are_numbers), numbers in batches.items():
            tensors = [results[number][1] for number in numbers]
            with accelerator.on_stream(stream):
                joined = torch.stack(tensors) if are_numbers else torch.cat([each.view(-1) for each in tensors])
                host = accelerator.start_copy_to_host(joined.float() if dtype is torch.bfloat16 else joined)
            self._copies.append((host, [(number, each.numel()) for number, each in zip(numbers, tensors)]))
        for pending in self._pendings:
            pending.results = []

    def has_arrived(self) -> bool:
        return all(marker.query() for marker in self._markers)

    def receive(self, patience: Patience | None = None) -> bool:
        """Wait, and finish."""
        while patience and patience.is_limited and not self.has_arrived():
            patience.spend()
            time.sleep(PAUSE)
        for marker in self._markers:
            marker.synchronize()
        return self.finish()

    @unobserved
    def _arrays(self) -> dict[int, np.ndarray]:
        arrays = {}
        while self._copies:
            (host, sizes), start = self._copies.pop(), 0
            flat = host.numpy().copy()
            for number, size in sizes:
                arrays[number], start = flat[start : start + size], start + size
        return arrays

    def finish(self) -> bool:
        """Call it once all has arrived."""
        arrays, start = self._arrays() if self._copies else {}, 0
        for pending, count in zip(self._pendings, self._counts):
            pending.finish([arrays[number] for number in range(start, start + count)])
            start += count
        return True
