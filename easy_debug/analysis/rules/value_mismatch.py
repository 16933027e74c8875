from __future__ import annotations

from easy_debug.analysis.engine.compare_rule import Case, CompareRule, Comparison
from easy_debug.analysis.findings.evidence import (
    CallsDiffer,
    Evidence,
    FirstDifference,
    FitsHalf,
    MayBeBfloat16,
    MayHaveRole,
    OneSideSkipped,
    OnlySlices,
    Rolled,
    Test,
    Which,
)
from easy_debug.analysis.findings.finding import Cause, Finding, Kind
from easy_debug.analysis.findings.tokens import DrawsRandomly
from easy_debug.analysis.judging import explanation
from easy_debug.analysis.judging.ruling import Measurement
from easy_debug.analysis.judging.tally import Judged
from easy_debug.analysis.matching.arguments import call_differences
from easy_debug.analysis.matching.pair import Pair, Standing
from easy_debug.analysis.measuring import difference_evidence
from easy_debug.analysis.measuring.measure_pair import Result
from easy_debug.analysis.measuring.patterns import widened_from
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role

# For the first difference: where the fault then lies, and the roles that must have been compared to say so.
_CAUSES: dict[Role, tuple[Cause, set[Role]]] = {
    Role.PARAM: (Cause.WEIGHTS, set()),
    Role.BUFFER: (Cause.WEIGHTS, set()),
    Role.RNG: (Cause.GENERATOR, set()),
    Role.INPUT: (Cause.BETWEEN_MODULES, {Role.OUTPUT}),
    Role.OUTPUT: (Cause.MODULE, {Role.INPUT, Role.PARAM}),
    Role.GRAD_OUTPUT: (Cause.BACKWARD, {Role.OUTPUT}),
    Role.GRAD: (Cause.GRADIENT, {Role.GRAD_OUTPUT}),
    Role.OPTIMIZER: (Cause.OPTIMIZER, set()),
    Role.LOSS: (Cause.LOSS, {Role.OUTPUT}),
    Role.LOCAL_GRAD: (Cause.BACKWARD, {Role.OUTPUT}),
    Role.OPTIMIZER_STATE: (Cause.OPTIMIZER, set()),
    Role.RESULT: (Cause.UPDATE, {Role.PARAM, Role.GRAD}),
    Role.TOKENS: (Cause.SAMPLING, {Role.OUTPUT}),
}
# Of a watcher's findings, only so many are worth reading again: the rest are consequences.
_INSPECTED_CONSEQUENCES = 3
_BFLOAT16_ERRORS = (1e-3, 0.02)


def _wrong_ranks(measured: Measurement) -> list[int]:
    """Where replicas disagree, only those of the worst one are known to be wrong."""
    source, variant = measured.fit[0], measured.variants[0]
    disagreeing = [tile for tile in source.tiles if len(tile.copies) > 1] if variant else []
    return [rank for tile in disagreeing for rank in tile.copy(variant).ranks] or source.ranks


def _may_be_bfloat16(pair: Pair, judged: Judged) -> bool:
    (fit, difference, _), (least, most) = judged.measured, _BFLOAT16_ERRORS
    leaf = fit[0].leaf
    is_float32_dump = pair.role is Role.DUMP and leaf.dtype == "float32" and not (leaf.use or leaf.traced)
    return (
        is_float32_dump
        and judged.ruling.limit < least < difference.error < most
        and 2 * difference.unequal > difference.size
        and difference.scatter > abs(difference.slope)
    )


def _is_of_parts(pair: Pair) -> bool:
    """One batch's loss against one batch's leaves nothing to add up."""
    return bool(pair.dims) or any(
        len(recipe.groups) > 1 or len(recipe.groups[0]) > 1 for both in pair.recipes for recipe in both
    )


