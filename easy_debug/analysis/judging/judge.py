"""Tells a fault from rounding: a cause is a place where the error out is far above the error in."""

from __future__ import annotations

from collections.abc import Sequence

from easy_debug.analysis.findings.evidence import Test
from easy_debug.analysis.judging import computed, holding, lockstep, standalone, third_run, trained
from easy_debug.analysis.judging.budget import Allowance, Budget
from easy_debug.analysis.judging.drift import Drift
from easy_debug.analysis.judging.facts import COMPUTED, OF_USE, Facts, Nature, facts_of
from easy_debug.analysis.judging.gradient_audit import GradientAudit
from easy_debug.analysis.judging.holding import JUMP
from easy_debug.analysis.judging.memory import Memory
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.analysis.judging.step_context import StepContext
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.measuring.estimate import PRECISION
from easy_debug.analysis.options import Options
from easy_debug.schema.leaf import Use
from easy_debug.schema.roles import Role
from easy_debug.tensors.difference import Difference

# An optimizer's settings are Python floats, which a schedule may compute in another order.
_SETTINGS_TOLERANCE = 1e-6


class Judge:
    """Is shown the pairs of each step in the order of execution."""

    def __init__(self, options: Options):
        self.options = options
        self.drift = Drift()
        # Whether the two sides compute in different ways, so that anything may hold rounding.
        self.unlike = False
        self._has_hinted = False
        self._memory = Memory()
        self.step = StepContext((), self._memory)
        self._gradient_audit: GradientAudit | None = None

    def start_step(self, pairs: Sequence[Pair]) -> None:
        self._memory.earlier.add(self.step.earlier)
        self.step = StepContext(pairs, self._memory)
        self._gradient_audit = GradientAudit(pairs[0].sides) if pairs and pairs[0].sides else None
        if pairs:
            self._memory.start_step(pairs[0])

    def rule(self, pair: Pair, measured: Measurement, third: Difference | None = None) -> Ruling:
        """`third` is the same value's difference in a third, correct run."""
        facts = facts_of(pair, measured.fit)
        if not measured.difference.unequal:
            ruling = Ruling(budget=Budget({Allowance.ARITHMETIC: JUMP * facts.arithmetic}))
        elif fixed := self._by_flags(pair, measured.difference, facts):
            ruling = fixed
        else:
            ruling, facts = self._by_facts(pair, measured, facts)
            if third is not None and third.unequal and facts.nature is not Nature.SETTING:
                ruling = third_run.rule(measured, facts, ruling, third)
            self.drift.watch(pair, facts, ruling, self.step)
        self.step.learn(pair, measured, facts, ruling)
        self._memory.learn(pair, measured, facts, ruling)
        return ruling

    def rule_in_lockstep(self, pair: Pair, measured: Measurement, stretch: lockstep.Stretch) -> Ruling:
        """Take a value whose baseline was computed from the source's own inputs. Nothing is kept of it."""
        facts = facts_of(pair, measured.fit)
        if not measured.difference.unequal:
            return Ruling(budget=Budget({Allowance.ARITHMETIC: JUMP * facts.arithmetic}))
        return self._by_flags(pair, measured.difference, facts) or lockstep.rule(measured, facts, stretch)

    def _by_flags(self, pair: Pair, difference: Difference, facts: Facts) -> Ruling | None:
        error, is_known = difference.error, not difference.is_estimate
        if difference.nonfinite:
            return Ruling(Test.NONFINITE, error)
        if difference.discrete:
            return Ruling(Test.EXACT if is_known or difference.outside else None, error)
        if self.options.exact:
            return Ruling(Test.EXACT if is_known or difference.distance else None, error)
        if (limit := self.options.tolerance(pair.site.name, pair.leaf)) is not None:
            ruling = holding.by_norm(difference, Budget().allow(Allowance.TOLERANCE, limit))
        elif self.options.bounds:
            ruling = Ruling(Test.BOUNDS if difference.outside else None, error)
        else:
            return None
        ruling.by_user = True
        # A tolerance that was meant for a gradient is too tight for its square.
        return None if ruling.failed and facts.nature is Nature.MOMENT else ruling

    def _by_facts(self, pair: Pair, measured: Measurement, facts: Facts) -> tuple[Ruling, Facts]:
        """Return the ruling, and the facts that it rests on."""
        if measured.difference.is_estimate and facts.storage < PRECISION:
            facts = facts._replace(storage=PRECISION, arithmetic=max(facts.arithmetic, PRECISION))
        ruling = self._by_nature(pair, measured, facts)
        if not ruling.failed:
            return ruling, facts
        for filled_in in self.step.version_1.readings(pair, measured, facts):
            if not (again := self._by_nature(pair, measured, filled_in)).failed:
                return again, filled_in
        if not self._has_hinted:
            self._has_hinted, ruling.would_pass_as = True, self._role_that_would_pass(pair, measured, facts)
        return ruling, facts

    def _role_that_would_pass(self, pair: Pair, measured: Measurement, facts: Facts) -> Use | None:
        """Of a dump that told nothing of itself."""
        if (
            pair.role is not Role.DUMP
            or not measured.dims
            or any(side.leaf.use or side.leaf.id for side in measured.fit)
        ):
            return None
        as_each = ((use, facts._replace(nature=OF_USE[use])) for use in (Use.GRADIENT, Use.WEIGHT))
        return next((use for use, other in as_each if not self._by_nature(pair, measured, other).failed), None)

    def _by_nature(self, pair: Pair, measured: Measurement, facts: Facts) -> Ruling:
        nature = facts.nature
        if nature in COMPUTED:
            return self._on_computed(pair, measured, facts)
        if nature is Nature.STORED:
            return standalone.rule_on_stored(measured, facts)
        if nature is Nature.SETTING:
            return holding.by_norm(measured.difference, Budget({Allowance.ARITHMETIC: _SETTINGS_TOLERANCE}))
        memory = self._memory
        before, known = memory.before(pair, measured), memory.gradient_error(pair)
        gradient_error = self.step.assumed_gradient_error(facts, self.unlike) if known is None else known
        if nature is Nature.MOMENT:
            return trained.rule_on_moment(measured, facts, gradient_error, before)
        if before is not None:
            audit = memory.audit(pair, measured)
            history = trained.History(before, gradient_error, known is not None, memory.is_adaptive, audit)
            return trained.rule_on_weight(measured, facts, history)
        return self._at_first_sight(pair, measured, facts)

    def _on_computed(self, pair: Pair, measured: Measurement, facts: Facts) -> Ruling:
        context, audit = self.step.of(pair, measured, facts), self._gradient_audit
        ruling = computed.rule(measured, facts, context)
        if pair.role is Role.GRAD and audit:
            if ruling.failed:
                ruling = computed.rule(measured, facts, audit.with_clipping(context, pair.site.name, facts))
            audit.hold(ruling, pair.site.name, measured, facts)
        return ruling

    def _at_first_sight(self, pair: Pair, measured: Measurement, facts: Facts) -> Ruling:
        """Take a weight that has no earlier measurement that passed."""
        if not (pair.step or pair.role is Role.DUMP) or self._memory.has_seen(pair, measured):
            return trained.rule_on_first_sight(measured, facts, 0.0)
        # Updates may have gone before it unseen, and a copy of a model holds the errors of the weights that it copied.
        copied = self._memory.weight_distances.get(pair.shape, 0.0) if self._memory.has_steps else 0.0
        ruling = trained.rule_on_first_sight(
            measured, facts, max(facts.storage * measured.difference.norm, copied)
        )
        if ruling.failed and self.step.trains_coarsely(facts):
            return trained.rule_after_unseen_updates(measured, facts, ruling)
        return ruling
