"""The safetensors format."""

from __future__ import annotations

import json
from typing import Any

from easy_debug.base.errors import DamagedError, EasyDebugError
from easy_debug.store.formats.buffers import MAX_HEADER, array_in
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense

_DTYPES = {
    "BOOL": "bool", "F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}  # fmt: skip


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[6:8] == b"\0\0" and head[9:10] != b"\0"


def _header(buffer: Any, at: int) -> tuple[dict[str, Any], int]:
    """Return the header, and where the data starts."""
    size = int.from_bytes(buffer[at : at + 8], "little")
    if size > MAX_HEADER:
        raise DamagedError(f"its header claims {size:,} bytes, past the limit of 100 MB")
    if at + 8 + size > len(buffer):
        raise DamagedError("it is truncated inside its header")
    return json.loads(buffer[at + 8 : at + 8 + size]), at + 8 + size


def read_metadata(buffer: Any) -> dict[str, str]:
    return _header(buffer, 0)[0].get("__metadata__") or {}


def read_safetensors(buffer: Any, at: int = 0) -> dict[str, Dense]:
    header, data = _header(buffer, at)
    metadata = header.pop("__metadata__", None) or {}
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise EasyDebugError(f"{name} has the unknown dtype {entry['dtype']}")
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
        if entry["dtype"] == "F4":
            shape = [*shape[:-1], shape[-1] // 2]
        start, stop = entry["data_offsets"]
        dense = tensors[name] = array_in(buffer, data + start, dtypes.RAW[dtype], shape, dtype)
        dense.is_tensor, dense.aliases = True, ()
        if start < 0 or dense.raw.nbytes != stop - start:
            raise EasyDebugError(f"the shape of {name} does not match the size of its data")
    # `save_model` notes each name that it drops, with the name that it keeps.
    for dropped, kept in metadata.items():
        if isinstance(kept, str) and kept in tensors and dropped not in tensors:
            tensors[kept].aliases = (*(tensors[kept].aliases or ()), dropped)
    return tensors