def _add_worst_token(finding: Finding, pair: Pair, measured: Measurement) -> None:
    fit, difference, _ = measured
    if fit[0].tiles[0].pick:  # The order of such rows is ours, so a pattern along them says nothing.
        finding.evidence = [
            each for each in finding.evidence if not (isinstance(each, (OnlySlices, Rolled)) and not each.dim)
        ]
    if pair.worst_token and difference.worst and not difference.is_estimate:
        finding.evidence += filter(None, [pair.worst_token(fit, difference.worst)])


def _may_be_chance(pair: Pair, drew_alike: bool) -> bool:
    """Whether random numbers may be why the first value differs."""
    records = [stored.record for stored in (pair.stored, pair.counterpart) if stored]
    if pair.role in (Role.RNG, Role.TOKENS):
        return pair.role is Role.RNG or any(record.sampled for record in records)
    draws = not drew_alike and any(side.facts.draws for side in pair.sides or ())
    is_forward = pair.role is Role.OUTPUT or (pair.role is Role.INPUT and not records[0].is_model_input)
    return (
        draws and is_forward and pair.standing is Standing.FIRM and not all(record.eval_mode for record in records)
    )


class ValueMismatch(CompareRule):
    code = "value-mismatch"
    kind = Kind.VALUE
    summary = "A value differs from the baseline's by more than rounding explains."
    causes = (
        "The first one is the cause, and its phase says where to look: the data, the weights, a module, the code "
        "between two modules, the loss, or how gradients are reduced and clipped. Dropout and other seeds differ too."
    )
    ignore_if = "The value is meant to differ, as a timing does. To allow a known amount, use --tolerance instead."
    headline = "{place} differs{where}"

    def __init__(self, comparison: Comparison):
        super().__init__(comparison)
        self._last_equal: dict[tuple[Site, str], int | None] = {}
        # The last call of each site that had other plain arguments or another mode, with its step.
        self._other_calls: dict[Site, tuple[int | None, CallsDiffer]] = {}
        self._doubted_loss: Case | None = None

    def visit(self, case: Case) -> None:
        pair = case.pair
        if case.rulings is None or (pair.role is Role.COLLECTIVE and pair.is_incidental):
            return
        if pair.role is Role.INPUT and (changed := call_differences(pair)):
            self._other_calls[pair.site._replace(role=Role.OUTPUT)] = pair.step, CallsDiffer(changed)
        if pair.role.traits.gradient and (case.rulings.wrong or pair.dims):
            self._settle_loss(is_confirmed=bool(case.rulings.wrong))
        if not case.rulings.wrong:
            self._last_equal[pair.site, pair.leaf] = pair.step
        elif _is_of_parts(pair) and (
            pair.sums_up_batch or (pair.role is Role.LOSS and not self.comparison.is_alike)
        ):
            self._doubted_loss = self._doubted_loss or case
        else:
            if pair.role is Role.LOSS:  # Its targets may have been doubted.
                self._settle_loss(is_confirmed=True)
            self._report(case)

    def _settle_loss(self, is_confirmed: bool) -> None:
        """Ranks' losses may add up in a way that we do not know. The first gradient shows whether it is wrong."""
        case, self._doubted_loss = self._doubted_loss, None
        if case is not None and is_confirmed:
            self._report(case)
        elif case is not None and not self.comparison.has_differed:
            self.outcome.note_inexact(case.pair.place, case.pair.step)
            self.comparison.tally.remark(
                "the ranks' parts do not add up to the baseline's, though the gradients do", case.pair.place
            )

    def finish(self) -> None:
        self._settle_loss(is_confirmed=True)

    def _report(self, case: Case) -> None:
        pair = case.pair
        assert case.rulings is not None
        worst = max(case.rulings.wrong, key=lambda judged: judged.ruling.error)
        finding = self.finding(
            case, [rank for judged in case.rulings.wrong for rank in _wrong_ranks(judged.measured)]
        )
        finding.type_name = worst.measured.fit[0].type_name
        finding.last_equal = self._last_equal.get((pair.site, pair.leaf))
        if pair.role is not Role.RNG:  # How far two states of a generator are apart means nothing.
            self._add_measurements(finding, pair, worst)
            finding.estimated = worst.measured.difference.is_estimate and not self.comparison.has_differed
        if not self.comparison.has_differed:
            finding.evidence += pair.evidence
            self._add_cause(finding, pair)
            drew_alike = self.comparison.is_alike and Role.RNG in self.comparison.tally.roles
            finding.evidence += [DrawsRandomly()] * _may_be_chance(pair, drew_alike)
        self.report(finding)

    def _add_measurements(self, finding: Finding, pair: Pair, worst: Judged) -> None:
        (fit, difference, variants), ruling = worst
        finding.rel_error = difference.reported_error
        finding.evidence.append(difference_evidence.measured(difference, fit[0]))
        finding.evidence += explanation.held_to(ruling, difference, self.options.bounds)
        most = difference_evidence.INSPECTED if pair.role.traits.freeform else _INSPECTED_CONSEQUENCES
        is_reported = not self.options.ignores(self.code, pair.site.name, pair.leaf)
        if is_reported and self.ranking.count(*self.follows_from) < most:
            allowed = min(ruling.limit * difference.norm, 0.3 * difference.distance)
            difference_evidence.inspect(
                finding, fit, Result(difference, variants=variants), allowed, self.comparison.job_numbers
            )
            finding.evidence += self._hints(pair, worst) if pair.role.traits.freeform else ()
            _add_worst_token(finding, pair, worst.measured)

    def _hints(self, pair: Pair, worst: Judged) -> list[Evidence]:
        """Say what was not recorded, and would explain it. A guess never changes the verdict."""
        fit, difference, _ = worst.measured
        if worst.ruling.failed not in (Test.ERROR, Test.ELEMENT) or self.options.tolerances:
            return []
        if dtype := widened_from(fit, difference):
            return [FitsHalf(dtype)]
        if use := worst.ruling.would_pass_as:
            return [MayHaveRole(use.value)]
        return [MayBeBfloat16()] if _may_be_bfloat16(pair, worst) else []

    def _add_cause(self, finding: Finding, pair: Pair) -> None:
        if pair.role not in _CAUSES:
            return
        finding.cause, needed = _CAUSES[pair.role]
        if pair.role is Role.INPUT and not pair.site.name:
            finding.cause, needed = Cause.DATA, set()
        elif pair.role is Role.OPTIMIZER and pair.leaf.rpartition(".")[2] == "lr":
            finding.cause = Cause.LEARNING_RATE
        if not self._were_compared(pair, needed):
            finding.cause = None
            finding.evidence.append(FirstDifference(inputs_agreed=False))
            return
        if (other_call := self._other_calls.get(pair.site)) and other_call[0] == pair.step:
            finding.evidence.append(other_call[1])
            return
        skipping = [which for which, run in zip(Which, self.comparison.runs or ()) if pair.step in run.skipped]
        if pair.role.traits.gradient and len(skipping) == 1:
            finding.evidence.append(OneSideSkipped(skipping[0]))
            return
        finding.evidence.append(FirstDifference(inputs_agreed=True))

    def _were_compared(self, pair: Pair, roles: set[Role]) -> bool:
        """Whether this step has compared all that a value is made from, which has these roles."""
        if not roles:
            return True
        tally = self.comparison.tally
        got = tally.judge.step.incoming(pair)
        if self.options.filters_names if got is None else got.has_unseen:
            return False

        def was_judged(what: Role | Site) -> bool:
            return tally.last_judged.get(what) == pair.step

        if pair.role is Role.INPUT:
            return was_judged(Role.OUTPUT) or was_judged(pair.site._replace(name="", call=0))
        if pair.role is not Role.OUTPUT:
            return all(map(was_judged, roles))
        # A model may have no weights.
        were_asked_for = got is not None and all(
            Role.PARAM.value in side.facts.phases for side in pair.sides or ()
        )
        return was_judged(pair.site._replace(role=Role.INPUT)) and (was_judged(Role.PARAM) or were_asked_for)
