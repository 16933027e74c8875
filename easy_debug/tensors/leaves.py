"""A leaf as the index describes it."""

from __future__ import annotations

import math
from typing import Any

from easy_debug.base.text import tensor_type
from easy_debug.tensors import fingerprint
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest, digest_bytes
from easy_debug.tensors.statistics import nonfinite, statistics

Entry = dict[str, Any]
_LONGEST_INLINE = 256
NONFINITE_WORDS = {"nan": {"nan": 1}, "inf": {"inf": 1}, "-inf": {"inf": 1, "neg_inf": 1}}
_PARSERS: dict[str, Any] = {
    "int": lambda text: int(text, 0),
    "float": float,
    "complex": complex,
    "bool": "True".__eq__,
    "str": str,
    "bytes": bytes.fromhex,
    "NoneType": lambda _: None,
    "list": lambda _: [],
    "dict": lambda _: {},
}


def tensor_entry(path: str, dense: Dense) -> Entry:
    entry: Entry = {"path": path, "dtype": dense.dtype, "shape": list(dense.shape)}
    if dense.device != "cpu":
        entry["device"] = dense.device
    if dense.layout:
        entry["layout"] = dense.layout
    if not dense.is_tensor:
        entry["array"] = True
    return entry


def describe_leaf(path: str, leaf: Any, level: str = "tensor") -> Entry:
    if not isinstance(leaf, Dense):
        if isinstance(leaf, (str, bytes)):
            text = leaf if isinstance(leaf, str) else leaf.hex()
        else:
            text = hex(leaf) if type(leaf) is int and leaf.bit_length() > 512 else repr(leaf)
        entry: Entry = {"path": path, "dtype": type(leaf).__name__}
        if len(text) <= _LONGEST_INLINE:
            return entry | {"value": text}
        return entry | {"digest": digest_bytes([text.encode("utf-8", "surrogatepass")])}
    entry = tensor_entry(path, leaf)
    entry["stats"] = statistics(leaf)
    if level == "fingerprint" and leaf.raw.dtype.kind in "biufc":
        entry["digest"] = fingerprint.exact_digest(leaf)
        entry["sketch"] = fingerprint.encode_sketch(
            fingerprint.sketch(leaf, leaf.layout), entry["stats"].get("norm")
        )
    else:
        entry["digest"] = digest(leaf)
    return entry


def inline_value(entry: Entry) -> Any:
    return _PARSERS[entry["dtype"]](entry["value"])


def signature(entry: Entry) -> tuple[Any, ...]:
    """Return what is equal between leaves that were recorded as equal."""
    mark = entry.get("digest") or entry.get("value") or entry.get("sketch")
    return entry["dtype"], mark, *entry.get("shape", ())


def is_exact(entry: Entry) -> bool:
    """Whether an equal signature proves equal bits."""
    return "digest" in entry or "value" in entry


def entry_type(entry: Entry) -> str:
    return tensor_type(entry["dtype"], entry["shape"]) if "shape" in entry else entry["dtype"]


def leaf_stats(entry: Entry) -> dict[str, Any]:
    return NONFINITE_WORDS.get(entry.get("value", ""), {}) if entry["dtype"] == "float" else entry.get("stats", {})


def is_constant(entry: Entry) -> bool:
    """A mean as large as the root mean square leaves no room for spread."""
    stats = entry.get("stats", {})
    whole = abs(stats.get("mean") or 0) * math.sqrt(math.prod(entry.get("shape", ())))
    return math.isclose(whole, stats.get("norm") or 0, rel_tol=1e-5)


def is_mask(entry: Entry) -> bool:
    """Infinities among one constant, as an attention mask has."""
    stats = leaf_stats(entry)
    constant = stats.get("min", 0) == stats.get("max", 1) or stats.get("norm") == 0
    return not stats.get("nan") and constant and nonfinite(stats) < math.prod(entry.get("shape", ()))


def is_harmful(entry: Entry) -> bool:
    """Minus infinity among finite values is a masked score or the log of a zero, until it turns into worse."""
    stats = leaf_stats(entry)
    if not nonfinite(stats) or is_mask(entry):
        return False
    return nonfinite(stats) > stats.get("neg_inf", 0) or nonfinite(stats) == math.prod(entry.get("shape", ()))
