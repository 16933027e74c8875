"""Tells a bug from rounding: a cause is a place where the error out is far above the error in."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.judging import allowances
from easy_debug.analysis.judging.neighbours import Neighbours, module_of
from easy_debug.analysis.judging.precision import FLOAT32, dtype_noise, widened_from
from easy_debug.analysis.judging.ruling import JUMP, PEAK, Measurement, Ruling
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.measuring.estimate import PRECISION
from easy_debug.analysis.options import Options
from easy_debug.schema.roles import PARAMETER_GRADIENTS, PASS_ROLES, Role, StepPart
from easy_debug.tensors import dtypes
from easy_debug.tensors.difference import Basis, Difference
from easy_debug.tensors.fingerprint import WIDTH

# The loss and the backward pass subtract nearly equal numbers, which magnifies the forward error.
_GRADIENT_JUMP = 8.0
# Past this incoming error, a fault would pass as its consequence.
_DRIFT, _DRIFT_IN_FLOORS, _LEAST_DRIFT = 0.1, 1000, 1e-6
# What Adam may do to a bias whose gradient is all rounding: to the bias, and unseen by its norm to the outputs.
_UNKNOWN_UPDATE, _UNSEEN_UPDATE = 0.02, 3e-4
# An error like that of a forgotten factor of 2 is never called close, whatever came in.
_HALVED = 0.45
# An optimizer's settings are Python floats, which a schedule may compute in another order.
_SETTINGS_TOLERANCE = 1e-6
# A sketch has 256 samples of a matrix's error, but 16 of a vector's. The other estimates are rougher still.
_SKETCH_OF_MATRIX, _SKETCH_OF_VECTOR, _ROUGH_ESTIMATE = 1.1, 1.5, 3.0
# Fewer elements say little about their own noise, and still fewer may be passing through zero together.
_ENOUGH_FOR_NOISE, _ENOUGH_FOR_SCALE = 32, 8
_GRADIENT = re.compile("grad", re.IGNORECASE)
_WEIGHT = re.compile(r"(weight|bias)(_\w+)?$")
_KINKED = re.compile("ReLU|MaxPool")


@dataclass
class _StepErrors:
    """The largest relative errors that have passed so far in one step."""

    weights: float = 0.0
    forward: float = 0.0
    backward: float = 0.0
    gradients: float = 0.0
    # Of one element, against the largest of its tensor.
    peak: float = 0.0
    of_module: dict[str, float] = field(default_factory=dict)


def _is_gradient(pair: Pair) -> bool:
    return pair.role in PARAMETER_GRADIENTS or (pair.role.traits.freeform and bool(_GRADIENT.search(pair.path)))


def _has_kink(pair: Pair) -> bool:
    if pair.stored is None or pair.role.traits.part is not StepPart.FORWARD:
        return False
    is_clipped = any(leaf.stats.min == 0 and dtypes.noise(leaf.dtype) for leaf in pair.stored.leaves)
    return is_clipped or bool(_KINKED.search(pair.stored.record.owner_type))


def _estimate_margin(measured: Measurement) -> float:
    difference = measured.difference
    if difference.basis is not Basis.SKETCH:
        return _ROUGH_ESTIMATE if difference.is_estimate else 1.0
    columns = (measured.fit[1].shape or (1,))[-1] or 1
    return _SKETCH_OF_MATRIX if min(difference.size // columns, columns) >= WIDTH else _SKETCH_OF_VECTOR


def _relative(distance: float, scale: float) -> float:
    if not distance:
        return 0.0
    return distance / scale if scale else math.inf


class Judge:
    """Is shown the pairs of each step in the order of execution."""

    def __init__(self, options: Options):
        self.options = options
        self.drifted = False
        self.drifted_at: int | None = None
        # Whether the two sides compute in different ways, so that anything may hold rounding.
        self.unlike = False
        self._has_rounded = self._has_kinks = False
        self._is_adaptive = True
        # The noise of the coarsest arithmetic seen: anywhere, and in dumps that may have fed gradients.
        self._coarsest = self._behind_gradients = 0.0
        self._step = _StepErrors()
        self._neighbours = Neighbours()
        # The largest errors of all steps: in forward passes before this step, in dumps, and of each gradient.
        self._earlier_forward = self._dumps = 0.0
        self._gradient_errors: dict[str, float] = {}
        # The largest error of each parameter and of its gradient, passed or not, by role and name.
        self._largest: dict[tuple[Role, str], float] = {}
        self._previous: dict[Hashable, Measurement] = {}

    def start_step(self, pairs: Sequence[Pair]) -> None:
        self._earlier_forward = max(self._earlier_forward, self._step.forward)
        self._step, self._neighbours = _StepErrors(), Neighbours(pairs)
        self._has_kinks = self._has_kinks or any(map(_has_kink, pairs))

    def rule(self, pair: Pair, measured: Measurement, measured_noise: float | None = None) -> Ruling:
        """`measured_noise` is the relative error of a third, correct run."""
        difference = measured.difference
        if pair.role is Role.RESULT:  # These are the weights with which the next step would have begun.
            pair = replace(pair, site=pair.site._replace(role=Role.PARAM))
        noise = max(dtype_noise(side, difference, pair.step is not None) for side in measured.fit)
        previous = self._observe(pair, measured, noise)
        if not difference.unequal:
            return Ruling(limit=JUMP * max(noise, self._coarsest))
        fixed = self._by_flags(pair, difference)
        # A tolerance that was meant for a gradient is too tight for its square.
        if pair.role is Role.OPTIMIZER_STATE and not (difference.nonfinite or self.options.exact):
            return (
                fixed
                if fixed and not fixed.wrong
                else self._rule_on_moment(pair, measured, max(noise, measured_noise or 0))
            )
        if fixed:
            return fixed
        if pair.role is Role.PARAM and pair.is_incidental and previous is None and self._has_rounded:
            return self._rule_on_new_copy(difference, noise)
        return self._rule_by_noise(pair, measured, noise, previous, measured_noise)

    def _rule_on_new_copy(self, difference: Difference, noise: float) -> Ruling:
        """A copy of a model holds the errors of all updates before it was made."""
        errors = (error for (role, _), error in self._largest.items() if role is Role.PARAM)
        limit = JUMP * max(noise, *errors, 0.0)
        return Ruling(difference.error > limit, difference.error, limit, by_update=True)

    def _rule_by_noise(
        self,
        pair: Pair,
        measured: Measurement,
        noise: float,
        previous: Measurement | None,
        measured_noise: float | None,
    ) -> Ruling:
        difference = measured.difference
        if pair.role not in (Role.PARAM, Role.BUFFER):
            noise = max(noise, pair.arithmetic)
        if difference.is_estimate:
            noise = max(noise, PRECISION)
        ruling = self._by_context(pair, measured, noise, previous)
        if ruling.wrong and pair.role.traits.freeform and (hidden := widened_from(measured)) > noise:
            noise = hidden
            ruling = self._by_context(pair, measured, noise, previous)
        if measured_noise and difference.norm and (difference.size >= _ENOUGH_FOR_NOISE or ruling.wrong):
            limit = max(JUMP * measured_noise, min(noise, FLOAT32))
            ruling = Ruling(difference.error > limit, difference.error, limit)
        if not ruling.wrong and pair.role is not Role.LOSS:
            self._take_in(pair, difference, ruling, noise)
        return ruling

    def _rule_on_moment(self, pair: Pair, measured: Measurement, noise: float) -> Ruling:
        """A master may be off as far as its parameter, and a moment as far as the gradients that it sums or squares."""
        difference, name = measured.difference, pair.site.name
        if pair.leaf == "step":
            return Ruling(difference.error > _SETTINGS_TOLERANCE, difference.error, _SETTINGS_TOLERANCE)
        floor = max(noise, self._coarsest, PRECISION)
        if pair.leaf == "master":
            limit = JUMP * max(floor, self._largest.get((Role.PARAM, name), 0.0))
        else:
            fed = max(floor, self._largest.get((Role.GRAD, name), 0.0), self._step.gradients, self._step.weights)
            limit = 2 * _GRADIENT_JUMP * fed + (JUMP * fed) ** 2
        limit *= _estimate_margin(measured)
        is_wrong = difference.error > limit and not self.drifted
        return Ruling(is_wrong, difference.error, limit, drifted=self.drifted, by_update=True)

    def _observe(self, pair: Pair, measured: Measurement, noise: float) -> Measurement | None:
        """Learn what any pair tells, equal or not. Return its measurement of the step before."""
        role = pair.role
        if role is Role.OPTIMIZER and pair.stored:
            self._is_adaptive = pair.stored.record.owner_type != "SGD"
        if role in (Role.PARAM, Role.GRAD) and not pair.is_incidental:
            known = self._largest.get((role, pair.site.name), 0.0)
            self._largest[role, pair.site.name] = max(known, measured.difference.error)
        if role is Role.GRAD and not measured.difference.unequal:
            self._gradient_errors.setdefault(pair.path, 0.0)
        # Equal activations still say what the gradients were computed in. An equal dump may be unrelated.
        if role in PASS_ROLES:
            self._coarsest = max(self._coarsest, noise, pair.arithmetic)
        elif role is Role.DUMP and self.unlike:
            self._behind_gradients = max(self._behind_gradients, noise, pair.arithmetic)
        if role not in (Role.PARAM, Role.BUFFER, Role.DUMP):
            return None
        # A validation's weights are the same weights.
        site = pair.site if role is Role.DUMP else pair.site._replace(lane="")
        key = (site, pair.leaf, tuple(measured.fit[0].ranks[:1]))
        previous, self._previous[key] = self._previous.get(key), measured
        return previous

    def _by_flags(self, pair: Pair, difference: Difference) -> Ruling | None:
        error, is_known = difference.error, not difference.is_estimate
        if difference.nonfinite:
            return Ruling(True, error, test=Test.NONFINITE)
        if difference.discrete:
            return Ruling(is_known or difference.outside > 0, error, test=Test.EXACT)
        if self.options.exact:
            return Ruling(is_known or difference.distance > 0, error, test=Test.EXACT)
        if (limit := self.options.tolerance(pair.site.name, pair.leaf)) is not None:
            return Ruling(error > limit, error, limit)
        if self.options.bounds:
            return Ruling(difference.outside > 0, error, test=Test.BOUNDS)
        if pair.role is Role.OPTIMIZER:
            return Ruling(error > _SETTINGS_TOLERANCE, error, _SETTINGS_TOLERANCE)
        return None

    def _incoming(self, pair: Pair) -> float:
        incoming = max(self._step.forward, self._step.weights)
        return max(incoming, self._dumps, self._step.backward) if pair.role.traits.freeform else incoming

    def _limit(
        self, pair: Pair, difference: Difference, noise: float, floor: float, previous: Measurement | None
    ) -> float:
        role, step, incoming = pair.role, self._step, self._incoming(pair)
        if role is Role.BUFFER and previous:
            return JUMP * max(floor, self._earlier_forward, min(previous.difference.error, _DRIFT))
        if role in (Role.PARAM, Role.BUFFER):
            return JUMP * noise
        if role.traits.gradient:
            limit = max(_GRADIENT_JUMP * max(floor, incoming), JUMP * max(step.backward, step.gradients))
            # Tipped elements cannot be counted in an estimate, nor seen if no output's gradient was recorded.
            if self._has_kinks and (difference.is_estimate or not step.backward):
                limit += math.sqrt(10 * min(incoming, FLOAT32))
            return limit
        if not role.traits.freeform:
            return JUMP * max(floor, incoming, step.of_module.get(pair.site.name, 0.0))
        if _is_gradient(pair):
            return max(_GRADIENT_JUMP * max(floor, incoming), JUMP * step.gradients)
        if role is Role.DUMP and not previous and self.unlike and pair.path.endswith("bias"):
            # Adam may already have moved it by a gradient that is all rounding, and the update is not known.
            return max(JUMP * max(floor, incoming), _UNKNOWN_UPDATE)
        return JUMP * max(floor, incoming)

    def _norm_by_neighbours(self, pair: Pair, difference: Difference, dims: int) -> float:
        """Return the norm that the leaf would have at the scale of those around it."""
        rms = self._neighbours.sibling(pair).rms if dims < 2 else 0.0
        if pair.role is Role.PARAM:
            rms = max(rms, 0.5 * self._neighbours.typical_rms(pair.role))
        elif pair.role in PARAMETER_GRADIENTS:
            rms = max(rms, 0.1 * self._neighbours.typical_rms(pair.role))
        # Here nothing but its name says that a leaf is a bias whose gradient is all rounding.
        elif not ("bias" in pair.path and difference.rms < 0.05 * rms and (self._has_rounded or self.unlike)):
            return 0.0
        return rms * math.sqrt(difference.size)

    def _scale(self, pair: Pair, measured: Measurement, previous: Measurement | None) -> float:
        """Return the norm that the error is relative to."""
        difference, is_freeform = measured.difference, pair.role.traits.freeform
        scale = difference.norm
        if is_freeform and previous and difference.size < _ENOUGH_FOR_SCALE:
            scale = max(scale, previous.difference.norm)
        if pair.role is Role.LOSS and difference.size == 1:
            scale = max(scale, self._neighbours.loss_scale)
        if is_freeform or pair.role in PARAMETER_GRADIENTS:
            scale = max(scale, self._norm_by_neighbours(pair, difference, measured.dims))
        return scale

    def _by_context(self, pair: Pair, measured: Measurement, noise: float, previous: Measurement | None) -> Ruling:
        difference, role = measured.difference, pair.role
        floor = max(noise, self._coarsest, self._behind_gradients if _is_gradient(pair) else 0.0)
        limit = self._limit(pair, difference, noise, floor, previous) * _estimate_margin(measured)
        scale = self._scale(pair, measured, previous)
        error = _relative(difference.distance, scale)
        ruling = Ruling(error > limit, error, limit)
        if not ruling.wrong and self._element_stands_out(pair, difference, limit, scale):
            ruling.wrong, ruling.test = True, Test.ELEMENT
        if ruling.wrong:
            self._make_allowances(ruling, pair, measured, noise, previous)
        hides_a_fault = _HALVED < error <= limit and role is not Role.PARAM
        is_adrift = self._incoming(pair) > max(min(_DRIFT, _DRIFT_IN_FLOORS * floor), _LEAST_DRIFT)
        if not self.drifted and (hides_a_fault or (is_adrift and role not in (Role.PARAM, Role.BUFFER))):
            self.drifted, self.drifted_at = True, pair.step
        if self.drifted:
            ruling.wrong, ruling.drifted = False, True
        return ruling

    def _element_stands_out(self, pair: Pair, difference: Difference, limit: float, scale: float) -> bool:
        """One wrong element in a large tensor hardly moves its L2 error."""
        if difference.pair is None or pair.role.traits.gradient or _is_gradient(pair):
            return False
        rms = scale / math.sqrt(difference.size)
        if difference.largest > max(PEAK * limit, JUMP * self._step.peak) * max(difference.peak, rms):
            return True
        # Rounding touches most elements. Where it has not, each can be judged by its own size.
        is_rare = 100 * difference.unequal <= difference.size
        return is_rare and difference.largest > 2 * limit * max(abs(difference.pair[1]), rms)

    def _make_allowances(
        self, ruling: Ruling, pair: Pair, measured: Measurement, noise: float, previous: Measurement | None
    ) -> None:
        incoming, limit = self._incoming(pair), ruling.limit
        is_weight = pair.role is Role.PARAM or (pair.role is Role.DUMP and _WEIGHT.search(pair.path))
        if is_weight and previous and (self._has_rounded or self.unlike):
            recorded = self._gradient_errors.get(pair.path) if pair.role is Role.PARAM else None
            assumed = JUMP * max(self._coarsest, self._behind_gradients, noise, self._dumps)
            gradient_error = assumed if recorded is None else max(recorded, noise)
            allowances.allow_for_update(
                ruling, measured, previous, noise, gradient_error, recorded is not None, self._is_adaptive
            )
        if not (ruling.wrong and incoming):
            return
        if pair.role is Role.GRAD_OUTPUT and not measured.difference.is_estimate:
            ruling.wrong = not allowances.only_kinks(measured, limit, incoming)
        elif _is_gradient(pair) and measured.dims == 1:
            ruling.wrong = not allowances.only_outlying_channels(measured, limit)

    def _take_in(self, pair: Pair, difference: Difference, ruling: Ruling, noise: float) -> None:
        """Let an error that has passed loosen what follows."""
        role, step = pair.role, self._step
        error = ruling.error if math.isfinite(ruling.error) else 0.0
        self._has_rounded = True
        self._coarsest = max(self._coarsest, noise)
        if difference.basis in (Basis.SUMS, Basis.NORM, Basis.STATS):  # These fall short of the true error.
            error = max(error, min(noise, 0.01))
        if role is Role.PARAM:
            self._take_in_weight(pair, difference, error)
            return
        if _is_gradient(pair):
            self._take_in_gradient(pair, difference, error)
            return
        if role is Role.GRAD_OUTPUT:
            step.backward = max(step.backward, error)
        elif role.traits.freeform:
            sibling = self._neighbours.sibling(pair)
            if sibling.size and _WEIGHT.search(pair.path):
                error = min(error, difference.distance / (sibling.rms * math.sqrt(difference.size) or 1))
            self._dumps = max(self._dumps, error)
        elif role is not Role.BUFFER:
            step.forward = max(step.forward, error)
        if difference.peak:
            step.peak = max(step.peak, min(difference.largest / difference.peak, PEAK * error))

    def _take_in_weight(self, pair: Pair, difference: Difference, error: float) -> None:
        step = self._step
        scale = max(difference.norm, self._norm_by_neighbours(pair, difference, pair.dims))
        if pair.dims > 1:
            step.of_module[module_of(pair)] = max(step.of_module.get(module_of(pair), 0.0), error)
        else:
            # A bias's error weighs as much as that of one column of its weight, if the inputs are of size 1.
            sibling = self._neighbours.sibling(pair)
            scale = max(scale, 0.3 * sibling.rms * math.sqrt(sibling.size))
        step.weights = max(step.weights, difference.distance / (scale or 1))
        if difference.basis in (Basis.SUMS, Basis.NORM) and pair.path in self._gradient_errors:
            step.weights = max(step.weights, _UNSEEN_UPDATE)

    def _take_in_gradient(self, pair: Pair, difference: Difference, error: float) -> None:
        if pair.dims > 1:
            self._step.gradients = max(self._step.gradients, error)
        self._gradient_errors[pair.path] = max(
            self._gradient_errors.get(pair.path, 0.0), min(difference.error, 1.0)
        )
