"""The fingerprint of a tensor, as docs/format.md specifies it. This is the reference, in NumPy."""

from __future__ import annotations

import base64
import binascii
import functools
import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from easy_debug.base.errors import DamagedError
from easy_debug.schema.layouts import Layout
from easy_debug.schema.leaf import Leaf
from easy_debug.tensors.dense import Dense, blocks
from easy_debug.tensors.shards import Positions, Region, placed_parts

WIDTH = 16
ROW_SALT, COLUMN_SALT, WORD_SALT, LINE_SALT, SAMPLE_SALT = (number << 60 for number in range(1, 6))
# Words in a line of the exact digest.
LINE = 1024
DIGEST_PREFIX = "w"
SHAPE = (WIDTH + 1, WIDTH + 1)
_FULL_TEXT = len(base64.b64encode(bytes(4 * math.prod(SHAPE) + 4)))
# The CRC-32 of any bytes that are followed by their own.
_CRC_RESIDUE = 0x2144DF1C
Change = Callable[[np.ndarray], np.ndarray]


def mix(positions: Any, salt: int) -> np.ndarray:
    """Return SplitMix64's output for each position."""
    z = np.asarray(positions, dtype=np.uint64) + np.uint64((salt + 0x9E3779B97F4A7C15) % 2**64)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def as_array(positions: Positions) -> np.ndarray:
    return np.arange(positions.start, positions.stop) if isinstance(positions, range) else positions


def signs(positions: np.ndarray, salt: int) -> np.ndarray:
    """Return 16 signs and a one for each position."""
    low = mix(positions, salt).astype("<u2").view(np.uint8).reshape(-1, 2)
    return 1.0 - 2.0 * np.unpackbits(low, axis=1, count=WIDTH + 1, bitorder="little")


def rows_and_columns(region: Region, shape: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return where a box lies in the whole, seen as a matrix whose columns are the last dim."""
    rows = np.zeros(1, np.int64)
    for positions, size in zip(region[:-1], shape):
        rows = (rows[:, None] * size + as_array(positions)).ravel()
    return rows, as_array(region[-1]) if region else np.zeros(1, np.int64)


def sketch_part(dense: Dense, region: Region, shape: Sequence[int], change: Change = np.asarray) -> np.ndarray:
    """Return one box's share of the sketch. Its last row needs no positions of rows, and its last column none of columns."""
    total = np.zeros(SHAPE)
    for box in blocks(dense.shape):
        rows, columns = rows_and_columns(tuple(positions[cut] for positions, cut in zip(region, box)), shape)
        values = change(dense.read(box))
        values = values.real + values.imag * 0.625 if values.dtype.kind == "c" else values
        matrix = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0).reshape(len(rows), len(columns))
        total += signs(rows, ROW_SALT).T @ (matrix @ signs(columns, COLUMN_SALT))
    return total


def sketch(dense: Dense, layout: Layout | None, change: Change = np.asarray) -> np.ndarray:
    shape, parts = placed_parts(layout, dense.shape)
    total = np.zeros(SHAPE)
    for part in parts:
        total += sketch_part(dense.like(part.cut_from(dense.raw)), part.region, shape, change)
    return total


def encode_sketch(values: np.ndarray, norm: float | None) -> str:
    """Divided by the norm, so that float32 holds any tensor's, and followed by a CRC."""
    with np.errstate(all="ignore"):
        return encode_scaled(values / np.float64(norm or 1.0))


def encode_scaled(values: np.ndarray) -> str:
    return encode_numbers(values, "<f4")


def encode_numbers(values: np.ndarray, code: str) -> str:
    data = values.astype(code, copy=False).tobytes()
    return base64.b64encode(data + zlib.crc32(data).to_bytes(4, "little")).decode()


def checked_bytes(text: str | None, size: int) -> bytes:
    try:
        data = binascii.a2b_base64(text or "")
    except ValueError:
        data = b""
    if len(data) != size + 4 or zlib.crc32(data) != _CRC_RESIDUE:
        raise DamagedError("a fingerprint in the index fails its CRC")
    return data[:-4]


def decode_numbers(text: str | None, code: str, count: int) -> np.ndarray:
    return np.frombuffer(checked_bytes(text, np.dtype(code).itemsize * count), code).astype(np.float64)


def decode_scaled(text: str | None) -> np.ndarray:
    """The last column is NaN where it was not recorded, as in version 1."""
    if len(text or "") >= _FULL_TEXT:
        return decode_numbers(text, "<f4", math.prod(SHAPE)).reshape(SHAPE)
    values = np.full(SHAPE, np.nan)
    values[:, :WIDTH] = decode_numbers(text, "<f4", WIDTH * (WIDTH + 1)).reshape(WIDTH + 1, WIDTH)
    return values


def decode_sketch(leaf: Leaf) -> np.ndarray:
    return decode_scaled(leaf.sketch) * (leaf.stats.norm or 1.0)


@functools.lru_cache(maxsize=64)
def multipliers(start: int, count: int, salt: int) -> np.ndarray:
    """Odd, so that no change to a single word can cancel."""
    return (mix(np.arange(start, start + count), salt) | np.uint64(1)).view(np.int64)


def exact_digest(dense: Dense) -> str:
    """Return a digest of the bits that an accelerator can compute too, which xxh3 is not."""
    total = line = 0
    rest = np.empty(0, np.uint8)
    chunks = dense.raw_chunks(1 << 20)
    chunk = next(chunks, None)
    while chunk is not None:
        data, chunk = chunk.view(np.uint8), next(chunks, None)
        if rest.size or (chunk is None and data.size % (4 * LINE)):
            padding = np.zeros(-(rest.size + data.size) % (4 * LINE) if chunk is None else 0, np.uint8)
            data = np.concatenate([rest, data, padding])
        lines = data.size // (4 * LINE)
        words, rest = data[: lines * 4 * LINE].view("<i4").reshape(lines, LINE), data[lines * 4 * LINE :]
        sums = np.einsum("ij,j->i", words, multipliers(0, LINE, WORD_SALT))
        total += int(np.dot(sums, multipliers(line, lines, LINE_SALT)))
        line += lines
    return format_digest(total)


def exact_digest_of_words(words: np.ndarray) -> str:
    """The same for flat int32 words, without cutting them into blocks."""
    lines, rest = divmod(words.size, LINE)
    of_words, of_lines = multipliers(0, LINE, WORD_SALT), multipliers(0, lines + 1, LINE_SALT)
    total = int(words[-rest:].dot(of_words[:rest])) * of_lines.item(lines) if rest else 0
    if lines:
        total += int(
            np.einsum("ij,j->i", words[: lines * LINE].reshape(lines, LINE), of_words).dot(of_lines[:lines])
        )
    return format_digest(total)


def format_digest(total: int) -> str:
    return f"{DIGEST_PREFIX}{total % 2**64:016x}"
