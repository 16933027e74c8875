"""Notices that all tensors are empty, as ZeRO-3's weights are outside a pass. Their agreement shows nothing."""

from __future__ import annotations

from collections.abc import Iterable

from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.schema.leaf import Leaf


class Emptiness:
    def __init__(self) -> None:
        self.has_values = self._has_empty = False

    def take(self, leaves: Iterable[Leaf]) -> None:
        for leaf in leaves:
            if leaf.is_tensor and leaf.size:
                self.has_values = True
                return
            self._has_empty |= leaf.is_tensor

    def report(self, outcome: Outcome) -> None:
        if self._has_empty and not self.has_values:
            outcome.cannot_judge(
                "every tensor is empty. If these are a sharded model's weights, gather them first."
            )
