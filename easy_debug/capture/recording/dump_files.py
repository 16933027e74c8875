"""Chooses the file format of a dumped value, and makes the file's bytes."""

from __future__ import annotations

import contextlib
import io
import json
import math
import pickle
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from easy_debug.store.formats.detection import parse
from easy_debug.store.formats.torch_writer import torch_file
from easy_debug.tensors import dtypes
from easy_debug.tensors import torch_tensors as bridge
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest_bytes
from easy_debug.tensors.leaves import Entry, describe_leaf
from easy_debug.tensors.trees import CLASS_KEY, SCALARS, flatten, map_dense, normalise, stable_repr

_WORTH_A_THREAD = 4 << 20


@dataclass
class Encoded:
    suffix: str
    parts: list[Any]
    leaves: list[Entry]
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
    leaves = [describe_leaf(path, leaf) for path, leaf in flatten(tree).items()]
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


def _describe_payload(dense: Dense, payload: np.ndarray) -> Entry:
    if not (dense.raw.flags.c_contiguous and dense.is_tensor):
        compact = Dense(payload.view(dtypes.RAW[dense.dtype]).reshape(dense.shape), dense.dtype, is_tensor=True)
        compact.device, compact.layout = dense.device, dense.layout
        dense = compact
    return describe_leaf("", dense)


def _side_by_side(first: Callable[[], Any], second: Callable[[], Any], size: int) -> tuple[Any, Any]:
    """Run two passes over `size` bytes, at once if that is worth a thread."""
    results: list[Any] = []

    def run_first() -> None:
        with contextlib.suppress(Exception):  # It runs again below, where the caller sees the error.
            results.append(first())

    if size < _WORTH_A_THREAD:
        return first(), second()
    thread = threading.Thread(target=run_first)
    with contextlib.suppress(RuntimeError):  # None starts while the interpreter ends.
        thread.start()
    other = second()
    if thread.ident:
        thread.join()
    return results[0] if results else first(), other


def _torch(tree: Any) -> Encoded:
    leaves = flatten(tree)
    tensors = {id(leaf): leaf for leaf in leaves.values() if isinstance(leaf, Dense) and leaf.note != "list"}
    payloads = [_payload(dense) for dense in tensors.values()]
    (parts, offsets), found = _side_by_side(
        lambda: torch_file(tree, list(tensors.values()), payloads),
        lambda: list(map(_describe_payload, tensors.values(), payloads)),
        sum(map(len, payloads)),
    )
    described = {key: entry | {"offset": offset} for key, entry, offset in zip(tensors, found, offsets)}
    entries = [
        described[id(leaf)] | {"path": path} if id(leaf) in described else describe_leaf(path, leaf)
        for path, leaf in leaves.items()
    ]
    return Encoded(".pt", parts, entries, digest_bytes([b"".join([p for p in parts if type(p) is bytes])]))


def _array(value: np.ndarray) -> Encoded:
    file = io.BytesIO()
    dtype = value.dtype
    if dtype.names or dtype.hasobject or not dtype.isnative or not value.nbytes:
        np.save(file, value)
        return _read_back(".npy", file.getvalue())
    descriptor = np.lib.format.dtype_to_descr(dtype)
    np.lib.format.write_array_header_1_0(file, {"descr": descriptor, "fortran_order": False, "shape": value.shape})
    header, dense = file.getvalue(), Dense(value)
    entry = describe_leaf("", dense) | {"offset": len(header)}
    return Encoded(".npy", [header, _payload(dense)], [entry], digest_bytes([header]))


def _on_cpu(tensor: Any) -> Any:
    """Return a plain copy with only its own elements, of the same kind: sparse stays sparse."""
    import torch

    tensor = bridge.unwrap(tensor)[0]
    if tensor.is_meta:
        return tensor.detach()
    if tensor.is_quantized or (tensor.layout != torch.strided and not tensor.is_nested and not tensor.is_mkldnn):
        with bridge.unobserved():
            return tensor.detach().cpu().clone()
    return map_dense(_as_tensor, bridge.from_torch(tensor))


def _as_tensor(dense: Dense) -> Any:
    with bridge.unobserved():
        return bridge.to_user(Dense(dense.raw, dense.dtype, is_tensor=True))


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not bridge.is_tensor(value):
            return NotImplemented
        plain = _on_cpu(value)
        if isinstance(plain, dict):
            return dict, (plain,)
        return (list, (plain,)) if isinstance(plain, list) else plain.__reduce_ex__(4)


def _pickled(value: Any) -> Encoded:
    file = io.BytesIO()
    try:
        _Pickler(file, protocol=4).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError):
        # A local class, or a lock among its fields: keep the fields that there are.
        tree = normalise(value, _on_cpu)
        if type(tree) is dict and set(tree) <= {CLASS_KEY, "repr"} or type(tree) is str:
            return _text(stable_repr(value))
        file = io.BytesIO()
        _Pickler(file, protocol=4).dump(map_dense(lambda dense: dense.raw, tree))
    return _read_back(".pkl", file.getvalue())


def encode(value: Any) -> Encoded:
    if bridge.is_tensor(value) and bridge.is_ordinary(value):
        return _torch(bridge.from_torch(value))
    if bridge.is_tensor(value) or isinstance(value, (dict, list, tuple)):
        kinds: list[bool] = []

        def on_tensor(tensor: Any) -> Any:
            kinds.append(bridge.is_ordinary(bridge.unwrap(tensor)[0]))
            return bridge.from_torch(tensor)

        tree = on_tensor(value) if bridge.is_tensor(value) else normalise(value, on_tensor)
        if kinds and all(kinds):
            return _torch(map_dense(_for_torch, tree))
        if kinds:
            import torch

            file = io.BytesIO()
            plain = map_dense(_as_tensor, map_dense(_for_torch, normalise(value, _on_cpu)))
            with bridge.unobserved():
                torch.save(plain, file)
            return _read_back(".pt", file.getvalue())
        if _is_json(value):
            return _whole_file(".json", json.dumps(value).encode(), tree)
    elif isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray):
        return _array(np.asarray(value))
    elif isinstance(value, (*SCALARS, np.generic)) and not isinstance(value, bytes):
        scalar = normalise(value)
        if type(scalar) in SCALARS:
            return _text(scalar)
    return _pickled(value)
