"""The sketch and the exact digest in torch ops, on any device. None of them waits for it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from easy_debug.device import accelerator
from easy_debug.schema.layouts import Layout
from easy_debug.tensors.fingerprint import COLUMN_SALT, LINE, LINE_SALT, ROW_SALT, WIDTH, WORD_SALT
from easy_debug.tensors.samples import positions as sampled_positions
from easy_debug.tensors.shards import Region, placed_parts

# Rows or columns in a table of signs, and elements in a temporary.
_TABLE, _PIECE = 1 << 18, 1 << 24
_CACHE_BYTES = 128 << 20
HALF = (torch.float16, torch.bfloat16)
# Tensor cores want a multiple of 8.
_PADDED = 24
_tables: dict[Any, torch.Tensor] = {}


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _mix(positions: torch.Tensor, salt: int) -> torch.Tensor:
    """`fingerprint.mix` in int64, made here because an upload would synchronise."""

    def fold(z: torch.Tensor, bits: int) -> torch.Tensor:
        return z ^ ((z >> bits) & ((1 << (64 - bits)) - 1))

    z = positions + _signed(salt + 0x9E3779B97F4A7C15)
    return fold(fold(fold(z, 30) * _signed(0xBF58476D1CE4E5B9), 27) * _signed(0x94D049BB133111EB), 31)


def _cached(key: Any, make: Callable[[], torch.Tensor]) -> torch.Tensor:
    if key not in _tables:
        if sum(table.nbytes for table in _tables.values()) > _CACHE_BYTES:
            _tables.clear()
        _tables[key] = make()
    return _tables[key]


def _signs(region: Region, shape: Sequence[int], cut: range, salt: int, like: Any) -> torch.Tensor:
    """Return 16 signs, a one and zeros for a stretch of the flattened positions that `region` picks of `shape`."""
    device, dtype, width = like
    total = math.prod(map(len, region))
    if total == math.prod(shape) and all(isinstance(along, range) for along in region):
        # One table serves all sizes up to a power of two.
        size = 1 << (len(cut) - 1).bit_length()
        region, shape, wanted = (range(cut.start + size),), (cut.start + size,), range(cut.start, cut.start + size)
    else:
        wanted = cut

    def make() -> torch.Tensor:
        rest, positions, stride = torch.arange(wanted.start, wanted.stop, device=device), 0, 1
        for along, size in zip(region[::-1], shape[::-1]):
            inner, rest = rest % len(along), rest // len(along)
            positions += stride * (
                inner + along.start if isinstance(along, range) else torch.from_numpy(along).to(device)[inner]
            )
            stride *= size
        table = torch.zeros(len(wanted), width, dtype=dtype, device=device)
        table[:, :WIDTH] = 1 - 2 * (
            (_mix(rest + positions, salt)[:, None] >> torch.arange(WIDTH, device=device)) & 1
        )
        table[:, WIDTH : WIDTH + 1] = 1
        return table

    key = (
        *(along if isinstance(along, range) else along.tobytes() for along in region),
        tuple(shape),
        wanted,
        salt,
        like,
    )
    return _cached(key, make)[: len(cut)]


@functools.lru_cache(maxsize=32)
def sign_matrices(rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return both factors of the sketch of a whole float32 matrix on the CPU, if one table holds each."""
    if max(rows, columns) > _TABLE // 8:
        return None
    left, right = (
        _signs((range(size),), (size,), range(size), salt, (torch.device("cpu"), torch.float32, WIDTH + 1))
        for size, salt in ((rows, ROW_SALT), (columns, COLUMN_SALT))
    )
    return left.T.contiguous(), right


def _stretches(size: int, step: int) -> list[range]:
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def computable(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in a dtype that has the arithmetic which we need."""
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    return tensor.to(torch.float32 if tensor.is_floating_point() or tensor.device.type == "mps" else torch.float64)


def _sketch_part(part: torch.Tensor, region: Region, shape: Sequence[int], finite: bool) -> torch.Tensor:
    matrix = part.reshape(-1, part.shape[-1] if part.dim() else 1)
    stays_half = part.dtype in HALF and accelerator.multiplies_halves_into_float32(part)
    is_copied = not finite or not (stays_half or part.dtype == torch.float32)
    width = WIDTH + 1 if part.is_cpu else _PADDED
    total = None
    for columns in _stretches(matrix.shape[1], _TABLE):
        most_rows = min(_TABLE, _PIECE // len(columns)) if is_copied else _TABLE
        for rows in _stretches(matrix.shape[0], most_rows):
            block = matrix
            if (len(rows), len(columns)) != matrix.shape:
                block = matrix[rows.start : rows.stop, columns.start : columns.stop]
            if not stays_half:
                block = computable(block)
            if not finite:
                block = block.nan_to_num(0, 0, 0)
            right = _signs(region[-1:], shape[-1:], columns, COLUMN_SALT, (part.device, block.dtype, width))
            product = torch.mm(block, right, out_dtype=torch.float32) if stays_half else torch.mm(block, right)
            left = _signs(region[:-1], shape[:-1], rows, ROW_SALT, (part.device, product.dtype, WIDTH + 1))
            total = torch.mm(left.T, product) if total is None else torch.addmm(total, left.T, product)
    assert total is not None
    return total


def sketch(tensor: torch.Tensor, layout: Layout | None, finite: bool = True) -> torch.Tensor:
    """Return the sketch. Off the CPU it has more columns, which are zero."""
    shape, parts = placed_parts(layout, tensor.shape)
    sketches = [_sketch_part(part.cut_from(tensor), part.region, shape, finite) for part in parts]
    return sketches[0] if len(sketches) == 1 else torch.stack(sketches).sum(0)


def samples(tensor: torch.Tensor, layout: Layout | None) -> torch.Tensor:
    shape, device = tuple(tensor.shape), tensor.device
    where = _cached(
        (device, shape, layout), lambda: accelerator.upload(sampled_positions(shape, layout).in_shard, device)
    )
    # On another stream the upload may not have arrived, and a wild position would end the job.
    return tensor.take(where.clamp(0, tensor.numel() - 1))


def exact_digest(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.reshape(-1)
    if flat.stride(0) != 1 or flat.nbytes % 4 or flat.storage_offset() * flat.element_size() % 4:
        padded = flat.new_zeros(flat.numel() + -flat.nbytes % 4 // flat.element_size())
        padded[: flat.numel()] = flat
        flat = padded
    words, device = flat.view(torch.int32), tensor.device

    def multipliers(count: int, salt: int) -> torch.Tensor:
        size = 1 << (count - 1).bit_length()
        return _cached((device, size, salt), lambda: _mix(torch.arange(size, device=device), salt) | 1)[:count]

    lines = words.numel() // LINE
    sums = [
        (piece * multipliers(LINE, WORD_SALT)).sum(1)
        for piece in words[: lines * LINE].view(lines, LINE).split(_PIECE // LINE)
    ]
    if rest := words.numel() % LINE:
        sums.append((words[-rest:] * multipliers(rest, WORD_SALT)).sum(0, keepdim=True))
    every = torch.cat(sums)
    return (every * multipliers(len(every), LINE_SALT)).sum(0, keepdim=True)
