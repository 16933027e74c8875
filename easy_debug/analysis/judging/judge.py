"""Tells a bug from rounding: a cause is a place where the error out is far above the error in."""

from __future__ import annotations

import math
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.measuring.estimate import PRECISION
from easy_debug.analysis.measuring.tasks import Result, Task, run_task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding.assembly import Assembly, Whole
from easy_debug.analysis.timeline.order import PASSES
from easy_debug.tensors import dtypes
from easy_debug.tensors.dense import BLOCK, blocks, norm
from easy_debug.tensors.difference import Difference
from easy_debug.tensors.fingerprint import WIDTH

# Correct outputs were measured to jump by up to 2x over all errors before them, and faulty ones by 4.4x or more.
JUMP = 3.0
# The loss and the backward pass subtract nearly equal numbers, which magnifies the forward error.
GRADIENT_JUMP = 8.0
# The largest error of a single element may be this many tolerances of the largest element.
PEAK = 8.0
# Past this incoming error, a fault would pass as its consequence.
DRIFT, DRIFT_IN_FLOORS = 0.1, 1000
# What Adam may do to a bias whose gradient is all rounding: to the bias, and unseen by its norm to the outputs.
_UNKNOWN_UPDATE, _UNSEEN_UPDATE = 0.02, 3e-4
# An error like that of a forgotten factor of 2 is never called close, whatever came in.
_HALVED = 0.45
_FLOAT32 = dtypes.noise("float32")
_GRADIENT = re.compile("grad", re.IGNORECASE)
_WEIGHT = re.compile(r"(weight|bias)(_\w+)?$")


@dataclass(slots=True)
class Ruling:
    wrong: bool = False
    # The relative error as it was judged, and the most that would have passed.
    error: float = 0.0
    limit: float = 0.0
    # The rule that was broken: "exact", "bounds", "nonfinite", "error" or "element".
    rule: str = "error"
    drifted: bool = False
    # Whether it was judged against its update, and not against its own size.
    by_update: bool = False


def _is_bfloat16(value: float) -> bool:
    """Whether it has at most 8 significant bits, and more than a round number such as 1/64."""
    fraction = math.frexp(value)[0]
    return (fraction * 256).is_integer() and not (fraction * 4).is_integer()


def _dtype_noise(whole: Assembly, found: Difference, in_a_run: bool) -> float:
    dtype = whole.entry["dtype"]
    if dtype not in ("float", "complex"):
        return dtypes.noise(dtype)
    # A Python float is usually a float32 that went through item().
    values = [float(leaf.entry["value"]) for leaf in whole.leaves() if "value" in leaf.entry and dtype == "float"]
    if in_a_run and values and all(map(_is_bfloat16, values)) and not all((16 * x).is_integer() for x in values):
        return dtypes.noise("bfloat16")
    with np.errstate(all="ignore"):
        narrow = all(isinstance(x, float) and float(np.float32(x)) == x for x in found.pair or ())
    return _FLOAT32 if in_a_run or narrow else 1e-7


def _module(pair: Pair) -> tuple[str, str]:
    return pair.phase, pair.path.rpartition(".")[0]


