"""Fills in the facts that format version 1 did not record, from names and bit patterns. Later runs never come here."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence

from easy_debug.analysis.judging.facts import GRADIENTS, Facts, Nature, nature_of
from easy_debug.analysis.judging.ruling import Measurement
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.measuring.patterns import widened_from
from easy_debug.schema.roles import Role, StepPart
from easy_debug.store.runs.loose_files import LooseRecord
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import dtypes

_GRADIENT = re.compile("grad", re.IGNORECASE)
_WEIGHT = re.compile(r"(weight|bias)(_\w+)?$")
_KINKED = re.compile("ReLU|MaxPool")


def _is_old(stored: StoredRecord | None) -> bool:
    return stored is not None and stored.origin.header.version == 1 and not isinstance(stored.record, LooseRecord)


def _shows_kink(stored: StoredRecord) -> bool:
    is_clipped = any(leaf.stats.min == 0 and dtypes.noise(leaf.dtype) for leaf in stored.leaves)
    return is_clipped or bool(_KINKED.search(stored.record.owner_type))


class Version1:
    """Of one step."""

    def __init__(self, pairs: Sequence[Pair] = ()):
        self._pairs = pairs

    @functools.cached_property
    def _has_kinks(self) -> bool:
        forward = (pair.stored for pair in self._pairs if pair.role.traits.part is StepPart.FORWARD)
        return any(map(_shows_kink, filter(None, forward)))

    def nature_of(self, pair: Pair) -> Nature:
        told = nature_of(pair, pair.tasks[0].fits[0])
        if pair.role is Role.DUMP and (_is_old(pair.stored) or _is_old(pair.counterpart)):
            if _GRADIENT.search(pair.path):
                return Nature.PARAMETER_GRADIENT
            return Nature.WEIGHT if _WEIGHT.search(pair.path) else told
        return told

    def readings(self, pair: Pair, measured: Measurement, told: Facts) -> Iterator[Facts]:
        """Yield what else a value may be that does not pass as what it is known to be."""
        if not (_is_old(pair.stored) or _is_old(pair.counterpart)):
            return
        nature = self.nature_of(pair)
        facts = told._replace(nature=nature, is_kinked=nature in GRADIENTS and self._has_kinks)
        yield facts
        if pair.role is Role.DUMP and (noise := dtypes.noise(widened_from(measured.fit, measured.difference))):
            yield facts._replace(storage=max(told.storage, noise), arithmetic=max(told.arithmetic, noise))
