"""Tells a fault from rounding: a cause is a place where the error out is far above the error in."""

from __future__ import annotations

import math
import statistics
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.judging import computed, holding, standalone, trained
from easy_debug.analysis.judging.budget import Allowance, Budget
from easy_debug.analysis.judging.facts import GRADIENTS, OF_USE, Facts, Nature, facts_of, nature_of
from easy_debug.analysis.judging.holding import JUMP
from easy_debug.analysis.judging.lineage import Carried, Lineage, handed_on
from easy_debug.analysis.judging.neighbours import Neighbours
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.analysis.judging.update_audit import UpdateAudit
from easy_debug.analysis.judging.version_1 import Version1
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.measuring.estimate import PRECISION
from easy_debug.analysis.options import Options
from easy_debug.schema.leaf import Use
from easy_debug.schema.roles import Role, StepPart
from easy_debug.tensors import dtypes
from easy_debug.tensors.difference import Basis, Difference

# Past these incoming errors a fault would pass as their consequence: outright, and in units of the coarsest noise,
# where compared weights account for the growth and where nothing does.
_DRIFT, _DRIFT_WITH_WEIGHTS, _DRIFT_WITHOUT, _LEAST_DRIFT = 0.1, 1000, 30, 1e-6
# An error like that of a forgotten factor of 2 is never called close, whatever came in.
_HALVED = 0.45
# An optimizer's settings are Python floats, which a schedule may compute in another order.
_SETTINGS_TOLERANCE = 1e-6
# Fewer elements say little about their own noise, and still fewer may be passing through zero together.
_ENOUGH_FOR_NOISE, _ENOUGH_FOR_SCALE = 32, 8
# The terms of a parameter's gradient are at least this large against the median gradient, however they cancel.
_TERMS_OF_GRADIENT = 0.1
_COMPUTED = (Nature.ACTIVATION, Nature.METRIC, Nature.BUFFER, *GRADIENTS)
_NOTHING = Carried()


class _Past(NamedTuple):
    measured: Measurement
    step: int | None
    was_wrong: bool


