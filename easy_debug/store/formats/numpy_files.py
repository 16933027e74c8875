"""`.npy` and `.npz`."""

from __future__ import annotations

import ast
import re
from typing import Any

import numpy as np

from easy_debug.base.errors import DamagedError, EasyDebugError
from easy_debug.store.formats.archive import Archive
from easy_debug.store.formats.buffers import Cursor, array_in
from easy_debug.store.formats.pickled_torch import TorchBuilders
from easy_debug.store.formats.torch_files import read_pickle_or_legacy

MAGIC = b"\x93NUMPY"
_MAX_HEADER = 1 << 20


def read_npy(buffer: Any, start: int = 0, stop: int | None = None) -> Any:
    cursor = Cursor(buffer, start, stop)
    version = cursor.read(8)[6:7]
    if version not in (b"", b"\x01", b"\x02", b"\x03"):
        raise EasyDebugError(f"it is in version {version[0]} of the .npy format, and only 1 to 3 are known")
    size = int.from_bytes(cursor.read(2 if version == b"\x01" else 4), "little")
    if size > _MAX_HEADER:
        raise DamagedError(f"its header claims {size:,} bytes, past the limit of 1 MiB")
    text = cursor.read(size)
    if not size or len(text) < size:
        raise DamagedError("it is truncated inside its header")
    # Python 2 wrote its long integers as 3L.
    source = re.sub(r"(?<=\d)L(?=\s*[,)])", "", text.decode("utf-8" if version == b"\x03" else "latin1"))
    header = ast.literal_eval(source.strip())
    dtype = np.lib.format.descr_to_dtype(header["descr"])
    if dtype.hasobject:
        return read_pickle_or_legacy(cursor.read(), TorchBuilders())[0]
    dense = array_in(
        buffer, cursor.position, dtype, header["shape"], order="F" if header["fortran_order"] else "C"
    )
    cursor.position += dense.raw.nbytes
    if cursor.position > cursor.stop:
        raise DamagedError("it is truncated: an array's header claims more data than its member holds")
    return dense


def read_npy_file(buffer: Any) -> Any:
    """Read one array, or the list of them where np.save was called on one open file again and again."""
    arrays, start = [], 0
    while buffer[start : start + 6] == MAGIC:
        arrays.append(read_npy(buffer, start))
        raw = getattr(arrays[-1], "raw", None)
        if raw is None or raw.dtype.hasobject:
            break
        width = 2 if buffer[start + 6] == 1 else 4
        start += 8 + width + int.from_bytes(buffer[start + 8 : start + 8 + width], "little") + raw.nbytes
    return arrays[0] if len(arrays) == 1 else arrays


def read_npz(archive: Archive) -> dict[str, Any]:
    values = {}
    for name in archive.members:
        buffer, start, stop = archive.locate(name)
        is_array = buffer[start : start + 6] == MAGIC
        values[name.removesuffix(".npy")] = read_npy(buffer, start, stop) if is_array else archive.read(name)
    return values
