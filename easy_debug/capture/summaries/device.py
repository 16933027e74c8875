"""Summarises a tensor on its accelerator. Nothing here waits for it but `fetch`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from easy_debug.capture.summaries import kernels
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.schema.leaf import Leaf, Mask, Stats
from easy_debug.schema.levels import Level
from easy_debug.tensors import fingerprint, masks, samples
from easy_debug.tensors.fingerprint import WIDTH
from easy_debug.tensors.statistics import finite


@dataclass
class Pending:
    """A leaf whose numbers are tensors on a device until they are fetched. Each is None if it was not asked for."""

    leaf: Leaf
    norm: Any = None
    sum: Any = None
    min: Any = None
    max: Any = None
    nan: Any = None
    inf: Any = None
    neg_inf: Any = None
    sketch: Any = None
    digest: Any = None
    samples: Any = None
    # Sketches of where it is not finite, of where it is low enough for a mask, and of the other elements.
    nonfinite_places: Any = None
    low_places: Any = None
    rest: Any = None
    rest_norm: Any = None
    rest_peak: Any = None


def _start_mask(pending: Pending, values: torch.Tensor, wide: torch.dtype) -> None:
    """Only the results tell whether there is a mask, and asking for them now would wait for the device."""
    layout, scratch = pending.leaf.layout, torch.zeros_like(values)
    for kind, mark in (
        (torch.isnan, masks.NAN),
        (torch.isposinf, masks.INFINITY),
        (torch.isneginf, masks.MINUS_INFINITY),
    ):
        scratch.masked_fill_(kind(values), mark)
    pending.nonfinite_places = kernels.sketch(scratch, layout)
    is_low = torch.nan_to_num(values, 0, 0, 0, out=scratch) <= masks.MASKED
    pending.rest = kernels.sketch(scratch.masked_fill_(is_low, 0), layout)
    pending.rest_norm = torch.linalg.vector_norm(scratch, dtype=wide)
    pending.rest_peak = scratch.abs_().amax()
    pending.low_places = kernels.sketch(scratch.zero_().masked_fill_(is_low, masks.FINITE_MASK), layout)


@unobserved
def start(
    tensor: torch.Tensor, leaf: Leaf, level: Level, exact: bool, expect_finite: bool, sampled: bool = False
) -> Pending:
    """Launch the kernels. `expect_finite` is faster, and then only notices a NaN or an infinity without counting."""
    pending = Pending(leaf)
    tensor = tensor.detach().resolve_neg()
    values = tensor if tensor.dtype in kernels.HALF else kernels.computable(tensor)
    wide = torch.float64 if values.dtype == torch.float64 else torch.float32
    is_stats = level is Level.STATS
    if sampled:
        pending.samples = kernels.samples(values, leaf.layout)
    if not is_stats:
        pending.sketch = kernels.sketch(values, leaf.layout, expect_finite)
    if not (is_stats or expect_finite) and tensor.is_floating_point():
        _start_mask(pending, values, wide)
    if not expect_finite:
        pending.nan, pending.inf, pending.neg_inf = (
            values.isnan().sum(),
            values.isinf().sum(),
            values.isneginf().sum(),
        )
        pending.min = values.nan_to_num(math.inf, math.inf, math.inf).amin()
        pending.max = values.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
        values = values.nan_to_num(0, 0, 0)
    elif is_stats or exact:
        pending.min, pending.max = torch.aminmax(values)
    if is_stats or tensor.is_cpu:  # Otherwise the sketch holds the sum.
        pending.sum = values.sum(dtype=wide)
    pending.norm = torch.linalg.vector_norm(values, dtype=wide)
    if is_stats or exact:
        pending.digest = kernels.exact_digest(tensor)
    return pending


def _rough_stats(norm: float, total: float) -> Stats:
    """Which elements and how many is not known. A norm may also just have overflowed."""
    if math.isnan(norm):
        return Stats(nan_count=1, inf_count=0, neg_inf_count=int(total == -math.inf), rough=True)
    if not math.isfinite(total):
        return Stats(nan_count=0, inf_count=1, neg_inf_count=int(total == -math.inf), rough=True)
    return Stats(rough=True)


def _stats(fetched: Pending) -> Stats:
    norm = fetched.norm.item()
    total = (fetched.sketch[WIDTH, WIDTH] if fetched.sum is None else fetched.sum).item()
    if fetched.nan is None and not math.isfinite(norm):
        return _rough_stats(norm, total)
    nan, inf, neg_inf = (int(count or 0) for count in (fetched.nan, fetched.inf, fetched.neg_inf))
    counts = (nan, inf, neg_inf) if nan or inf else (None, None, None)
    size = fetched.leaf.size - nan - inf
    if not size:
        return Stats(None, None, None, None, *counts)
    low, high = (None if bound is None else finite(bound.item()) for bound in (fetched.min, fetched.max))
    return Stats(low, high, finite(total / size), finite(norm), *counts)


@unobserved
def _bring_to_host(pendings: Sequence[Pending]) -> None:
    """Put arrays in the place of the tensors, with one copy for each device and dtype."""
    batches: dict[Any, list[tuple[Pending, str, torch.Tensor]]] = {}
    for pending in pendings:
        for name, tensor in vars(pending).items():
            if isinstance(tensor, torch.Tensor):
                batches.setdefault((tensor.device, tensor.dtype), []).append((pending, name, tensor))
    for (device, dtype), batch in batches.items():
        accelerator.synchronize(device)  # They may have been made on any stream.
        joined = torch.cat([tensor.reshape(-1) for *_, tensor in batch]).cpu()
        flat = (joined.float() if dtype in kernels.HALF else joined).numpy()
        start = 0
        for pending, name, tensor in batch:
            setattr(pending, name, flat[start : start + tensor.numel()].reshape(tuple(tensor.shape)))
            start += tensor.numel()


def _unpadded(sketch: np.ndarray) -> np.ndarray:
    return sketch[:, : WIDTH + 1].astype(np.float64)


def _mask(fetched: Pending) -> Mask | None:
    stats, places = fetched.leaf.stats, _unpadded(fetched.nonfinite_places)
    if masks.is_mask(stats.min or 0, fetched.rest_peak.item()):
        places += _unpadded(fetched.low_places)
        return masks.encode(places, _unpadded(fetched.rest), fetched.rest_norm.item())
    return masks.encode(places) if stats.nonfinite else None


def fetch(pendings: Sequence[Pending]) -> None:
    """Complete the leaves."""
    _bring_to_host(pendings)
    for fetched in pendings:
        leaf = fetched.leaf
        leaf.stats = _stats(fetched)
        if fetched.samples is not None:
            leaf.samples = samples.encode(leaf, fetched.samples)
        if fetched.digest is not None:
            leaf.digest = fingerprint.format_digest(int(fetched.digest[0]))
        if fetched.sketch is not None and not leaf.stats.rough and np.isfinite(fetched.sketch).all():
            leaf.sketch = fingerprint.encode_sketch(_unpadded(fetched.sketch), leaf.stats.norm)
        if fetched.rest is not None:
            leaf.mask = _mask(fetched)
