"""How much of a tensor a record keeps."""

from __future__ import annotations

from enum import Enum

from easy_debug.base.errors import EasyDebugError


class Level(str, Enum):
    TENSOR = "tensor"
    FINGERPRINT = "fingerprint"
    STATS = "stats"
    # What users ask for, and no record has: it picks one of the others for each.
    AUTO = "auto"


# So many first steps are whole at level auto.
WHOLE_STEPS = 2
LEVEL_NAMES = tuple(level.value for level in Level)


def parse_level(text: str) -> Level:
    if text not in LEVEL_NAMES:
        raise EasyDebugError(f"unknown level {text!r}; use one of {', '.join(LEVEL_NAMES)}")
    return Level(text)
