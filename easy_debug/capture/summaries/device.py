"""Statistics, fingerprints and digests on a tensor's own device. Nothing here waits for it but `fetch`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from easy_debug.tensors import fingerprint
from easy_debug.tensors import torch_tensors as bridge
from easy_debug.tensors.fingerprint import COLUMN_SALT, LINE, LINE_SALT, ROW_SALT, WIDTH, WORD_SALT
from easy_debug.tensors.leaves import Entry
from easy_debug.tensors.shards import Index, Layout, placed_parts

# Rows or columns in a table of signs, and elements in a temporary.
_TABLE, _PIECE = 1 << 18, 1 << 24
_CACHE_BYTES = 128 << 20
_HALF = (torch.float16, torch.bfloat16)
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


def _cached(key: Any, make: Any) -> torch.Tensor:
    if key not in _tables:
        if sum(table.nbytes for table in _tables.values()) > _CACHE_BYTES:
            _tables.clear()
        _tables[key] = make()
    return _tables[key]


def _signs(index: Index, shape: Sequence[int], cut: range, salt: int, like: Any) -> torch.Tensor:
    """Return 16 signs, a one and zeros for a stretch of the flattened positions that `index` picks of `shape`."""
    device, dtype, width = like
    total = math.prod(map(len, index))
    if total == math.prod(shape) and all(isinstance(along, range) for along in index):
        # One table serves all sizes up to a power of two.
        size = 1 << (len(cut) - 1).bit_length()
        index, shape, wanted = (range(cut.start + size),), (cut.start + size,), range(cut.start, cut.start + size)
    else:
        wanted = cut

    def make() -> torch.Tensor:
        rest, positions, stride = torch.arange(wanted.start, wanted.stop, device=device), 0, 1
        for along, size in zip(index[::-1], shape[::-1]):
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
        *(along if isinstance(along, range) else along.tobytes() for along in index),
        tuple(shape),
        wanted,
        salt,
        like,
    )
    return _cached(key, make)[: len(cut)]


def sign_matrices(rows: int, columns: int) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return both factors of the sketch of a whole float32 matrix on the CPU, if one table holds each."""
    if max(rows, columns) > _TABLE // 8:
        return None
    left, right = (
        _signs((range(size),), (size,), range(size), salt, (torch.device("cpu"), torch.float32, width))
        for size, salt, width in ((rows, ROW_SALT, WIDTH + 1), (columns, COLUMN_SALT, WIDTH))
    )
    return left.T.contiguous(), right


