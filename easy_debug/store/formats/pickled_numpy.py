"""NumPy's values inside pickles. We build them ourselves, since NumPy trusts the state that it is given."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from easy_debug.base.errors import EasyDebugError
from easy_debug.store.formats.buffers import array_in
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.trees import StandIn


class PickledDtype(StandIn):
    def __init__(self, code: Any, *_: Any):
        super().__init__("numpy.dtype")
        self.dtype = np.dtype(code if isinstance(code, str) else "O")

    def restore(self, state: tuple[Any, ...]) -> None:
        _, order, subarray, names, fields, itemsize = state[:6]
        if names:
            formats, offsets = [fields[name][0].dtype for name in names], [fields[name][1] for name in names]
            self.dtype = np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize})
        elif subarray:
            self.dtype = np.dtype((subarray[0].dtype, subarray[1]))
        elif self.dtype.kind in "mM":
            unit, count = state[8][1][:2]
            unit = unit.decode() if isinstance(unit, bytes) else unit
            self.dtype = np.dtype(f"{order}{self.dtype.kind}8[{count}{unit}]")
        else:
            self.dtype = self.dtype.newbyteorder(order)
        self.args = (str(self.dtype),)


def _data(data: Any) -> Any:
    # Python 2 pickled bytes as text.
    return data.encode("latin1") if isinstance(data, str) else data


def restore_array(target: Dense, state: tuple[Any, ...]) -> None:
    shape, dtype, fortran, data = state[-4:]
    if isinstance(data, list):
        if math.prod(shape) != len(data) or dtype.dtype.itemsize > 1 << 16:
            raise EasyDebugError("an array in it has the wrong number of elements")
        flat = np.empty(len(data), dtype.dtype if dtype.dtype.names else object)
        for index, item in enumerate(data):
            flat[index] = item
        target.raw = flat.reshape(shape)
    else:
        target.raw = array_in(_data(data), 0, dtype.dtype, shape, order="F" if fortran else "C").raw
    target.dtype = dtypes.numpy_name(target.raw.dtype)


def _scalar(dtype: PickledDtype, data: Any = b"") -> Any:
    if dtype.dtype.hasobject:
        return data
    if not dtype.dtype.itemsize:
        return dtype.dtype.type()
    return array_in(_data(data), 0, dtype.dtype, ()).raw[()]


def _from_buffer(data: Any, dtype: PickledDtype, shape: Any, order: str, axes: Any = None) -> Dense:
    dense = array_in(data, 0, dtype.dtype, shape, order="F" if order == "F" else "C")
    return dense if axes is None else dense.like(dense.raw.transpose(axes))


BUILDERS: dict[str, Any] = {
    "numpy.dtype": PickledDtype,
    "numpy._core._internal._convert_to_stringdtype_kwargs": lambda *_: PickledDtype("O"),
    "numpy._core.multiarray._reconstruct": lambda *_: Dense(np.empty(0)),
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _from_buffer,
}
