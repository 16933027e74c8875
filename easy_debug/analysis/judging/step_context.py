"""What one step's other values say of each: the errors that reach it, and the size at which it is judged."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence

from easy_debug.analysis.judging.budget import Allowance
from easy_debug.analysis.judging.computed import Context
from easy_debug.analysis.judging.facts import GRADIENTS, Facts, Nature
from easy_debug.analysis.judging.holding import JUMP
from easy_debug.analysis.judging.lineage import Carried, Lineage, handed_on
from easy_debug.analysis.judging.memory import Memory
from easy_debug.analysis.judging.neighbours import Neighbours
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.analysis.judging.version_1 import Version1
from easy_debug.analysis.matching.pair import Pair
from easy_debug.schema.events import SettingsInForce
from easy_debug.schema.roles import Role, StepPart
from easy_debug.tensors import dtypes
from easy_debug.tensors.difference import Basis, Difference

# Fewer elements may be passing through zero together.
_ENOUGH_FOR_SCALE = 8
# The terms of a parameter's gradient are at least this large against the median gradient, however they cancel.
_TERMS_OF_GRADIENT = 0.1
# What Adam may do to the outputs through a bias whose gradient is all rounding, unseen by the bias's norm and sum.
_UNSEEN_UPDATE = 1e-4
# The most of its last error that a running statistic is taken to keep.
_MOST_KEPT = 0.1
_NOTHING = Carried()


class StepContext:
    def __init__(self, pairs: Sequence[Pair], memory: Memory):
        self._pairs, self._memory = pairs, memory
        self.version_1 = Version1(pairs)
        self._lineage, self._neighbours = Lineage(), Neighbours(pairs, self.version_1.nature_of)
        # All that has passed so far, and that part of it of which no graph tells.
        self.earlier, self._untraced = Carried(), Carried()
        self._backward_slopes: list[float] = []
        self._incoming: tuple[Pair | None, Carried | None] = None, None

    @functools.cached_property
    def has_weights(self) -> bool:
        return any(pair.tasks and self.version_1.nature_of(pair) is Nature.WEIGHT for pair in self._pairs)

    @functools.cached_property
    def _autocast(self) -> float:
        """The coarsest autocast that either run has used, which its gradients were made under."""
        records = (stored for pair in self._pairs for stored in (pair.stored, pair.counterpart) if stored)
        events = (
            event for index in {stored.origin for stored in records} for event in index.events(SettingsInForce)
        )
        return max((dtypes.noise(event.settings.autocast) for event in events), default=0.0)

    @property
    def coarsest(self) -> float:
        """The noise of the coarsest arithmetic that any step has shown."""
        return max(self.earlier.coarsest, self._memory.earlier.coarsest)

    def incoming(self, pair: Pair) -> Carried | None:
        if self._incoming[0] is not pair:
            self._incoming = pair, self._lineage.incoming(pair)
        return self._incoming[1]

    def trains_coarsely(self, facts: Facts) -> bool:
        """Whether a weight's gradients are computed in less than float32."""
        return max(facts.arithmetic, self._autocast, self.coarsest) > dtypes.noise("float32")

    def assumed_gradient_error(self, facts: Facts, may_round: bool) -> float:
        """For a gradient that was not compared, the worst that the other values allow."""
        seen = Carried(coarsest=max(facts.arithmetic, self._autocast, dtypes.noise("float32")))
        seen.add(self._memory.earlier)
        seen.add(self.earlier)
        is_coarse = seen.coarsest > facts.storage
        return JUMP * max(seen.largest, seen.coarsest) if seen.largest or may_round or is_coarse else 0.0

    def _guessed(self, pair: Pair, measured: Measurement, facts: Facts) -> Carried:
        """Return the errors that may have reached a value on ways that were not recorded."""
        got, earlier = self.incoming(pair), self.earlier
        if facts.nature is Nature.BUFFER:
            return self._memory.earlier if self._memory.before(pair, measured) else _NOTHING
        if pair.role is Role.DUMP and all(side.leaf.traced for side in measured.fit):
            return self._untraced
        if facts.nature in GRADIENTS and not (got and got.is_from_gradient):
            guessed = Carried(noise=self._autocast, coarsest=self._autocast)
            guessed.add(earlier)
            return guessed
        if pair.role.traits.part is StepPart.ANY:
            return earlier
        if got is not None:
            return _NOTHING
        weights = 0.0 if pair.stored and pair.stored.record.is_model_input else earlier.weights
        return Carried(earlier.inputs, weights, peak=earlier.peak, noise=earlier.noise, coarsest=earlier.coarsest)

    def _from_earlier_steps(self, pair: Pair, measured: Measurement, facts: Facts) -> float:
        """Weights that were not compared carry errors from step to step."""
        if pair.role.traits.of_call and self.has_weights:
            return 0.0
        before, earlier = self._memory.before(pair, measured), self._memory.earlier
        own = min(before.difference.error, _MOST_KEPT) if before else 0.0
        if facts.nature is Nature.BUFFER:
            return own
        if pair.role is Role.DUMP and all(side.leaf.traced for side in measured.fit):
            return max(own, earlier.weights)
        return max(earlier.inputs, earlier.weights) if pair.role is Role.DUMP or not self.has_weights else 0.0

    def _scale(self, pair: Pair, measured: Measurement, facts: Facts) -> float:
        """Return the norm of a value's terms, where they may cancel."""
        size, neighbours = measured.difference.size, self._neighbours
        if facts.nature is Nature.PARAMETER_GRADIENT:
            sibling = neighbours.sibling(pair).rms if measured.dims < 2 else 0.0
            return max(sibling, _TERMS_OF_GRADIENT * neighbours.typical_gradient(pair.role)) * math.sqrt(size)
        if pair.role is Role.LOSS and size == 1:
            return neighbours.loss_scale
        if pair.role is Role.DUMP and (size < _ENOUGH_FOR_SCALE or facts.nature is Nature.METRIC):
            before = self._memory.before(pair, measured)
            return before.difference.norm if before else 0.0
        return 0.0

    def of(self, pair: Pair, measured: Measurement, facts: Facts) -> Context:
        context = Context(
            self.incoming(pair) or _NOTHING,
            self._guessed(pair, measured, facts),
            self._from_earlier_steps(pair, measured, facts),
            self._scale(pair, measured, facts),
            rerouted=pair.rerouted,
        )
        if facts.nature is not Nature.PARAMETER_GRADIENT:
            return context
        # Torch's kernels for accelerators add up in float32. Those for a CPU's norms and embeddings do not.
        is_on_cpu = any(side.leaf.device == "cpu" for side in measured.fit)
        sums_in_own_dtype = is_on_cpu and not self._neighbours.is_of_product(pair)
        return context._replace(
            terms=self._neighbours.output_of_owner(pair).size / measured.difference.size
            if sums_in_own_dtype
            else 0.0,
            behind=statistics.median(self._backward_slopes or [0.0]),
            beside=self._neighbours.common_slope,
        )

    # What a value hands on

    def _effect_of_weight(self, pair: Pair, difference: Difference) -> float:
        """Return the share of a weight's relative error that its module's output feels."""
        if pair.dims > 1:
            return 1.0
        # A vector is added to the output, or scales one of about its own size.
        return difference.rms / max(difference.rms, self._neighbours.output_of_owner(pair).rms or 1.0)

    def _own_errors(
        self, pair: Pair, difference: Difference, facts: Facts, ruling: Ruling
    ) -> tuple[float, float, float]:
        """Return its relative error, its slope, and the error of its worst element."""
        error, effect = ruling.error, 1 / ruling.cancellation
        if facts.nature is Nature.WEIGHT and difference.norm:
            effect = self._effect_of_weight(pair, difference)
            error = effect * difference.error
        if difference.basis in (Basis.SUMS, Basis.NORM, Basis.STATS):  # These fall short of the true error.
            is_trained = facts.nature is Nature.WEIGHT and self._memory.gradient_error(pair) is not None
            got = self.incoming(pair) or _NOTHING
            error = max(error, got.gradients if facts.nature in GRADIENTS else got.inputs)
            error = max(error, facts.arithmetic, _UNSEEN_UPDATE * (is_trained and pair.dims < 2))
        if not math.isfinite(error) or (facts.nature is Nature.WEIGHT and not difference.norm):
            return 0.0, 0.0, 0.0
        return error, effect * abs(difference.slope), effect * difference.largest / (difference.peak or math.inf)

    def learn(self, pair: Pair, measured: Measurement, facts: Facts, ruling: Ruling) -> None:
        """An error that has passed may explain those of what is computed from it. A finding explains none."""
        difference, nature = measured.difference, facts.nature
        if nature in (Nature.MOMENT, Nature.SETTING, Nature.STORED):
            return
        has_passed = bool(difference.unequal) and not ruling.wrong
        error, slope, peak = self._own_errors(pair, difference, facts, ruling) if has_passed else (0.0, 0.0, 0.0)
        carried = handed_on(
            facts, error, slope, peak, (self.incoming(pair) if difference.unequal else None) or _NOTHING
        )
        carried.has_tipped |= has_passed and Allowance.KINKS in ruling.budget.parts
        if ruling.by_user:
            carried.coarsest = max(carried.coarsest, error)
        self._lineage.note(pair, carried)
        if not (has_passed or pair.role.traits.of_call):  # An equal dump may have nothing to do with later ones.
            return
        if nature is Nature.PARAMETER_GRADIENT and measured.dims < 2:  # Its error comes from its own cancellation.
            carried = Carried(noise=carried.noise, coarsest=carried.coarsest)
        elif nature is Nature.METRIC and pair.role is Role.DUMP:  # It shows how far the weights have drifted.
            self._memory.earlier.add(Carried(error, coarsest=carried.coarsest))
        elif nature is Nature.GRADIENT:
            self._backward_slopes.append(slope)
        self.earlier.add(carried)
        if pair.role is not Role.DUMP or not measured.fit[1].leaf.id or nature is Nature.WEIGHT:
            self._untraced.add(carried)
