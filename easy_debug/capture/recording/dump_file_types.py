"""Chooses the file format of a dumped value, and makes the file's bytes."""

from __future__ import annotations

import contextlib
import io
import json
import math
import pickle
import threading
from collections.abc import Callable, Iterator, MappingView
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import structs

from easy_debug.adapters.registry import local_part
from easy_debug.base.interruptions import pass_on_interruption, tolerate
from easy_debug.capture.summaries.cpu import summarise
from easy_debug.device.isolation import unobserved
from easy_debug.schema.leaf import Leaf
from easy_debug.store.formats.detection import parse
from easy_debug.store.formats.torch_writer import torch_file
from easy_debug.tensors import dtypes, torch_tensors
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest_bytes
from easy_debug.tensors.trees import CLASS_KEY, SCALARS, flatten, is_unseen, map_dense, normalise, stable_repr

_WORTH_A_THREAD = 4 << 20


@dataclass
class Encoded:
    suffix: str
    parts: list[Any]
    leaves: list[Leaf]
    # The digest of all bytes that no leaf's digest covers.
    frame: str


def _payload(dense: Dense) -> np.ndarray:
    """Return the elements' own bytes. A view is copied; its storage may be far larger."""
    raw = dense.raw if dense.raw.dtype.isnative else dense.raw.astype(dense.raw.dtype.newbyteorder("="))
    return raw.ravel().view(np.uint8)


def _is_json(value: Any, depth: int = 0) -> bool:
    if depth > 100:
        return False
    if type(value) is dict:
        return all(type(key) is str and _is_json(child, depth + 1) for key, child in value.items())
    if type(value) is list:
        return all(_is_json(child, depth + 1) for child in value)
    return math.isfinite(value) if type(value) is float else type(value) in (type(None), bool, int, str)


def _whole_file(suffix: str, data: bytes, tree: Any) -> Encoded:
    leaves = [summarise(path, leaf) for path, leaf in flatten(tree).items()]
    return Encoded(suffix, [data], leaves, digest_bytes([data]))


def _read_back(suffix: str, data: bytes) -> Encoded:
    """Describe the leaves as a reader will find them, not as the live object shows them."""
    return _whole_file(suffix, data, normalise(parse(data, f"value{suffix}").value))


def _text(value: Any) -> Encoded:
    return _whole_file(".txt", str(value).encode("utf-8", "backslashreplace"), value)


def _for_torch(dense: Dense) -> Any:
    """Replace an array that no tensor can hold, so that `weights_only=True` opens the file."""
    if dense.dtype in dtypes.RAW:
        return dense
    return (dense.raw if dense.raw.dtype.kind in "SU" else dense.raw.astype(str)).tolist()


def _describe_payload(dense: Dense, payload: np.ndarray) -> Leaf:
    if not (dense.raw.flags.c_contiguous and dense.is_tensor):
        compact = Dense(payload.view(dtypes.RAW[dense.dtype]).reshape(dense.shape), dense.dtype, is_tensor=True)
        compact.device, compact.layout = dense.device, dense.layout
        dense = compact
    return summarise("", dense)


def _side_by_side(first: Callable[[], Any], second: Callable[[], Any], size: int) -> tuple[Any, Any]:
    """Run two passes over `size` bytes, at once if that is worth a thread."""
    results: list[Any] = []

    def run_first() -> None:
        with contextlib.suppress(Exception):  # It runs again below, where the caller sees the error.
            results.append(first())

    if size < _WORTH_A_THREAD:
        return first(), second()
    thread = threading.Thread(target=run_first)
    with tolerate(RuntimeError):  # None starts while the interpreter ends.
        thread.start()
    other = second()
    if thread.ident:
        thread.join()
    return results[0] if results else first(), other


def _torch(tree: Any) -> Encoded:
    leaves = flatten(tree)
    tensors = {id(leaf): leaf for leaf in leaves.values() if isinstance(leaf, Dense) and leaf.note != "list"}
    payloads = [_payload(dense) for dense in tensors.values()]
    (parts, offsets), summaries = _side_by_side(
        lambda: torch_file(tree, list(tensors.values()), payloads),
        lambda: list(map(_describe_payload, tensors.values(), payloads)),
        sum(map(len, payloads)),
    )
    for summary, offset in zip(summaries, offsets):
        summary.offset = offset
    # One tensor may stand at several paths.
    by_id = dict(zip(tensors, summaries))
    described = [
        structs.replace(by_id[id(leaf)], path=path) if id(leaf) in by_id else summarise(path, leaf)
        for path, leaf in leaves.items()
    ]
    return Encoded(
        ".pt", parts, described, digest_bytes([b"".join([part for part in parts if type(part) is bytes])])
    )


