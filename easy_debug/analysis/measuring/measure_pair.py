"""The unit of work of a comparison: plain data in, plain data out, so that it can run anywhere."""

from __future__ import annotations

import math
from dataclasses import dataclass

from easy_debug.analysis.measuring.estimate import PRECISION, estimate
from easy_debug.analysis.resharding.assembly import Assembly, Fit, Whole
from easy_debug.base.errors import DamagedError, EasyDebugError, NoValueError
from easy_debug.schema.leaf import Leaf
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors import fingerprint
from easy_debug.tensors.difference import Advance, Basis, Bounds, Difference, measure
from easy_debug.tensors.trees import numbers_as_array

# So many noises may part two correct values.
_ROUNDING = 3.0
# Fits that pair the same elements in another order differ by the rounding of their sums. The likelier one then stays.
_BEYOND_ROUNDING = 0.999


@dataclass(slots=True)
class Task:
    # The ways in which source and baseline may fit together, the likeliest first.
    fits: list[Fit]
    bounds: Bounds | None = None
    # An error that no other fit needs to beat.
    good_enough: float = 0.0
    # Of its own size, how much each element may be off, where that is to be looked at.
    share: float = 0.0


@dataclass(slots=True)
class Result:
    difference: Difference | None = None
    fit: int = 0
    # The replicas of source and baseline that are furthest apart.
    variants: tuple[int, int] = (0, 0)
    # Why there is no difference.
    trouble: str = ""
    damaged: bool = False


def _no_difference(leaf: Leaf, basis: Basis) -> Difference:
    return Difference(size=leaf.size, norm=leaf.stats.norm or 0.0, nans=leaf.counts.nan, basis=basis)


def recorded_as_equal(a: Leaf, b: Leaf) -> Difference | None:
    """Return what there is to know of two leaves whose index lines already say that they are equal."""
    signature = a.signature
    if signature[1] is None or signature != b.signature or not (a.is_exact or a.stats == b.stats):
        return None
    return _no_difference(b, Basis.VALUES if a.is_exact else Basis.SKETCH)


def settled_by_index(task: Task) -> Result | None:
    """Return the result of a task that needs no value read."""
    source, baseline = task.fits[0]
    plain = source.is_single and baseline.is_single and source.variants == baseline.variants == 1
    equal = recorded_as_equal(source.leaf, baseline.leaf) if plain else None
    return Result(equal) if equal else None


def _is_number(leaf: Leaf) -> bool:
    return leaf.is_tensor or (leaf.value is not None and numbers_as_array(leaf.inline_value()) is not None)


def _of_others(source: Assembly, baseline: Assembly, variants: tuple[int, int]) -> Difference:
    """Compare text, None, and integers too long for an array."""
    leaves = [side.leaves(variant)[0] for side, variant in zip((source, baseline), variants)]
    try:
        a, b = (leaf.load() for leaf in leaves)
        a, b = (value.values().item() if hasattr(value, "raw") else value for value in (a, b))
    except NoValueError:
        return Difference(unequal=1, discrete=True)
    return Difference(unequal=int(a != b), discrete=True, pair=(a, b))


def _has_bits_of(stored: StoredLeaf, other: Leaf) -> bool:
    """A whole value has another kind of digest than a fingerprint, but that one can be made from it."""
    leaf, theirs = stored.leaf, other.digest or ""
    if not (stored.has_value and leaf.is_tensor and theirs.startswith(fingerprint.DIGEST_PREFIX)):
        return False
    try:
        return stored.portable_signature() == other.signature
    except NoValueError:
        return False


def difference_of(
    source: Assembly,
    baseline: Assembly,
    variants: tuple[int, int],
    bounds: Bounds | None,
    give_up: float = math.inf,
    advance: Advance | None = None,
    share: float = 0.0,
) -> Difference:
    a, b = source.leaves(variants[0])[0].leaf, baseline.leaves(variants[1])[0].leaf
    if source.is_single and baseline.is_single and (equal := recorded_as_equal(a, b)):
        return equal
    if not (_is_number(a) and _is_number(b)):
        return _of_others(source, baseline, variants)
    if all(leaf.has_value for leaf in (*source.leaves(variants[0]), *baseline.leaves(variants[1]))):
        try:
            return measure(
                Whole(source, variants[0]), Whole(baseline, variants[1]), bounds, give_up, advance, share
            )
        except NoValueError:
            pass
    found = estimate(source, baseline, variants, bounds)
    if source.is_single and baseline.is_single and found.error <= PRECISION:
        own, other = (side.leaves(variant)[0] for side, variant in zip((source, baseline), variants))
        if _has_bits_of(own, b) or _has_bits_of(other, a):
            return _no_difference(b, Basis.VALUES)
    return found


def badness(difference: Difference) -> tuple[int, float, int]:
    return difference.nonfinite, difference.distance, difference.unequal


def _is_near_by_chance(closest: Difference, worst: Difference, noise: float) -> bool:
    """Of a few ranks' own losses, one may lie within rounding of the whole batch's without being its replica."""
    return closest.size == 1 and not closest.discrete and closest.error <= _ROUNDING * noise < worst.error


def run_task(task: Task, advance: Advance | None = None) -> Result:
    """Find the fit that leaves the least error, and under it the replica that is worst."""
    best: tuple[int, float, int] | None = None
    result, is_doubtful = Result(), False
    for number, (source, baseline) in enumerate(task.fits):
        give_up = best[1] if best and not best[0] else math.inf
        pairs = [(n, 0) for n in range(source.variants)] + [(0, n) for n in range(1, baseline.variants)]
        try:
            by_variants = {
                pair: difference_of(source, baseline, pair, task.bounds, give_up, advance, task.share)
                for pair in pairs
            }
            closest = min(by_variants.values(), key=badness)
            # Estimates that cannot tell two fits apart must not prefer the one that says less. One number's is exact.
            margin = 0.1 if closest.is_estimate and closest.size > 1 else _BEYOND_ROUNDING
            worst = max(by_variants, key=lambda pair: badness(by_variants[pair]))
            is_worse = best is not None and badness(closest)[:2] >= (best[0], best[1] * margin)
            settles_doubt = is_doubtful and by_variants[worst].error <= _ROUNDING * task.good_enough
            if is_worse and not settles_doubt:
                continue
            best = badness(closest)
            if by_variants[worst].distance > give_up:
                by_variants[worst] = difference_of(source, baseline, worst, task.bounds)
        except NoValueError as error:
            result.trouble = str(error)
            continue
        except EasyDebugError as error:
            return Result(trouble=str(error), damaged=isinstance(error, DamagedError))
        result = Result(by_variants[worst], number, worst)
        is_doubtful = _is_near_by_chance(closest, by_variants[worst], task.good_enough)
        if closest.error <= task.good_enough and not is_doubtful:
            break
    return result