class Judge:
    """Is shown the pairs of each step in the order of execution."""

    def __init__(self, options: Options):
        self.options = options
        self.drifted = False
        self.drifted_at: int | None = None
        # Whether the two sides compute in different ways, so that anything may hold rounding.
        self.unlike = False
        # Of the values that outlast a step: each one's last measurement, and the largest error of its gradient.
        self._pasts: dict[Hashable, _Past] = {}
        self._gradient_errors: dict[str, float] = {}
        # What passed in the steps before this one, and the largest relative error of a weight.
        self._earlier, self._weight_error = Carried(), 0.0
        self._is_adaptive, self._has_failed = True, False
        # By the step that made the update.
        self._audits: dict[int | None, UpdateAudit] = {}
        self._lineage = Lineage()
        self.start_step(())

    def start_step(self, pairs: Sequence[Pair]) -> None:
        self._earlier.add(self._lineage.earlier)
        self._lineage, self._version_1 = Lineage(), Version1(pairs)
        self._neighbours = Neighbours(pairs, self._nature)
        self._has_weights = any(pair.role is Role.PARAM for pair in pairs)
        self._backward_slopes: list[float] = []
        self._incoming: tuple[Pair | None, Carried | None] = None, None
        self._audits = dict(list(self._audits.items())[-1:])
        if pairs and pairs[0].sides:
            self._audits[pairs[0].step] = UpdateAudit(pairs[0].sides)

    def _nature(self, pair: Pair) -> Nature:
        return self._version_1.nature(pair, nature_of(pair, pair.tasks[0].fits[0]))

    def incoming(self, pair: Pair) -> Carried | None:
        if self._incoming[0] is not pair:
            self._incoming = pair, self._lineage.incoming(pair)
        return self._incoming[1]

    def rule(self, pair: Pair, measured: Measurement, third: Difference | None = None) -> Ruling:
        """`third` is the same value's difference in a third, correct run."""
        facts, difference = facts_of(pair, measured.fit), measured.difference
        ruling: Ruling | None
        if not difference.unequal:
            ruling = Ruling(budget=Budget({Allowance.ARITHMETIC: JUMP * facts.arithmetic}))
        elif (ruling := self._by_flags(pair, measured, facts)) is None:
            if difference.is_estimate and facts.storage < PRECISION:
                facts = facts._replace(storage=PRECISION, arithmetic=max(facts.arithmetic, PRECISION))
            ruling = self._by_budget(pair, measured, facts)
            for other in self._version_1.readings(pair, measured, facts) if ruling.failed else ():
                if ruling.failed and not (again := self._by_budget(pair, measured, other)).failed:
                    ruling, facts = again, other
            if ruling.failed and not self._has_failed:
                self._has_failed, ruling.would_pass_as = True, self._role_that_would_pass(pair, measured, facts)
            if third is not None and third.unequal and facts.nature is not Nature.SETTING:
                ruling = self._by_third_run(measured, facts, ruling, third)
            self._watch_drift(pair, facts, ruling)
        self._learn(pair, measured, facts, ruling)
        return ruling

    def _role_that_would_pass(self, pair: Pair, measured: Measurement, facts: Facts) -> Use | None:
        """Of a dump that failed, and told nothing of itself."""
        if pair.role is not Role.DUMP or any(side.leaf.use or side.leaf.id for side in measured.fit):
            return None
        as_each = ((use, facts._replace(nature=OF_USE[use])) for use in (Use.GRADIENT, Use.WEIGHT))
        return next((use for use, other in as_each if not self._by_budget(pair, measured, other).failed), None)

    def _by_flags(self, pair: Pair, measured: Measurement, facts: Facts) -> Ruling | None:
        difference = measured.difference
        error, is_known = difference.error, not difference.is_estimate
        if difference.nonfinite:
            return Ruling(Test.NONFINITE, error)
        if difference.discrete:
            return Ruling(Test.EXACT if is_known or difference.outside else None, error)
        if self.options.exact:
            return Ruling(Test.EXACT if is_known or difference.distance else None, error)
        if (limit := self.options.tolerance(pair.site.name, pair.leaf)) is not None:
            ruling = holding.by_norm(difference, Budget({Allowance.TOLERANCE: limit}))
        elif self.options.bounds:
            ruling = Ruling(Test.BOUNDS if difference.outside else None, error)
        else:
            return None
        # A tolerance that was meant for a gradient is too tight for its square.
        return None if ruling.failed and facts.nature is Nature.MOMENT else ruling

    def _by_budget(self, pair: Pair, measured: Measurement, facts: Facts) -> Ruling:
        nature = facts.nature
        if nature in _COMPUTED:
            return computed.rule(measured, facts, self._context(pair, measured, facts))
        if nature is Nature.WEIGHT:
            return self._rule_on_weight(pair, measured, facts)
        if nature is Nature.MOMENT:
            past = self._sound_past(pair, measured)
            earlier = past.measured.difference.error if past else 0.0
            return trained.rule_on_moment(measured, facts, self._gradient_error(pair), earlier)
        if nature is Nature.STORED:
            return standalone.rule_on_stored(measured, facts)
        return holding.by_norm(measured.difference, Budget({Allowance.ARITHMETIC: _SETTINGS_TOLERANCE}))

    def _by_third_run(self, measured: Measurement, facts: Facts, ruling: Ruling, third: Difference) -> Ruling:
        difference = measured.difference
        if not difference.norm or (not ruling.failed and difference.size < _ENOUGH_FOR_NOISE):
            return ruling
        floor = min(facts.arithmetic, dtypes.noise("float32"))
        budget = Budget().allow(Allowance.ARITHMETIC, floor).allow(Allowance.THIRD_RUN, JUMP * third.error)
        by_third = holding.by_norm(difference, budget)
        is_capped = JUMP * third.error > Allowance.THIRD_RUN.ceiling
        if is_capped and not ruling.failed:  # As for a gradient that is all rounding.
            return ruling
        by_third.drifted = is_capped and difference.error <= JUMP * third.error
        slope = Budget().allow(Allowance.ARITHMETIC, JUMP * facts.arithmetic)
        return holding.by_slope(by_third, measured, slope.allow(Allowance.THIRD_RUN, JUMP * abs(third.slope)))

    # What each kind of value is held to

    def _key(self, pair: Pair, measured: Measurement) -> Hashable:
        site = pair.site
        if site.role is not Role.DUMP:  # A validation's weights, and the last ones, are the same weights.
            site = site._replace(role=Role.PARAM if site.role is Role.RESULT else site.role, lane="")
        return site, pair.leaf, measured.fit[0].tiles[0].copies[0].ranks[0]

    def _sound_past(self, pair: Pair, measured: Measurement) -> _Past | None:
        """A difference that was once a finding excuses nothing later."""
        past = self._pasts.get(self._key(pair, measured))
        return None if past is None or past.was_wrong else past

    def _gradient_error(self, pair: Pair) -> float:
        """Of a gradient that was not compared, assume the worst that the other values allow."""
        if pair.role is not Role.DUMP and pair.site.name in self._gradient_errors:
            return self._gradient_errors[pair.site.name]
        seen = Carried()
        seen.add(self._earlier)
        seen.add(self._lineage.earlier)
        return JUMP * max(seen.largest, seen.coarsest, dtypes.noise("float32")) * bool(seen.largest or self.unlike)

    def _rule_on_weight(self, pair: Pair, measured: Measurement, facts: Facts) -> Ruling:
        past = self._sound_past(pair, measured)
        if past is None:
            budget = trained.one_rounding(facts, holding.margin_of(measured))
            if self._key(pair, measured) not in self._pasts and (pair.step or pair.role is Role.DUMP):
                # Updates went before it unseen, and a copy of a model holds the errors of the weights that it copied.
                copied = self._weight_error if pair.is_incidental or pair.role is Role.DUMP else 0.0
                budget.allow(Allowance.EARLIER_STEPS, JUMP * max(facts.storage, copied))
            return holding.by_element(holding.by_norm(measured.difference, budget), measured.difference)
        steps = (pair.step or 0) - (past.step or 0)
        is_next = pair.role is not Role.DUMP and not pair.site.lane and steps == (pair.role is not Role.RESULT)
        audits = self._audits.get(past.step) if is_next else None
        is_known = pair.role is not Role.DUMP and pair.site.name in self._gradient_errors
        history = trained.History(
            past.measured,
            self._gradient_error(pair),
            is_known,
            self._is_adaptive,
            audits.of(pair, measured) if audits else None,
        )
        return trained.rule_on_weight(measured, facts, history)

    def _guessed(self, pair: Pair, facts: Facts, got: Carried | None, measured: Measurement) -> Carried:
        """Return the errors that may have reached a value on ways that were not recorded."""
        earlier, is_gradient = self._lineage.earlier, facts.nature in GRADIENTS
        if pair.role is Role.DUMP and all(side.leaf.traced for side in measured.fit):
            return self._lineage.untraced
        if pair.role.traits.part is StepPart.ANY or (is_gradient and not (got and got.is_from_gradient)):
            return earlier
        if facts.nature is Nature.BUFFER:
            return self._earlier if self._sound_past(pair, measured) else _NOTHING
        if got is not None:
            return _NOTHING
        is_data = pair.stored is not None and pair.stored.record.is_model_input
        weights = 0.0 if is_data else earlier.weights
        return Carried(earlier.inputs, weights, peak=earlier.peak, noise=earlier.noise, coarsest=earlier.coarsest)

    def _context(self, pair: Pair, measured: Measurement, facts: Facts) -> computed.Context:
        got, difference, neighbours = self.incoming(pair), measured.difference, self._neighbours
        guessed, past = self._guessed(pair, facts, got, measured), self._sound_past(pair, measured)
        earlier_steps = scale = terms = clipping = 0.0
        if pair.role is Role.DUMP or not self._has_weights:
            earlier_steps = max(self._earlier.inputs, self._earlier.weights)
        if past and facts.nature is Nature.BUFFER:
            earlier_steps = min(past.measured.difference.error, _DRIFT)
        if (
            past
            and pair.role is Role.DUMP
            and (difference.size < _ENOUGH_FOR_SCALE or facts.nature is Nature.METRIC)
        ):
            scale = past.measured.difference.norm
        if pair.role is Role.LOSS and difference.size == 1:
            scale = neighbours.loss_scale
        if facts.nature is Nature.PARAMETER_GRADIENT:
            sibling = neighbours.sibling(pair).rms if measured.dims < 2 else 0.0
            scale = max(sibling, _TERMS_OF_GRADIENT * neighbours.typical_gradient(pair.role)) * math.sqrt(
                difference.size
            )
            # Torch's kernels for accelerators add up in float32. Those for a CPU's norms and embeddings do not.
            if any(side.leaf.device == "cpu" for side in measured.fit):
                terms = neighbours.output_of_owner(pair).size / difference.size
            clipping = statistics.median(self._backward_slopes or [0.0])
        return computed.Context(got or _NOTHING, guessed, earlier_steps, scale, terms, clipping)

    # What follows from a ruling

    def _watch_drift(self, pair: Pair, facts: Facts, ruling: Ruling) -> None:
        """Once errors have grown so far that a fault could hide, no later value is judged."""
        is_adrift = ruling.drifted
        if facts.nature in _COMPUTED and not ruling.failed:
            seen = max(facts.arithmetic, self._lineage.earlier.coarsest, self._earlier.coarsest)
            ceiling = max(
                min(_DRIFT, seen * (_DRIFT_WITH_WEIGHTS if self._has_weights else _DRIFT_WITHOUT)), _LEAST_DRIFT
            )
            is_forward = facts.nature not in GRADIENTS and facts.nature is not Nature.BUFFER
            is_measured = Allowance.THIRD_RUN in ruling.budget.parts
            is_adrift |= ruling.error > (ceiling if is_forward and not is_measured else _HALVED)
        if is_adrift and not self.drifted:
            self.drifted, self.drifted_at = True, pair.step
        # A side's update is recomputed from its own gradient, however far that is from the other's.
        if (
            self.drifted
            and facts.nature not in (Nature.SETTING, Nature.STORED)
            and ruling.failed is not Test.UPDATE
        ):
            ruling.failed, ruling.drifted = None, True

    def _effect_of_weight(self, pair: Pair, difference: Difference) -> float:
        """Return the share of a weight's relative error that its module's output feels."""
        if pair.dims > 1:
            return 1.0
        # A vector is added to the output, or scales one of about its own size.
        return difference.rms / max(difference.rms, self._neighbours.output_of_owner(pair).rms or 1.0)

    def _errors_to_hand_on(
        self, pair: Pair, difference: Difference, facts: Facts, ruling: Ruling
    ) -> tuple[float, float, float]:
        error, effect = ruling.error, 1 / ruling.cancellation
        if facts.nature is Nature.WEIGHT and difference.norm:
            effect = self._effect_of_weight(pair, difference)
            error = effect * difference.error
        slope = effect * abs(difference.slope)
        if difference.basis in (Basis.SUMS, Basis.NORM, Basis.STATS):  # These fall short of the true error.
            error = max(error, facts.arithmetic)
        if not math.isfinite(error):
            return 0.0, 0.0, 0.0
        return error, slope, effect * difference.largest / difference.peak if difference.peak else 0.0

    def _learn(self, pair: Pair, measured: Measurement, facts: Facts, ruling: Ruling) -> None:
        difference, nature, role, lineage = measured.difference, facts.nature, pair.role, self._lineage
        if role is Role.DUMP or nature in (Nature.WEIGHT, Nature.BUFFER, Nature.MOMENT):
            self._pasts[self._key(pair, measured)] = _Past(measured, pair.step, ruling.wrong)
        if role is Role.OPTIMIZER and pair.stored:  # The class only ever makes the judge stricter.
            self._is_adaptive = pair.stored.record.owner_type != "SGD"
        if role is Role.GRAD:
            error = (
                max(min(difference.error, 1.0), facts.storage) if difference.unequal and not ruling.wrong else 0.0
            )
            self._gradient_errors[pair.site.name] = max(error, self._gradient_errors.get(pair.site.name, 0.0))
        if nature in (Nature.MOMENT, Nature.SETTING, Nature.STORED):
            return
        has_passed = bool(difference.unequal) and not ruling.wrong
        errors = self._errors_to_hand_on(pair, difference, facts, ruling) if has_passed else (0.0, 0.0, 0.0)
        got = (self.incoming(pair) if difference.unequal else None) or _NOTHING
        carried = handed_on(facts, *errors, got)
        if Allowance.TOLERANCE in ruling.budget.parts or self.options.bounds:
            carried.coarsest = max(carried.coarsest, errors[0])
        # An equal dump may have nothing to do with those after it.
        if has_passed or role.traits.of_call:
            self._note_in_step(pair, measured, facts, carried, errors[0])
        lineage.note(pair, carried)

    def _note_in_step(
        self, pair: Pair, measured: Measurement, facts: Facts, carried: Carried, error: float
    ) -> None:
        if facts.nature is Nature.METRIC and pair.role is Role.DUMP:
            carried = Carried(error, coarsest=carried.coarsest)
        elif facts.nature is Nature.PARAMETER_GRADIENT and measured.dims < 2:  # Its error is its own affair.
            carried = Carried(noise=carried.noise, coarsest=carried.coarsest)
        elif facts.nature is Nature.GRADIENT:
            self._backward_slopes.append(carried.slope)
        elif facts.nature is Nature.WEIGHT:
            self._weight_error = max(self._weight_error, min(measured.difference.error, 1.0))
        self._lineage.earlier.add(carried)
        if pair.role is not Role.DUMP or not measured.fit[1].leaf.id or facts.nature is Nature.WEIGHT:
            self._lineage.untraced.add(carried)
