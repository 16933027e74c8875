"""Summarises a tensor on its accelerator. The device works on pieces, and the host adds their results up."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np
import torch

from easy_debug.capture.summaries import kernels
from easy_debug.device.isolation import unobserved
from easy_debug.device.transfer import Pending
from easy_debug.schema.leaf import Leaf, Mask, Stats
from easy_debug.schema.levels import Level
from easy_debug.tensors import fingerprint, masks, samples
from easy_debug.tensors.fingerprint import WIDTH
from easy_debug.tensors.statistics import finite

# By what they are, the results of all pieces.
Found = dict[str, list[np.ndarray]]


def norm_of(values: torch.Tensor) -> torch.Tensor:
    """A float16 norm would overflow."""
    return torch.linalg.vector_norm(values, dtype=torch.float32 if values.dtype in kernels.HALF else None)


class Summary(Pending):
    """Completes a leaf. `expect_finite` is faster, and then only notices a NaN or an infinity without counting."""

    @unobserved
    def __init__(
        self,
        tensor: torch.Tensor,
        leaf: Leaf,
        level: Level,
        exact: bool,
        expect_finite: bool,
        sampled: bool = False,
    ):
        super().__init__(tensor)
        self.leaf, self._has_sketch = leaf, level is not Level.STATS
        self._kinds: list[str] = []
        tensor, exact = tensor.detach().resolve_neg(), exact or not self._has_sketch
        if sampled:
            self._keep(samples=kernels.samples(tensor, leaf.layout))
        if exact:
            self._keep(digest=kernels.exact_digest(tensor))
        is_careful = not expect_finite and tensor.is_floating_point()
        for piece in kernels.pieces(tensor, leaf.layout, is_careful):
            values = piece.values if tensor.dtype in kernels.HALF else kernels.computable(piece.values)
            if is_careful:
                values = self._finite_part(piece, values)
            elif exact:
                self._keep(**dict(zip(("min", "max"), torch.aminmax(values))))
            self._keep(norm=norm_of(values))
            if self._has_sketch:
                self._keep(sketch=kernels.sketch_of(piece, values))
            else:
                self._keep(sum=values.sum(dtype=torch.float32 if values.dtype in kernels.HALF else None))

    def _keep(self, **results: torch.Tensor) -> None:
        self._kinds += results
        self.results += results.values()

    def _finite_part(self, piece: kernels.Piece, values: torch.Tensor) -> torch.Tensor:
        """Count and place the other elements. Only the results tell whether there are any, and asking would wait."""
        scratch = torch.zeros_like(values)
        for kind, test, mark in (
            ("nan", torch.isnan, masks.NAN),
            ("pos_inf", torch.isposinf, masks.INFINITY),
            ("neg_inf", torch.isneginf, masks.MINUS_INFINITY),
        ):
            is_so = test(values)
            self._keep(**{kind: is_so.sum(dtype=torch.int32)})
            scratch.masked_fill_(is_so, mark)
        if self._has_sketch:
            self._keep(places=kernels.sketch_of(piece, scratch))
            self._keep_mask(piece, torch.nan_to_num(values, 0, 0, 0, out=scratch))
        self._keep(min=torch.nan_to_num(values, math.inf, math.inf, math.inf, out=scratch).amin())
        self._keep(max=torch.nan_to_num(values, -math.inf, -math.inf, -math.inf, out=scratch).amax())
        return torch.nan_to_num(values, 0, 0, 0, out=scratch)

    def _keep_mask(self, piece: kernels.Piece, scratch: torch.Tensor) -> None:
        is_low = scratch <= masks.MASKED
        self._keep(rest=kernels.sketch_of(piece, scratch.masked_fill_(is_low, 0)), rest_norm=norm_of(scratch))
        self._keep(rest_peak=scratch.abs_().amax())
        self._keep(low_places=kernels.sketch_of(piece, scratch.zero_().masked_fill_(is_low, masks.FINITE_MASK)))

    def finish(self, arrays: list[np.ndarray]) -> None:
        found: Found = defaultdict(list)
        for kind, array in zip(self._kinds, arrays):
            found[kind].append(array)
        leaf = self.leaf
        with np.errstate(all="ignore"):
            sketch = _total(found["sketch"]) if self._has_sketch else None
        leaf.stats = _stats(leaf, found, sum(_numbers(found["sum"])) if sketch is None else sketch.item(-1))
        if found["samples"]:
            leaf.samples = samples.encode(leaf, found["samples"][0])
        if found["digest"]:
            leaf.digest = fingerprint.format_digest(found["digest"][0].item())
        if sketch is not None and not leaf.stats.rough and np.isfinite(sketch).all():
            leaf.sketch = fingerprint.encode_sketch(sketch, leaf.stats.norm)
        if found["rest"]:
            leaf.mask = _mask(leaf.stats, found)


def _numbers(arrays: list[np.ndarray]) -> list[float]:
    return [array.item() for array in arrays]


def _total(sketches: list[np.ndarray]) -> np.ndarray:
    return sum(each.reshape(WIDTH + 1, -1)[:, : WIDTH + 1].astype(np.float64) for each in sketches)  # type: ignore[return-value]


def _rough_stats(norms: list[float], total: float) -> Stats:
    """Which elements and how many is not known. A norm may also just have overflowed."""
    if any(map(math.isnan, norms)):
        return Stats(nan_count=1, inf_count=0, neg_inf_count=int(total == -math.inf), rough=True)
    if not math.isfinite(total):
        return Stats(nan_count=0, inf_count=1, neg_inf_count=int(total == -math.inf), rough=True)
    return Stats(rough=True)


def _stats(leaf: Leaf, found: Found, total: float) -> Stats:
    norms = _numbers(found["norm"])
    norm = math.hypot(*norms)
    if not found["nan"] and not math.isfinite(norm):
        return _rough_stats(norms, total)
    nan, positive, negative = (int(sum(_numbers(found[kind]))) for kind in ("nan", "pos_inf", "neg_inf"))
    size = leaf.size - nan - positive - negative
    counts = (nan, positive + negative, negative) if size < leaf.size else (None, None, None)
    if not size:
        return Stats(None, None, None, None, *counts)
    low, high = min(_numbers(found["min"]), default=math.nan), max(_numbers(found["max"]), default=math.nan)
    bounds = finite(low), finite(high)
    if "float" not in leaf.dtype and found["min"]:
        bounds = int(low), int(high)
    return Stats(*bounds, finite(total / size), finite(norm), *counts)


def _mask(stats: Stats, found: Found) -> Mask | None:
    places = _total(found["places"])
    if masks.is_mask(stats.min or 0, max(_numbers(found["rest_peak"]))):
        length = math.hypot(*_numbers(found["rest_norm"]))
        return masks.encode(places + _total(found["low_places"]), _total(found["rest"]), length)
    return masks.encode(places) if stats.nonfinite else None