def _stretches(size: int, step: int) -> list[range]:
    return [range(start, min(start + step, size)) for start in range(0, size, step)]


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor in a dtype that has the arithmetic which we need."""
    if tensor.dtype in (torch.float32, torch.float64):
        return tensor
    return tensor.to(torch.float32 if tensor.is_floating_point() or tensor.device.type == "mps" else torch.float64)


def _sketch_part(part: torch.Tensor, index: Index, shape: Sequence[int], finite: bool) -> torch.Tensor:
    matrix = part.reshape(-1, part.shape[-1] if part.dim() else 1)
    as_is = part.is_cuda and part.dtype in _HALF and hasattr(torch.ops.aten.mm, "dtype")
    width = WIDTH if part.is_cpu else _PADDED
    total = None
    for columns in _stretches(matrix.shape[1], _TABLE):
        copies = not finite or not (as_is or part.dtype == torch.float32)
        for rows in _stretches(matrix.shape[0], min(_TABLE, _PIECE // len(columns)) if copies else _TABLE):
            block = (
                matrix
                if (len(rows), len(columns)) == matrix.shape
                else matrix[rows.start : rows.stop, columns.start : columns.stop]
            )
            block = block if as_is else _numbers(block)
            block = block if finite else block.nan_to_num(0, 0, 0)
            right = _signs(index[-1:], shape[-1:], columns, COLUMN_SALT, (part.device, block.dtype, width))
            product = torch.mm(block, right, out_dtype=torch.float32) if as_is else torch.mm(block, right)
            left = _signs(index[:-1], shape[:-1], rows, ROW_SALT, (part.device, product.dtype, WIDTH + 1))
            total = torch.mm(left.T, product) if total is None else torch.addmm(total, left.T, product)
    assert total is not None
    return total


def sketch(tensor: torch.Tensor, layout: Layout | None, finite: bool = True) -> torch.Tensor:
    """Return the sketch. Off the CPU it has more columns, and [16, 16] is the sum of all elements."""
    shape, parts = placed_parts(layout, tensor.shape)
    sketches = []
    for index, offset in parts:
        lengths = list(map(len, index))
        part = tensor if offset is None else tensor[offset : offset + math.prod(lengths)].reshape(lengths)
        sketches.append(_sketch_part(part, index, shape, finite))
    return sketches[0] if len(sketches) == 1 else torch.stack(sketches).sum(0)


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


@dataclass
class Pending:
    """A leaf whose numbers are still on their device."""

    entry: Entry
    numbers: dict[str, torch.Tensor]
    digest: torch.Tensor | None = None


def can_measure(tensor: torch.Tensor) -> bool:
    return (
        tensor.numel() > 0
        and not tensor.is_complex()
        and (tensor.element_size() > 1 or "float" not in str(tensor.dtype) or "float8" in str(tensor.dtype))
    )


def start(tensor: torch.Tensor, entry: Entry, level: str, exact: bool, finite: bool) -> Pending:
    """Launch the kernels. `finite` expects no NaN or infinity: it is faster, and only notices one."""
    numbers: dict[str, torch.Tensor] = {}
    with bridge.unobserved():
        tensor = tensor.detach().resolve_neg()
        values = tensor if tensor.dtype in _HALF else _numbers(tensor)
        wide = torch.float64 if values.dtype == torch.float64 else torch.float32
        if level == "fingerprint":
            numbers["sketch"] = sketch(values, entry.get("layout"), finite)
        if not finite:
            numbers |= {
                "nan": values.isnan().sum(),
                "inf": values.isinf().sum(),
                "neg_inf": values.isneginf().sum(),
            }
            numbers["min"] = values.nan_to_num(math.inf, math.inf, math.inf).amin()
            numbers["max"] = values.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
            values = values.nan_to_num(0, 0, 0)
        elif level == "stats" or exact:
            numbers["min"], numbers["max"] = torch.aminmax(values)
        if level == "stats" or tensor.is_cpu:
            numbers["sum"] = values.sum(dtype=wide)
        numbers["norm"] = torch.linalg.vector_norm(values, dtype=wide)
        return Pending(entry, numbers, exact_digest(tensor) if exact or level == "stats" else None)


def _finish(entry: Entry, numbers: dict[str, np.ndarray]) -> None:
    drawn = numbers.pop("sketch", None)
    found = {key: value.item() for key, value in numbers.items()}
    total = found.pop("sum") if "sum" in found else drawn[WIDTH, WIDTH].item()  # type: ignore[index]
    counts = {key: int(found.pop(key)) for key in ("nan", "inf", "neg_inf") if key in found}
    if not counts and not math.isfinite(found["norm"]):
        # Which and how many is not known. A norm may also just have overflowed.
        nan, inf = math.isnan(found["norm"]), not math.isfinite(total)
        kinds = {"nan": int(nan), "inf": int(inf and not nan), "neg_inf": int(total == -math.inf)}
        entry["stats"] = {"norm": None, "rough": True, **(kinds if nan or inf else {})}
        return
    size = math.prod(entry["shape"]) - counts.get("nan", 0) - counts.get("inf", 0)
    stats = (
        {key: value if math.isfinite(value) else None for key, value in (found | {"mean": total / size}).items()}
        if size
        else {}
    )
    entry["stats"] = stats | (counts if any(counts.values()) else {})
    if drawn is not None and np.isfinite(drawn).all():
        entry["sketch"] = fingerprint.encode_sketch(drawn[:, :WIDTH].astype(np.float64), stats.get("norm"))


def fetch(pendings: Sequence[Pending]) -> None:
    """Complete the entries, with one copy for each device and dtype."""
    groups: dict[Any, list[torch.Tensor]] = {}
    for pending in pendings:
        for tensor in (*pending.numbers.values(), *([] if pending.digest is None else [pending.digest])):
            groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    arrived: dict[int, np.ndarray] = {}
    with bridge.unobserved():
        for tensors in groups.values():
            if tensors[0].is_cuda:  # They may have been made on any stream.
                torch.cuda.synchronize(tensors[0].device)
            joined = torch.cat([tensor.reshape(-1) for tensor in tensors]).cpu()
            flat, at = (joined.float() if joined.dtype in _HALF else joined).numpy(), 0
            for tensor in tensors:
                arrived[id(tensor)] = flat[at : at + tensor.numel()].reshape(tuple(tensor.shape))
                at += tensor.numel()
    for pending in pendings:
        if pending.digest is not None:
            pending.entry["digest"] = fingerprint.format_digest(int(arrived[id(pending.digest)][0]))
        _finish(pending.entry, {key: arrived[id(tensor)] for key, tensor in pending.numbers.items()})


def entry_of(path: str, tensor: torch.Tensor, layout: Layout | None) -> Entry:
    entry: Entry = {"path": path, "dtype": bridge.dtype_name(tensor.dtype), "shape": list(tensor.shape)}
    return (
        entry | ({} if tensor.is_cpu else {"device": str(tensor.device)}) | ({"layout": layout} if layout else {})
    )


def fingerprint_now(tensor: torch.Tensor, layout: Layout | None) -> Entry:
    pending = start(tensor, entry_of("", tensor, layout), "fingerprint", exact=True, finite=False)
    fetch([pending])
    return pending.entry