class Judge:
    """Is shown the pairs of each step in the order of execution."""

    def __init__(self, options: Options):
        self.options = options
        self.drifted_at: int | None = None
        self.drifted = False
        # Whether the two sides compute in different ways, so that anything may hold rounding.
        self.unlike = False
        self._coarsest = self._behind_gradients = 0.0
        self._inexact = False
        # The largest errors so far: in this step's passes, and in all dumps.
        self._forward = self._backward = self._gradients = self._peak = self._weights = self._dumps = 0.0
        self._earlier_forward = 0.0
        self._kinks = False
        self._optimizer = ""
        self._gradient_errors: dict[str, float] = {}
        self._module_errors: dict[str, float] = {}
        self._previous: dict[Any, tuple[Difference, tuple[Assembly, Assembly]]] = {}
        self._siblings: dict[tuple[str, str], tuple[int, float]] = {}
        self._typical: dict[str, float] = {}

    def start_step(self, pairs: Sequence[Pair]) -> None:
        self._earlier_forward = max(self._earlier_forward, self._forward)
        self._forward = self._backward = self._gradients = self._peak = self._weights = 0.0
        self._siblings, self._module_errors = {}, {}
        sizes: dict[str, list[float]] = {}
        for pair in pairs:
            found = [result.difference for result in pair.results if result.difference]
            if pair.phase in ("param", "grad", "dump", "") and (size := sum(d.size for d in found)):
                rms = math.hypot(*(d.norm for d in found)) / math.sqrt(size)
                if len(pair.tasks[0].fits[0][1].shape) > 1:
                    self._siblings[_module(pair)] = max(self._siblings.get(_module(pair), (0, 0.0)), (size, rms))
                    sizes.setdefault(pair.phase, []).append(rms)
            if pair.record and pair.phase in ("input", "output"):
                has_zeros = any(
                    e.get("stats", {}).get("min") == 0 and dtypes.noise(e["dtype"]) for e in pair.record.leaves
                )
                self._kinks |= has_zeros or bool(re.search("ReLU|MaxPool", pair.record.line.get("type", "")))
        self._typical = {phase: statistics.median(values) for phase, values in sizes.items()}

    def rule(self, pair: Pair, task: Task, result: Result, noise: float | None = None) -> Ruling:
        """`noise` is the relative error of a third, correct run."""
        found, (source, baseline) = result.difference, task.fits[result.fit]
        assert found is not None
        own = max(_dtype_noise(side, found, pair.step is not None) for side in (source, baseline))
        if pair.phase == "optimizer" and pair.record:
            self._optimizer = pair.record.line.get("type", "")
        slot = (pair.key, pair.leaf, tuple(source.ranks[:1]))
        previous = self._previous.get(slot)
        if pair.phase in ("param", "buffer", "dump"):
            self._previous[slot] = (found, (source, baseline))
        # Equal activations still say what the gradients were computed in. An equal dump may be unrelated.
        if pair.phase in PASSES:
            self._coarsest = max(self._coarsest, own, pair.arithmetic)
        elif pair.phase == "dump" and self.unlike:
            self._behind_gradients = max(self._behind_gradients, own, pair.arithmetic)
        if not found.unequal:
            if pair.phase == "grad":
                self._gradient_errors.setdefault(pair.path, 0.0)
            return Ruling(limit=JUMP * max(own, self._coarsest))
        if fixed := self._by_flags(pair, found):
            return fixed
        if pair.phase not in ("param", "buffer"):
            own = max(own, pair.arithmetic)
        own = max(own, PRECISION * (found.basis != "values"))
        ruling = self._by_context(pair, (source, baseline), result, own, previous)
        if (
            ruling.wrong
            and pair.phase in ("dump", "")
            and (hidden := _widened_from((source, baseline), result)) > own
        ):
            own = hidden
            ruling = self._by_context(pair, (source, baseline), result, own, previous)
        if noise and found.norm:
            measured = max(JUMP * noise, min(own, _FLOAT32))
            # A few elements say little about their own noise.
            if found.size >= 32 or ruling.wrong:
                ruling = Ruling(found.error > measured, found.error, measured)
        if not ruling.wrong:
            self._take_in(pair, found, ruling, own)
        return ruling

    def _by_flags(self, pair: Pair, found: Difference) -> Ruling | None:
        if found.nonfinite:
            return Ruling(True, found.error, rule="nonfinite")
        if found.discrete:
            return Ruling(found.basis == "values" or found.outside > 0, found.error, rule="exact")
        if self.options.exact:
            return Ruling(found.basis == "values" or found.distance > 0, found.error, rule="exact")
        if (limit := self.options.tolerance(pair.key.name, pair.leaf)) is not None:
            return Ruling(found.error > limit, found.error, limit)
        if self.options.bounds:
            return Ruling(found.outside > 0, found.error, rule="bounds")
        return Ruling(found.error > 1e-6, found.error, 1e-6) if pair.phase == "optimizer" else None

    def _is_gradient(self, pair: Pair) -> bool:
        return pair.phase == "grad" or (pair.phase in ("dump", "") and bool(_GRADIENT.search(pair.path)))

    def _neighbours(self, pair: Pair, found: Difference, dims: int) -> float:
        """Return the norm that the leaf would have at the scale of those around it."""
        sibling = self._siblings.get(_module(pair), (0, 0.0))[1] if dims < 2 else 0.0
        typical = self._typical.get(pair.phase, 0.0)
        if pair.phase == "param":
            return max(sibling, 0.5 * typical) * math.sqrt(found.size)
        if pair.phase == "grad":
            return max(sibling, 0.1 * typical) * math.sqrt(found.size)
        # Here nothing but its name says that a leaf is a bias whose gradient is all rounding.
        is_noise = "bias" in pair.path and found.rms < 0.05 * sibling and (self._inexact or self.unlike)
        return sibling * math.sqrt(found.size) if is_noise else 0.0

    def _by_context(
        self, pair: Pair, fit: tuple[Assembly, Assembly], result: Result, own: float, previous: Any
    ) -> Ruling:
        found, phase = result.difference, pair.phase
        assert found is not None
        floor = max(own, self._coarsest, self._behind_gradients * self._is_gradient(pair))
        scale, incoming = found.norm, max(self._forward, self._weights)
        if phase in ("param", "buffer"):
            limit = JUMP * own
            if phase == "buffer" and previous:
                limit = JUMP * max(floor, self._earlier_forward, min(previous[0].error, DRIFT))
        elif phase in ("grad_output", "grad"):
            limit = max(GRADIENT_JUMP * max(floor, incoming), JUMP * max(self._backward, self._gradients))
            if self._kinks and incoming and (found.basis != "values" or not self._backward):
                limit += math.sqrt(10 * min(incoming, _FLOAT32))
        elif phase in ("dump", ""):
            incoming = max(incoming, self._dumps, self._backward)
            limit = JUMP * max(floor, incoming)
            if self._is_gradient(pair):
                limit = max(GRADIENT_JUMP * max(floor, incoming), JUMP * self._gradients)
            elif phase == "dump" and not previous and self.unlike and pair.path.endswith("bias"):
                # Adam may already have moved it by a gradient that is all rounding, and the update is not known.
                limit = max(limit, _UNKNOWN_UPDATE)
            if previous and found.size < 8:  # It may be passing through zero.
                scale = max(scale, previous[0].norm)
        else:
            limit = JUMP * max(floor, incoming, self._module_errors.get(pair.key.name, 0.0))
        if phase in ("grad", "dump", ""):
            scale = max(scale, self._neighbours(pair, found, len(fit[1].shape)))
        if found.basis != "values":
            # A sketch has 256 samples of a matrix's error, but 16 of a vector's, as the column sums have.
            is_matrix = min(found.size // (columns := max(fit[1].shape[-1:] or (1,)) or 1), columns) >= WIDTH
            limit *= (1.1 if is_matrix else 1.5) if found.basis == "sketch" else 3.0
        error = found.distance / scale if scale else math.inf if found.distance else 0.0
        ruling = Ruling(error > limit, error, limit)
        hides_a_fault = _HALVED < error <= limit and phase != "param"
        if not ruling.wrong and self._element_stands_out(pair, found, limit, scale):
            ruling.wrong, ruling.rule = True, "element"
        if ruling.wrong and previous and (phase == "param" or (phase == "dump" and _WEIGHT.search(pair.path))):
            self._allow_for_update(pair, found, ruling, fit, previous, own)
        if ruling.wrong and phase == "grad_output" and incoming and found.basis == "values":
            ruling.wrong = not _only_kinks(fit, result, limit, incoming)
        if ruling.wrong and incoming and self._is_gradient(pair) and len(fit[1].shape) == 1:
            ruling.wrong = not _only_outlying_channels(fit, result, limit)
        adrift = incoming > max(min(DRIFT, DRIFT_IN_FLOORS * floor), 1e-6)
        if hides_a_fault or (adrift and phase not in ("param", "buffer")):
            self.drifted_at = self.drifted_at if self.drifted else pair.step
            self.drifted = True
        if self.drifted:
            ruling.wrong, ruling.drifted = False, True
        return ruling

    def _element_stands_out(self, pair: Pair, found: Difference, limit: float, scale: float) -> bool:
        """One wrong element in a large tensor hardly moves its L2 error."""
        if found.pair is None or pair.phase in ("grad", "grad_output") or self._is_gradient(pair):
            return False
        rms = scale / math.sqrt(found.size)
        if found.largest > max(PEAK * limit, JUMP * self._peak) * max(found.peak, rms):
            return True
        # Rounding touches most elements. Where it has not, each can be judged by its own size.
        return 100 * found.unequal <= found.size and found.largest > 2 * limit * max(abs(found.pair[1]), rms)

    def _allow_for_update(
        self,
        pair: Pair,
        found: Difference,
        ruling: Ruling,
        now: tuple[Assembly, Assembly],
        previous: Any,
        own: float,
    ) -> None:
        """A parameter may differ by what it differed before, and by what rounding did to its update."""
        before, then = previous
        recorded = self._gradient_errors.get(pair.path) if pair.phase == "param" else None
        gradient = (
            JUMP * max(self._coarsest, self._behind_gradients, own, self._dumps)
            if recorded is None
            else max(recorded, own)
        )
        if not (self._inexact or self.unlike) or [side.shape for side in then] != [side.shape for side in now]:
            return
        # A gradient that is all rounding moves the two sides by different amounts.
        is_noise = gradient > 0.5 or (recorded is None and len(now[1].shape) < 2)
        updates = [run_task(Task([sides])).difference for sides in zip(now, then)]
        if updates[0] is None or updates[1] is None:
            return
        update = max(updates[0], updates[1], key=lambda its: its.distance) if is_noise else updates[1]
        # Adam takes a full step in the direction of a gradient's sign, however small the gradient.
        adaptive = self._optimizer != "SGD"
        share = min(JUMP * (math.sqrt(gradient) if adaptive else gradient), 2.0)
        share = max(share, 1.2) if adaptive and len(now[1].shape) < 2 else share
        longest = update.largest if update.basis == "values" else update.distance / math.sqrt(update.size)
        allowed = 1.2 * before.distance + share * update.distance + own * found.norm + 4 * longest * adaptive
        allowed *= 1.0 if found.basis == "values" else 1.3
        step = 2 * before.largest + (2.5 if adaptive else share) * longest + PEAK * JUMP * own * found.peak
        ruling.limit = max(ruling.limit, allowed / found.norm if found.norm else 0.0)
        ruling.by_update = True
        ruling.wrong = found.distance > allowed or found.largest > step
        ruling.rule = "element" if ruling.error <= ruling.limit else "error"

    def _take_in(self, pair: Pair, found: Difference, ruling: Ruling, own: float) -> None:
        phase, error = pair.phase, ruling.error if math.isfinite(ruling.error) else 0.0
        self._inexact = True
        self._coarsest = max(self._coarsest, own)
        if found.basis in ("sums", "norm", "stats"):  # These fall short of the true error.
            error = max(error, min(own, 0.01))
        if phase == "param":
            dims = len(pair.tasks[0].fits[0][1].shape)
            # A bias's error weighs as much as that of one column of its weight, if the inputs are of size 1.
            size, rms = self._siblings.get(_module(pair), (0, 0.0)) if dims < 2 else (0, 0.0)
            scale = max(found.norm, self._neighbours(pair, found, dims), 0.3 * rms * math.sqrt(size))
            self._weights = max(self._weights, found.distance / (scale or 1))
            if found.basis in ("sums", "norm") and pair.path in self._gradient_errors:
                self._weights = max(self._weights, _UNSEEN_UPDATE)
            if dims > 1:
                module = _module(pair)[1]
                self._module_errors[module] = max(self._module_errors.get(module, 0.0), error)
        elif phase == "grad_output":
            self._backward = max(self._backward, error)
        elif self._is_gradient(pair):
            if len(pair.tasks[0].fits[0][1].shape) > 1:
                self._gradients = max(self._gradients, error)
            worst = max(self._gradient_errors.get(pair.path, 0.0), min(found.error, 1.0))
            self._gradient_errors[pair.path] = worst
        elif phase in ("dump", ""):
            if _WEIGHT.search(pair.path) and (sibling := self._siblings.get(_module(pair))):
                error = min(error, found.distance / (sibling[1] * math.sqrt(found.size) or 1))
            self._dumps = max(self._dumps, error)
        elif phase != "buffer":
            self._forward = max(self._forward, error)
        if found.peak and phase != "param" and not self._is_gradient(pair):
            self._peak = max(self._peak, min(found.largest / found.peak, PEAK * error))


def _only_kinks(fit: tuple[Assembly, Assembly], result: Result, limit: float, incoming: float) -> bool:
    """Whether the error lies in the few elements where rounding tipped a ReLU or a max the other way."""
    found = result.difference
    assert found is not None
    source, baseline = (Whole(side, variant) for side, variant in zip(fit, result.variants))
    tipped, rest = 0, 0.0
    for box in blocks(baseline.shape):
        a, b = source.read(box).ravel(), baseline.read(box).ravel()
        gap = np.nan_to_num(a - b)
        # The gradient is switched off on one side, or passes a leaky slope.
        kink = np.abs(gap) > 0.7 * np.maximum(np.abs(a), np.abs(b))
        kink &= (np.abs(gap) > limit * found.rms) & (a * b >= 0)
        tipped += int(np.count_nonzero(kink))
        rest = math.hypot(rest, norm(gap[~kink]))
    return tipped <= 4 + 4 * incoming * found.size and rest <= limit * found.norm


def _only_outlying_channels(fit: tuple[Assembly, Assembly], result: Result, limit: float) -> bool:
    """Trained models have a few huge channels, in which a norm's gradient magnifies rounding by the root of its width."""
    found = result.difference
    assert found is not None
    if not 100 <= found.size <= BLOCK or found.error > min(limit * math.sqrt(found.size) / 4, 1.0):
        return False
    if found.basis != "values":
        return found.error < 0.75
    a, b = (Whole(side, variant).read((slice(0, found.size),)) for side, variant in zip(fit, result.variants))
    usual = np.argsort(np.abs(a - b))[: -(found.size // 50)]
    return norm((a - b)[usual]) <= limit * norm(b[usual])


def _widened_from(fit: tuple[Assembly, Assembly], result: Result) -> float:
    """Return the noise of the half dtype that a float32 side came from, as autocast's gradients do, or 0."""
    found = result.difference
    assert found is not None
    if found.basis != "values" or 2 * found.unequal < found.size or found.size < 32 or found.error > 0.2:
        return 0.0
    for side, variant in zip(fit, result.variants):
        if side.entry["dtype"] == "float32":
            values = np.asarray(Whole(side, variant).read(next(blocks(side.shape))), np.float32).ravel()
            values = values[np.isfinite(values)].astype(np.float64)
            fractions = np.frexp(values)[0]
            # Round numbers fit any dtype, and say nothing.
            if len(np.unique(fractions)) >= 16 and (values * 64 % 1).any():
                for dtype, bits in (("bfloat16", 8), ("float16", 11)):
                    if not (fractions * 2**bits % 1).any():
                        return dtypes.noise(dtype)
    return 0.0
