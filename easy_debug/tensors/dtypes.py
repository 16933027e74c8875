"""Torch's dtypes in NumPy, and how coarse each one is."""

from __future__ import annotations

import functools

import numpy as np

# Exponent bits, bias, and the codes that mean NaN.
_FLOAT8 = {
    "float8_e4m3fn": (4, 7, (0x7F, 0xFF)),
    "float8_e4m3fnuz": (4, 8, (0x80,)),
    "float8_e5m2": (5, 15, (0x7D, 0x7E, 0x7F, 0xFD, 0xFE, 0xFF)),
    "float8_e5m2fnuz": (5, 16, (0x80,)),
}
NATIVE = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_BYTES = (
    *_FLOAT8,
    *("float8_e8m0fnu", "float4_e2m1fn_x2", "bits8", "bits1x8", "bits2x4", "bits4x2"),
    *("quint8", "quint4x2", "quint2x4"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in range(1, 8)),
)
# How the elements of each torch dtype lie in memory.
RAW: dict[str, np.dtype] = {name: np.dtype(name) for name in NATIVE}
RAW |= dict.fromkeys(_BYTES, np.dtype("u1"))
RAW |= {"bfloat16": np.dtype("u2"), "bits16": np.dtype("u2"), "complex32": np.dtype("u4")}
RAW |= {"qint8": np.dtype("i1"), "qint32": np.dtype("i4")}

# The relative error that correct arithmetic leaves. Float32 and float64 sit far above their unit
# roundoff, because they also hold the long sums, which the narrow types leave to float32.
_NOISE = {
    "float64": 1e-12,
    "complex128": 1e-12,
    "float128": 1e-12,
    "complex256": 1e-12,
    "float32": 1e-5,
    "complex64": 1e-5,
    "tf32": 2.0**-10,
    "float16": 2.0**-10,
    "complex32": 2.0**-10,
    "bfloat16": 2.0**-8,
    "float8_e4m3fn": 2.0**-5,
    "float8_e4m3fnuz": 2.0**-5,
    "float8_e5m2": 2.0**-4,
    "float8_e5m2fnuz": 2.0**-4,
}
# Significant bits, and the exponent of the smallest number.
_GRIDS = {
    "float64": (53, -1074),
    "float32": (24, -149),
    "float16": (11, -24),
    "bfloat16": (8, -133),
    "float8_e4m3fn": (4, -9),
    "float8_e4m3fnuz": (4, -10),
    "float8_e5m2": (3, -16),
    "float8_e5m2fnuz": (3, -17),
}
_HALF_BITS = {dtype: _GRIDS[dtype][0] for dtype in ("bfloat16", "float16")}
REAL_FLOATS = frozenset(name for name in _NOISE if "float" in name)


def noise(dtype: str | None) -> float:
    """Return the rounding noise of a dtype; 0 for those that compare exactly."""
    return _NOISE.get(dtype or "", 0.0)


def rounding(dtype: str) -> tuple[float, float]:
    """Return the largest relative error of one rounding, and the spacing of the numbers nearest to zero."""
    bits, exponent = _GRIDS.get(dtype, _GRIDS["float64"])
    return 2.0**-bits, 2.0**exponent


def fits(values: float | np.ndarray, dtype: str | None) -> bool:
    """Whether numbers have no more significant bits than a half dtype keeps."""
    return dtype in _HALF_BITS and not np.any(np.ldexp(np.frexp(values)[0], _HALF_BITS[dtype]) % 1)


def narrowest_half(values: float | np.ndarray) -> str | None:
    """Return the half dtype that finite numbers fit. Round ones fit any dtype, and say nothing."""
    if not np.all(np.isfinite(values)) or not np.any(values % 0.0625):
        return None
    return next((dtype for dtype in _HALF_BITS if fits(values, dtype)), None)


@functools.cache
def _table(dtype: str) -> np.ndarray:
    codes = np.arange(256)
    if dtype == "float8_e8m0fnu":
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127.0)).astype(np.float32)
    exponent_bits, bias, nans = _FLOAT8[dtype]
    steps = 1 << (7 - exponent_bits)
    exponent, fraction = np.divmod(codes & 0x7F, steps)
    size = (fraction / steps + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    if dtype == "float8_e5m2":
        size[[0x7C, 0xFC]] = np.inf
    size[list(nans)] = np.nan
    return np.where(codes & 0x80, -size, size).astype(np.float32)


def decode(raw: np.ndarray, dtype: str) -> np.ndarray:
    """Return raw elements as numbers that NumPy computes with, without loss."""
    if not raw.dtype.isnative:
        raw = raw.astype(raw.dtype.newbyteorder("="))
    if dtype == "bfloat16":
        wide = raw.astype(np.uint32)
        wide <<= np.uint32(16)
        return wide.view(np.float32)
    if dtype == "float16":
        return raw.astype(np.float32)
    if dtype.startswith("float8"):
        return np.asarray(_table(dtype)[raw])
    if dtype == "complex32":
        halves = np.ascontiguousarray(raw).reshape(-1).view(np.float16)
        return halves.astype(np.float32).view(np.complex64).reshape(raw.shape)
    return raw


_NAMES = {np.dtype(name): name for name in NATIVE}


def numpy_name(dtype: np.dtype) -> str:
    return _NAMES.get(dtype) or str(dtype.newbyteorder("="))
