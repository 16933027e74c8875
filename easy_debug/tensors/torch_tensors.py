"""Between torch's tensors and `Dense`. Torch is used only where it is already imported, or asked for."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from easy_debug.adapters.registry import local_part
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import tensor_type
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.schema.layouts import Layout
from easy_debug.schema.leaf import Leaf
from easy_debug.tensors import dtypes, sparse
from easy_debug.tensors.dense import Dense

META_PREFIX = "meta tensor "
_FREED = "the tensor's storage has been freed"


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class _Memory:
    def __init__(self, tensor: Any, interface: dict[str, Any]):
        self.storage = tensor
        self.__array_interface__ = interface


_raw_types: dict[Any, tuple[str, str, int]] = {}


def _view(tensor: Any) -> Dense:
    """View a CPU tensor's memory. `Tensor.numpy()` would forbid resizing it for good, which FSDP does."""
    if tensor.dtype not in _raw_types:
        name = dtype_name(tensor.dtype)
        _raw_types[tensor.dtype] = (name, dtypes.RAW[name].str, dtypes.RAW[name].itemsize)
    name, code, itemsize = _raw_types[tensor.dtype]
    shape = tuple(tensor.shape)
    if 0 in shape:
        return Dense(np.empty(shape, code), name, is_tensor=True)
    strides = tuple([stride * itemsize for stride in tensor.stride()])
    reach = sum([(size - 1) * stride for size, stride in zip(shape, strides)])
    storage = tensor.untyped_storage()
    address = tensor.data_ptr()
    if not address or storage.nbytes() < (tensor.storage_offset() + 1) * itemsize + reach:
        raise EasyDebugError(_FREED)
    interface = {"version": 3, "shape": shape, "typestr": code, "strides": strides, "data": (address, True)}
    return Dense(np.asarray(_Memory(storage, interface)), name, is_tensor=True)


def is_ordinary(tensor: Any) -> bool:
    """Whether a tensor is a strided grid of numbers in real memory."""
    torch = sys.modules["torch"]
    return (
        tensor.layout is torch.strided
        and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)
        and not _is_wrapper(tensor)
    )


def is_readable(tensor: Any) -> bool:
    """FSDP frees the memory under a tensor, and reading that ends the process."""
    if not tensor.numel():
        return True
    if tensor.is_contiguous():
        reach = tensor.numel()
    else:
        reach = 1 + sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride())])
    return tensor.untyped_storage().nbytes() >= (tensor.storage_offset() + reach) * tensor.element_size()


def refuse_unless_readable(tensor: Any) -> None:
    """Ask before any kernel reads it."""
    accelerator.refuse_during_capture(tensor)
    if not is_readable(tensor):
        raise EasyDebugError(_FREED)


def has_no_values(tensor: Any) -> bool:
    return tensor.is_meta or type(tensor).__name__ == "FakeTensor"


def has_arithmetic(tensor: Any) -> bool:
    """Whether torch can take an ordinary tensor's norm and products: it is real, and not packed or empty."""
    is_packed = tensor.element_size() == 1 and "float" in str(tensor.dtype) and "float8" not in str(tensor.dtype)
    return tensor.numel() > 0 and not tensor.is_complex() and not is_packed


def type_leaf(path: str, tensor: Any, layout: Layout | None) -> Leaf:
    """Return a leaf with the tensor's type, without reading it."""
    device = accelerator.name_of(tensor)
    return Leaf(path, dtype_name(tensor.dtype), tuple(tensor.shape), device=device, layout=layout)


def _is_wrapper(tensor: Any) -> bool:
    torch = sys.modules["torch"]
    return type(tensor) is not torch.Tensor and torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


@unobserved
def _plain_on_cpu(tensor: Any) -> Any:
    return tensor.detach().resolve_conj().resolve_neg().cpu()


def from_torch(tensor: Any) -> Any:
    """Return a `Dense`, or for an unusual tensor the small tree that it is compared as."""
    tensor, layout = local_part(tensor)
    if not is_ordinary(tensor):
        return _from_unusual(tensor)
    device = "cpu"
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        device = str(tensor.device)
        refuse_unless_readable(tensor)
        tensor = _plain_on_cpu(tensor)
    dense = _view(tensor)
    dense.device, dense.layout = device, layout
    return dense


def _from_unusual(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    if tensor.is_nested:
        with torch.no_grad():
            return [from_torch(part) for part in tensor.detach().unbind()]
    if has_no_values(tensor):
        return META_PREFIX + tensor_type(dtype_name(tensor.dtype), tensor.shape)
    if _is_wrapper(tensor):
        inner = {name: from_torch(part) for name, part in vars(tensor).items() if is_tensor(part)}
        if not inner:
            raise EasyDebugError(f"a {type(tensor).__name__} holds no tensor that can be read")
        return inner
    return _from_other_layout(tensor)


@unobserved
def _from_other_layout(tensor: Any) -> Any:
    """Take a quantized, MKL-DNN or sparse tensor."""
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        dense = _view(tensor.dequantize())
        dense.note = f"dequantized from {dtype_name(tensor.dtype)}"
        return dense
    if tensor.is_mkldnn:
        return _view(tensor.to_dense())
    layout = dtype_name(tensor.layout)
    if tensor.layout is sys.modules["torch"].sparse_coo:
        return sparse.from_coordinates(_view(tensor._indices()).raw, _view(tensor._values()), tensor.shape, layout)
    by_row = layout.endswith("r")
    pointers = tensor.crow_indices() if by_row else tensor.ccol_indices()
    plain = tensor.col_indices() if by_row else tensor.row_indices()
    return sparse.from_compressed(
        _view(pointers).raw, _view(plain).raw, _view(tensor.values()), tensor.shape, layout
    )


def to_user(dense: Dense) -> Any:
    """Return a tensor or array that owns its memory."""
    if not dense.is_tensor:
        return np.array(dense.raw)
    import torch

    raw = np.array(dense.raw, dtype=dense.raw.dtype.newbyteorder("="), order="C")
    dtype = getattr(torch, dense.dtype, None)
    if dtype is None:
        raise EasyDebugError(f"this torch has no {dense.dtype}; upgrade torch to load the value")
    if not raw.size:
        return torch.empty(raw.shape, dtype=dtype)
    return torch.from_numpy(raw.reshape(-1).view(np.uint8)).view(dtype).reshape(raw.shape)
