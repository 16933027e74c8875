"""Torch's values inside pickles, rebuilt without torch."""

from __future__ import annotations

import math
import mmap
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from easy_debug.base.errors import DamagedError, EasyDebugError
from easy_debug.base.text import tensor_type
from easy_debug.schema.layouts import MeshShard, Placement
from easy_debug.store.formats.buffers import array_in
from easy_debug.tensors import dtypes, sparse
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.torch_tensors import META_PREFIX
from easy_debug.tensors.trees import StandIn

STORAGE_TYPES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool",
    "ComplexDouble": "complex128", "ComplexFloat": "complex64", "Untyped": "uint8",
    "QUInt8": "quint8", "QInt8": "qint8", "QInt32": "qint32", "QUInt4x2": "quint4x2", "QUInt2x4": "quint2x4",
}  # fmt: skip
# A tensor made by expand() may have this many elements more than its storage.
MAX_BROADCAST = 1 << 31


def storage_dtype(storage_type: str) -> str:
    return STORAGE_TYPES[storage_type.rpartition(".")[2].removesuffix("Storage")]


def storage_in(buffer: Any, start: int, size: int, dtype: str, order: str, key: str, device: str) -> Dense:
    dense = array_in(buffer, start, dtypes.RAW[dtype].newbyteorder(order), [size], dtype)  # type: ignore[arg-type]
    dense.is_tensor, dense.storage, dense.device = True, key, device
    return dense


