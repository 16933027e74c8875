"""How coarse the arithmetic behind a value was, where its dtype alone does not tell."""

from __future__ import annotations

import math

import numpy as np

from easy_debug.analysis.judging.ruling import Measurement
from easy_debug.analysis.resharding.assembly import Assembly, Whole
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import blocks
from easy_debug.tensors.difference import Difference

FLOAT32 = dtypes.noise("float32")
# For a float that was printed to a file, or computed in Python.
_PYTHON_FLOAT = 1e-7
# Fewer elements, or fewer different ones, may fit a half dtype by chance.
_ENOUGH_ELEMENTS, _ENOUGH_FRACTIONS = 32, 16
# Half precision explains no larger error.
_MOST_FROM_HALF = 0.2
_SIGNIFICANT_BITS = {"bfloat16": 8, "float16": 11}


def _is_bfloat16(value: float) -> bool:
    """Whether it has at most 8 significant bits, and more than a round number such as 1/64."""
    fraction = math.frexp(value)[0]
    return (fraction * 256).is_integer() and not (fraction * 4).is_integer()


def dtype_noise(whole: Assembly, difference: Difference, in_a_run: bool) -> float:
    dtype = whole.leaf.dtype
    if dtype not in ("float", "complex"):
        return dtypes.noise(dtype)
    # A Python float is usually a float32 that went through item().
    values = [float(text) for stored in whole.leaves() if dtype == "float" and (text := stored.leaf.value)]
    if in_a_run and all(map(_is_bfloat16, values)) and not all((16 * value).is_integer() for value in values):
        return dtypes.noise("bfloat16")
    with np.errstate(all="ignore"):
        fits_float32 = all(isinstance(x, float) and float(np.float32(x)) == x for x in difference.pair or ())
    return FLOAT32 if in_a_run or fits_float32 else _PYTHON_FLOAT


def _half_noise(whole: Whole) -> float:
    values = np.asarray(whole.read(next(blocks(whole.shape))), np.float32).ravel()
    values = values[np.isfinite(values)].astype(np.float64)
    fractions = np.frexp(values)[0]
    # Round numbers fit any dtype, and say nothing.
    if len(np.unique(fractions)) < _ENOUGH_FRACTIONS or not (values * 64 % 1).any():
        return 0.0
    fitting = (dtype for dtype, bits in _SIGNIFICANT_BITS.items() if not (fractions * 2**bits % 1).any())
    return dtypes.noise(next(fitting, None))


def widened_from(measured: Measurement) -> float:
    """Return the noise of the half dtype that a float32 side came from, as autocast's gradients do, or 0."""
    difference = measured.difference
    is_widespread = 2 * difference.unequal >= difference.size >= _ENOUGH_ELEMENTS
    if difference.is_estimate or not is_widespread or difference.error > _MOST_FROM_HALF:
        return 0.0
    noises = (
        _half_noise(whole) for side, whole in zip(measured.fit, measured.values()) if side.leaf.dtype == "float32"
    )
    return next(filter(None, noises), 0.0)