def _array(value: np.ndarray) -> Encoded:
    file = io.BytesIO()
    dtype = value.dtype
    if dtype.names or dtype.hasobject or not dtype.isnative or not value.nbytes:
        np.save(file, value)
        return _read_back(".npy", file.getvalue())
    descriptor = np.lib.format.dtype_to_descr(dtype)
    np.lib.format.write_array_header_1_0(file, {"descr": descriptor, "fortran_order": False, "shape": value.shape})
    header, dense = file.getvalue(), Dense(value)
    leaf = summarise("", dense)
    leaf.offset = len(header)
    return Encoded(".npy", [header, _payload(dense)], [leaf], digest_bytes([header]))


def _on_cpu(tensor: Any) -> Any:
    """Return a plain copy with only its own elements, of the same kind: sparse stays sparse."""
    import torch

    tensor = local_part(tensor)[0]
    if tensor.is_meta:
        return tensor.detach()
    if tensor.is_quantized or (tensor.layout != torch.strided and not tensor.is_nested and not tensor.is_mkldnn):
        return _copy_on_cpu(tensor)
    return map_dense(_as_tensor, torch_tensors.from_torch(tensor))


@unobserved
def _copy_on_cpu(tensor: Any) -> Any:
    return tensor.detach().cpu().clone()


@unobserved
def _as_tensor(dense: Dense) -> Any:
    return torch_tensors.to_user(Dense(dense.raw, dense.dtype, is_tensor=True))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (Iterator, MappingView)):
            raise pickle.PicklingError("its pickle would hold what it refers to, and not its values")
        if not torch_tensors.is_tensor(value):
            return NotImplemented
        plain = _on_cpu(value)
        if isinstance(plain, dict):
            return dict, (plain,)
        return (list, (plain,)) if isinstance(plain, list) else plain.__reduce_ex__(4)


def _pickled(value: Any) -> Encoded:
    file = io.BytesIO()
    try:
        _Pickler(file, protocol=4).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        pass_on_interruption(error)
        # A local class, or a lock among its fields: keep the fields that there are.
        tree = normalise(value, _on_cpu)
        if is_unseen(tree):
            return _text(tree)
        if type(tree) is dict and set(tree) <= {CLASS_KEY} or type(tree) is str:
            return _text(stable_repr(value))
        file = io.BytesIO()
        _Pickler(file, protocol=4).dump(map_dense(lambda dense: dense.raw, tree))
    return _read_back(".pkl", file.getvalue())


def _with_unusual_tensors(value: Any) -> Encoded:
    """Leave sparse, quantized and nested tensors to torch's own writer."""
    import torch

    file = io.BytesIO()
    unobserved(torch.save)(map_dense(_as_tensor, map_dense(_for_torch, normalise(value, _on_cpu))), file)
    return _read_back(".pt", file.getvalue())


def _container(value: Any) -> Encoded:
    are_ordinary: list[bool] = []

    def on_tensor(tensor: Any) -> Any:
        are_ordinary.append(torch_tensors.is_ordinary(local_part(tensor)[0]))
        return torch_tensors.from_torch(tensor)

    tree = normalise(value, on_tensor)
    if are_ordinary:
        return _torch(map_dense(_for_torch, tree)) if all(are_ordinary) else _with_unusual_tensors(value)
    return _whole_file(".json", json.dumps(value).encode(), tree) if _is_json(value) else _pickled(value)


def encode(value: Any) -> Encoded:
    if isinstance(value, MappingView):
        return _container(list(value))  # type: ignore[call-overload]
    if torch_tensors.is_tensor(value) and torch_tensors.is_ordinary(value):
        return _torch(torch_tensors.from_torch(value))
    if torch_tensors.is_tensor(value) or isinstance(value, (dict, list, tuple)):
        return _container(value)
    if isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
        return _array(np.asarray(value))
    if isinstance(value, (*SCALARS, np.generic)) and not isinstance(value, bytes):
        scalar = normalise(value)
        if type(scalar) in SCALARS:
            return _text(scalar)
    return _pickled(value)
