"""The sketch, the samples and the exact digest in torch ops, on any device. None of them waits for it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from easy_debug.capture.summaries import tables
from easy_debug.device import accelerator
from easy_debug.schema.layouts import Layout
from easy_debug.tensors.fingerprint import COLUMN_SALT, LINE, LINE_SALT, ROW_SALT, WIDTH, WORD_SALT
from easy_debug.tensors.samples import positions as sampled_positions
from easy_debug.tensors.shards import Region, placed_parts

# The most elements in a temporary, and in a row that is summed by its patterns of signs.
_PIECE, _LONG_ROW = 1 << 23, 1 << 22
HALF = (torch.float16, torch.bfloat16)
# Tensor cores want a multiple of 8.
_PADDED = 24


class Piece(NamedTuple):
    """Some rows and columns of the box `region` of a whole, which is seen as a matrix."""

    values: torch.Tensor
    region: Region
    shape: Sequence[int]
    rows: range
    columns: range


def _stretches(size: int, step: int) -> list[range]:
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def _widest(tensor: torch.Tensor) -> torch.dtype:
    return torch.float32 if tensor.device.type == "mps" else torch.float64


def computable(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in a dtype that has the arithmetic which we need."""
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    return tensor.to(torch.float32 if tensor.is_floating_point() else _widest(tensor))


def _factor_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Return the dtype in which products with the tensor are as exact as float32's."""
    if tensor.dtype in HALF and accelerator.multiplies_halves_into_float32(tensor):
        return tensor.dtype
    # The job's own setting is not ours to change, even for a moment: other threads compute meanwhile.
    is_wide = tensor.dtype == torch.float64 or not tensor.is_floating_point()
    return _widest(tensor) if is_wide or accelerator.rounds_products(tensor) else torch.float32


def _is_wide(columns: int) -> bool:
    return columns > 2 * tables.LENGTH


def _rows(part: torch.Tensor, rows: range) -> torch.Tensor:
    """Return some rows of a tensor of more than two dims that cannot be viewed as a matrix."""
    inner = math.prod(part.shape[1:-1])
    first = rows.start // inner
    matrix = part[first : -(-rows.stop // inner)].reshape(-1, part.shape[-1])
    return matrix[rows.start - first * inner : rows.stop - first * inner]


def _pieces_of(part: torch.Tensor, region: Region, shape: Sequence[int], are_copied: bool) -> Iterator[Piece]:
    width = part.shape[-1] if part.dim() else 1
    height, is_strided = part.numel() // width, part.dim() > 2 and not part.is_contiguous()
    matrix = None if is_strided and part.numel() > _PIECE else part.reshape(height, width)
    columns = min(width, _LONG_ROW if _is_wide(width) else tables.LENGTH)
    most_rows = tables.LENGTH
    if are_copied or matrix is None or _is_wide(width):
        # A power of two, so that no stretch lies in two tables.
        most_rows = min(most_rows, 1 << (max(_PIECE // width, 1).bit_length() - 1))
    for rows in _stretches(height, most_rows):
        lines = _rows(part, rows) if matrix is None else matrix[rows.start : rows.stop]
        for cut in _stretches(width, columns):
            yield Piece(lines if len(cut) == width else lines[:, cut.start : cut.stop], region, shape, rows, cut)


def pieces(tensor: torch.Tensor, layout: Layout | None, are_copied: bool = False) -> Iterator[Piece]:
    """Cut a tensor so that no temporary is large. `are_copied` says that the caller makes some of its own."""
    shape, parts = placed_parts(layout, tensor.shape)
    are_copied = are_copied or _factor_dtype(tensor) != tensor.dtype
    for part in parts:
        yield from _pieces_of(part.cut_from(tensor), part.region, shape, are_copied)


def _times_column_signs(piece: Piece, values: torch.Tensor) -> torch.Tensor:
    place = piece.region[-1:], piece.shape[-1:], piece.columns, COLUMN_SALT
    if _is_wide(len(piece.region[-1]) if piece.region else 1):
        # A table would be larger than the values. Those with the same signs are summed first instead.
        bits, values = tables.patterns(*place, values), values.to(_widest(values))
        sums = values.new_zeros(len(values), tables.PATTERNS).index_add_(1, bits, values)
        return torch.mm(sums, tables.signs_of_all_patterns(sums))
    dtype = _factor_dtype(values)
    values = values if values.dtype == dtype else values.to(dtype)
    if dtype in HALF:
        return torch.mm(values, tables.signs(*place, values, _PADDED), out_dtype=torch.float32)
    return torch.mm(values, tables.signs(*place, values))


def sketch_of(piece: Piece, values: torch.Tensor) -> torch.Tensor:
    """Return the share of the sketch that these values would have in a piece's place. Further columns are zero."""
    product = _times_column_signs(piece, values)
    if product.dtype == torch.float32 and accelerator.rounds_products(product):
        product = product.double()
    return torch.mm(tables.signs(piece.region[:-1], piece.shape[:-1], piece.rows, ROW_SALT, product).T, product)


def sketch(tensor: torch.Tensor, layout: Layout | None) -> torch.Tensor:
    """Take a finite tensor."""
    shares = [sketch_of(piece, piece.values)[:, : WIDTH + 1] for piece in pieces(tensor, layout)]
    return shares[0] if len(shares) == 1 else torch.stack(shares).sum(0)


def samples(tensor: torch.Tensor, layout: Layout | None) -> torch.Tensor:
    shape = tuple(tensor.shape)
    positions = tables.kept.get(
        (shape, layout),
        tensor,
        lambda: accelerator.upload(sampled_positions(shape, layout).in_shard, tensor.device),
    )
    return tensor.take(positions) if tensor.element_size() > 1 else computable(tensor.reshape(-1)[positions])


def _words(flat: torch.Tensor) -> torch.Tensor:
    if flat.stride(0) != 1 or flat.nbytes % 4 or flat.storage_offset() * flat.element_size() % 4:
        padded = flat.new_zeros(flat.numel() + -flat.nbytes % 4 // flat.element_size())
        padded[: flat.numel()] = flat
        flat = padded
    return flat.view(torch.int32)


def exact_digest(tensor: torch.Tensor) -> torch.Tensor:
    flat, of_words, sums = tensor.reshape(-1), tables.multipliers(LINE, WORD_SALT, tensor), []
    most = 4 * _PIECE // flat.element_size()
    for words in map(_words, flat.split(most) if len(flat) > most else [flat]):
        lines, rest = divmod(len(words), LINE)
        if lines:
            sums.append(((words[:-rest] if rest else words).view(lines, LINE) * of_words).sum(1))
        if rest:
            sums.append((words[-rest:] * of_words[:rest]).sum(0, keepdim=True))
    every = sums[0] if len(sums) == 1 else torch.cat(sums)
    return (every * tables.multipliers(len(every), LINE_SALT, tensor)).sum()