def _strided(storage: Dense, offset: int, shape: Any, strides: Any, dtype: str | None = None) -> Dense:
    flat = storage.raw
    if flat.ndim != 1 or not flat.flags.c_contiguous or flat.dtype.hasobject or len(shape) != len(strides):
        raise EasyDebugError("a tensor in it has no proper storage")
    if dtype is not None:
        raw = dtypes.RAW[dtype]
        flat = flat.view(np.uint8)[: flat.nbytes // raw.itemsize * raw.itemsize].view(raw)
    if not all(type(n) is int and n >= 0 for n in (offset, *shape, *strides)):
        raise EasyDebugError("a tensor in it has an impossible shape")
    if math.prod(filter(None, shape)) > flat.size + MAX_BROADCAST:
        raise EasyDebugError(f"a tensor of shape {list(shape)} in it expands past the limit of 2^31 elements")
    if 0 in shape:
        view = np.empty(shape, flat.dtype)
    elif offset + sum((size - 1) * stride for size, stride in zip(shape, strides)) >= flat.size:
        raise DamagedError(f"a tensor of shape {list(shape)} claims more data than its storage holds")
    else:
        steps = [stride * flat.itemsize if size > 1 else 0 for size, stride in zip(shape, strides)]
        view = np.lib.stride_tricks.as_strided(flat[offset:], shape, steps, writeable=False)
    backing = storage.backing if isinstance(storage.backing, mmap.mmap) else None
    dense = Dense(view, dtype or storage.dtype, is_tensor=True, backing=backing)
    dense.storage, dense.device = storage.storage, storage.device
    return dense


def _resolved(dense: Dense, bits: Any) -> Dense:
    """Apply the conjugation or negation that a view only noted."""
    if not bits or not (bits.get("conj") or bits.get("neg")):
        return dense
    values = np.conj(dense.values()) if bits.get("conj") else dense.values()
    return Dense(np.asarray(-values if bits.get("neg") else values), is_tensor=True)


def _short(name: str) -> str:
    return name.removeprefix("torch.")


def _placement(placement: StandIn) -> str:
    fields = placement.fields
    if "dim" in fields:
        return Placement(fields["dim"], fields.get("split_factor", 1)).text()
    is_replicated = placement.class_name.endswith("Replicate")
    return Placement(op=None if is_replicated else fields.get("reduce_op", "sum")).text()


@dataclass
class TorchBuilders:
    """Builders for `read_pickle`. `unusual` notes that torch itself would give something other than they do."""

    unusual: bool = False
    # The pickled DeviceMesh of each DTensor's shard.
    meshes: dict[Dense, StandIn] = field(default_factory=dict)

    def table(self) -> dict[str, Any]:
        utils = {
            "tensor": _strided,
            "tensor_v2": lambda s, o, n, t, _grad, _hooks, bits=None: _resolved(_strided(s, o, n, t), bits),
            "tensor_v3": lambda s, o, n, t, _g, _h, dtype, bits=None: _resolved(
                _strided(s, o, n, t, _short(dtype)), bits
            ),
            "parameter": lambda data, *_: data,
            "parameter_with_state": lambda data, *_: data,
            "device_tensor_from_cpu_tensor": lambda data, *_: data,
            "device_tensor_from_numpy": lambda data, *_: Dense(data.raw, is_tensor=True),
            "wrapper_subclass": lambda kind, _dtype, shape, *_: StandIn(str(kind), (list(shape),)),
            "meta_tensor_no_storage": self._meta,
            "sparse_tensor": self._sparse,
            "sparse_csr_tensor": self._sparse,
            "qtensor": self._quantized,
            "nested_tensor": self._nested,
        }
        jit = ("build_intlist", "build_tensorlist", "build_doublelist", "build_boollist", "restore_type_tag")
        return {
            **{f"torch._utils._rebuild_{name}": builder for name, builder in utils.items()},
            **{f"torch.jit._pickle.{name}": lambda value, *_: value for name in jit},
            "torch._tensor._rebuild_from_type": self._subclass,
            "torch._tensor._rebuild_from_type_v2": self._subclass,
            "torch.nested._internal.nested_tensor._rebuild_njt": self._jagged,
            "torch.nn.parameter.Parameter": lambda data, *_: data,
            "torch.serialization._get_layout": str,
            "torch.torch_version.TorchVersion": lambda text: "".join([text]),
            "torch.Size": lambda sizes=(): tuple(sizes[:64]),
            "torch.device": lambda *parts: ":".join(map(str, parts)),
        }

    def _meta(self, dtype: str, shape: Any, *_: Any) -> str:
        self.unusual = True
        return META_PREFIX + tensor_type(_short(dtype), shape)

    def _sparse(self, layout: str, data: tuple[Any, ...]) -> Any:
        self.unusual = True
        if _short(layout) == "sparse_coo":
            return sparse.from_coordinates(data[0].values(), data[1], data[2], "sparse_coo")
        return sparse.from_compressed(data[0].values(), data[1].values(), data[2], data[3], _short(layout))

    def _quantized(self, storage: Dense, offset: int, shape: Any, strides: Any, scheme: Any, *_: Any) -> Dense:
        self.unusual = True
        if bits := {"quint4x2": 4, "quint2x4": 2}.get(storage.dtype):
            codes = (storage.raw[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & ((1 << bits) - 1)
            storage = Dense(codes.ravel(), storage.dtype)
        parameters: list[Any] = [part.values() if isinstance(part, Dense) else part for part in scheme[1:]]
        return sparse.dequantized(_strided(storage, offset, shape, strides), *parameters)

    def _nested(self, flat: Dense, shapes: Dense, strides: Dense, offsets: Dense) -> list[Dense]:
        self.unusual = True
        layouts = zip(offsets.values().tolist(), shapes.values().tolist(), strides.values().tolist())
        return [_strided(flat, *layout) for layout in layouts]

    def _jagged(self, parts: dict[str, Any]) -> list[Dense]:
        self.unusual = True
        values, starts = parts["values"], parts["offsets"].values()
        lengths = np.diff(starts) if parts.get("lengths") is None else parts["lengths"].values()
        before = (slice(None),) * min(parts.get("_ragged_idx", 1) - 1, 64)
        return [values.like(values.raw[(*before, slice(a, a + n))]) for a, n in zip(starts, lengths)]

    def _subclass(self, tensor: Any, kind: str, state: Any) -> Any:
        if not isinstance(tensor, StandIn):
            return tensor
        shape = tensor.args[0]
        tensor.args, tensor.state = (), state
        fields = tensor.fields
        if kind.endswith("AsyncCollectiveTensor"):
            return fields["elem"]
        if "_local_tensor" not in fields:
            return {name: part for name, part in fields.items() if isinstance(part, Dense)} or tensor
        shard = fields["_local_tensor"]
        placements = [_placement(placement) for placement in fields["_spec"].placements]
        shard.layout = MeshShard(tuple(shape), tuple(placements))
        self.meshes[shard] = fields["_spec"].fields.get("mesh")
        return shard
