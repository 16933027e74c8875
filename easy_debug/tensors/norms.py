"""The text of a `norms` record: one root mean square for each column."""

from __future__ import annotations

import numpy as np

from easy_debug.tensors import fingerprint

# What stands for a tensor that was not measured in the step.
ABSENT = -1.0


def encode(sizes: np.ndarray) -> str:
    with np.errstate(over="ignore"):
        return fingerprint.encode_numbers(sizes, "<f4")


def decode(text: str) -> np.ndarray:
    count = len(text.rstrip("=")) * 3 // 16 - 1
    return fingerprint.decode_numbers(text, "<f4", count)
