"""Turns measured pairs into findings, with cause before effect."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

from easy_debug.analysis.findings import charts
from easy_debug.analysis.findings.finding import Finding, Outcome
from easy_debug.analysis.judging.judge import Judge, Ruling
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.measuring import survey as explain
from easy_debug.analysis.measuring.tasks import Result, Task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding.assembly import Assembly, Whole
from easy_debug.analysis.timeline.completeness import code_at
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import name_ranks
from easy_debug.base.text import some, tensor_type
from easy_debug.tensors.difference import Difference

# Explaining reads both values again, so only the first findings are.
EXPLAINED = 12
_SIDES = ("source", "baseline")
Judged = tuple[Task, Result, Ruling]


def _cause(pair: Pair) -> tuple[str | None, str]:
    """Return the kind of cause, given that nothing before this differed, and a sentence on it."""
    phase, name = pair.phase, pair.key.name
    if phase == "input" and not name:
        return "data", "the data differed: the model was given other inputs"
    if phase == "optimizer":
        if pair.leaf.rpartition(".")[2] == "lr":
            return "learning_rate", "the learning rate differed"
        return "optimizer", "the optimizer's settings differed"
    return {
        "param": ("weights", "the weights already differed when the step began"),
        "buffer": ("weights", "this buffer already differed when the step began"),
        "rng": ("generator", "the generator's state differed, and the model draws from it"),
        "input": (
            "between_modules",
            "the outputs before it agreed, so the fault lies in the code that leads to this call",
        ),
        "output": ("module", "this module got equal inputs and weights, and gave a different output"),
        "grad_output": (
            "backward",
            "the forward pass agreed, so the fault lies in the loss or in the backward pass up to here",
        ),
        "grad": ("gradient", "both passes agreed, so look at how gradients are reduced, accumulated or clipped"),
    }.get(phase, (None, ""))


def _tolerance_line(found: Difference, ruling: Ruling, options: Options) -> str | None:
    if found.discrete or ruling.rule == "nonfinite":
        return None
    error = f"relative error {'about ' if found.basis != 'values' else ''}{found.error:.2g}"
    if ruling.rule == "exact":
        return f"{error}; no tolerance"
    if ruling.rule == "bounds" and options.bounds:
        beyond = f"{found.outside:,} beyond" if found.basis == "values" else "beyond"
        return f"{error}; {beyond} the tolerance of rtol {options.bounds[0]:g}, atol {options.bounds[1]:g}"
    if ruling.rule == "element":
        return f"{error}, tolerance {ruling.limit:.2g}; rounding does not explain the worst element"
    return f"{error}, tolerance {ruling.limit:.2g}"


def explain_into(
    finding: Finding, fit: tuple[Assembly, Assembly], result: Result, allowed: float, known: Mapping[int, str]
) -> None:
    """Add what the values show: a factor or another pattern, the ranks at fault, and a picture."""
    found = result.difference
    assert found is not None
    if (
        found.basis != "values"
        or found.pair is None
        or not all(isinstance(x, (int, float, complex)) for x in found.pair)
    ):
        return
    source, baseline = (Whole(side, variant) for side, variant in zip(fit, result.variants))
    with contextlib.suppress(EasyDebugError, OverflowError):
        if len(fit[0].ranks) > 1 and (len(fit[0].tiles) > 1 or fit[0].variants > 1):
            finding.ranks = explain.wrong_ranks(fit[0], baseline, allowed)
        if found.size == 1:
            a, b = found.pair
            if isinstance(a, float) and b and math.isfinite(a / b):
                ratio = explain.describe_factor(a / b, dict(known))
                finding.details += [ratio] if "exactly" in ratio else []
            return
        survey = explain.Survey(source, baseline, found)
        factor = survey.factor(allowed)
        if text := explain.describe_factor(factor, dict(known)) if factor else survey.pattern(allowed):
            finding.details.append(text)
        finding.picture = survey.picture(fit[0])


class Tally:
    """Judges pairs, and keeps the outcome."""

    def __init__(self, options: Options, outcome: Outcome, chart: charts.Charts):
        self.options, self.outcome, self.chart = options, outcome, chart
        self.judge = Judge(options)
        # Numbers that a constant factor may turn out to be.
        self.known: dict[int, str] = {}
        self.many_ranks = False
        self.first_value: Pair | None = None
        self._lists: dict[str, dict[str, None]] = {}
        self._unjudged: dict[str, dict[str, None]] = {}
        self._last_equal: dict[Any, int | None] = {}
        self._phases: set[str] = set()

    def remark(self, text: str, place: str, unjudged: bool = False) -> None:
        """Say one thing of many places in one line."""
        places = (self._unjudged if unjudged else self._lists).setdefault(text, {})
        if len(places) < 100_000:
            places[place or "the value"] = None

    def finish(self) -> None:
        for text, places in self._unjudged.items():
            self.outcome.cannot_judge(f"{some(list(places), 2)}: {text}")
        for text, places in self._lists.items():
            self.outcome.warn(f"{some(list(places), 2)}: {text}")
        self.outcome.charts |= self.chart.data()

    def _finding(self, kind: str, pair: Pair, verb: str, ranks: Sequence[int]) -> Finding:
        finding = Finding(kind, verb, pair.key.name, pair.leaf, pair.phase or None, pair.step, list(ranks))
        if pair.record:
            finding.source = pair.record.source
            finding.code = code_at(pair.record.index, finding.source)
        return finding

    def _add(self, finding: Finding, pair: Pair) -> None:
        where = f" on {name_ranks(finding.ranks)}" if self.many_ranks and finding.ranks else ""
        when = "" if pair.step is None else f" at step {pair.step}"
        finding.headline = f"{pair.place or 'the value'} {finding.headline}{where}{when}"
        first = self.first_value
        if first and pair.phase not in ("dump", ""):
            together = pair.phase in ("param", "buffer", "grad") and (pair.phase, pair.step) == (
                first.phase,
                first.step,
            )
            finding.consequence = not together
        self.outcome.add(finding)
        self.chart.mark(pair.step, finding.ranks, charts.WRONG)
        self.chart.name(pair.path if pair.phase in ("dump", "") else pair.key.name, finding.rel_error or 0.0, True)

    def missing(self, pair: Pair, hint: str = "") -> None:
        assert pair.lacking is not None
        finding = self._finding("missing", pair, f"is missing from the {_SIDES[pair.lacking]}", pair.ranks)
        finding.details = [f"only the {_SIDES[1 - pair.lacking]} has it" + (f"; {hint}" if hint else "")]
        self._add(finding, pair)

    def mismatch(self, pair: Pair, details: Sequence[str] = ()) -> None:
        assert pair.shapes
        finding = self._finding("shape", pair, "has another shape", pair.ranks)
        finding.details = [f"{pair.shapes[0]} against {pair.shapes[1]}", *details]
        self.outcome.compared += 1
        self._add(finding, pair)
        self.first_value = self.first_value or pair

    def take(self, pair: Pair, noise: float | None = None) -> None:
        judged: list[Judged] = []
        for task, result in zip(pair.tasks, pair.results):
            if result.difference is not None:
                judged.append((task, result, self.judge.rule(pair, task, result, noise)))
            elif result.damaged:
                self.outcome.cannot_judge(result.trouble)
            else:
                self.remark(f"not judged: {result.trouble}", pair.place, unjudged=True)
        if len(judged) < len(pair.tasks):
            self.chart.mark(pair.step, pair.ranks, charts.UNJUDGED)
        if not judged:
            return
        self._phases.add(pair.phase)
        self.outcome.compared += len(judged) if pair.recipes else sum(len(t.fits[0][0].ranks) for t, *_ in judged)
        worst = max(judged, key=lambda item: (item[2].wrong, item[2].error))
        wrong = [item for item in judged if item[2].wrong]
        self.chart.point(pair.step, pair.place, worst[2].error, worst[2].limit, bool(wrong))
        for item in judged:
            if not item[2].wrong:
                self._passed(pair, *item)
        if wrong and pair.uncertain:
            self.remark(f"cannot be aligned: {pair.uncertain}", pair.place, unjudged=True)
        elif wrong:
            self._wrong(pair, worst, wrong)
        else:
            self._last_equal[pair.key, pair.leaf] = pair.step

    def _passed(self, pair: Pair, task: Task, result: Result, ruling: Ruling) -> None:
        found, (source, baseline) = result.difference, task.fits[result.fit]
        assert found is not None
        types = source.entry["dtype"], baseline.entry["dtype"]
        retyped = types[0] != types[1] and not (
            all(t.startswith(("int", "uint")) for t in types) and "int" in types
        )
        retyped &= set(types) != {"float", "float64"} and not ("str" in types and not found.unequal)
        if retyped and self.options.exact:
            finding = self._finding("value", pair, "has another dtype", source.ranks)
            finding.details = [f"{types[0]} against {types[1]}, which --exact does not allow"]
            self._add(finding, pair)
            return
        if retyped:
            self.remark(f"the dtype is {types[0]} in the source and {types[1]} in the baseline", pair.place)
        if found.nans:
            self.remark("NaN in the same places on both sides", pair.place)
        if str(source.entry.get("value", "")).startswith("meta tensor "):
            self.remark("a meta tensor, which has a shape but no values to compare", pair.place)
        if found.basis == "stats" and found.unequal:
            self.remark("the bits differ, and statistics alone cannot tell by how much", pair.place, unjudged=True)
        elif self.options.exact and found.basis != "values":
            self.remark(
                "fingerprints without a digest cannot show that the bits are equal", pair.place, unjudged=True
            )
        elif found.basis in ("norm", "sums"):
            self.remark(f"only the norm{' and column sums' * (found.basis == 'sums')} could be judged", pair.place)
        if (
            found.basis != "values"
            and (note := "errors from fingerprints are estimates") not in self.outcome.notes
        ):
            self.outcome.notes += [note] if found.basis != "stats" else []
        inexact = bool(found.unequal or retyped)
        if inexact and self.outcome.inexact is None:
            when = "" if pair.step is None else f" at step {pair.step}"
            self.outcome.inexact = f"{pair.place or 'the value'}{when}"
        # A parameter that starts at zero has a large relative error that says nothing.
        if inexact and not ruling.drifted and not ruling.by_update:
            self.outcome.largest_error = max(self.outcome.largest_error, (ruling.error, pair.place))
        state = charts.UNJUDGED if ruling.drifted else charts.CLOSE if inexact else charts.EQUAL
        self.chart.mark(pair.step, source.ranks, state)
        self.chart.name(pair.path if pair.phase in ("dump", "") else pair.key.name, ruling.error)

    def _wrong(self, pair: Pair, worst: Judged, wrong: list[Judged]) -> None:
        task, result, ruling = worst
        found, fit = result.difference, task.fits[result.fit]
        assert found is not None
        ranks = sorted({rank for task, result, _ in wrong for rank in _ranks_of(task.fits[result.fit][0], result)})
        finding = self._finding("value", pair, "differs", ranks)
        finding.rel_error = found.reported_error
        entry = fit[0].entry
        shape = entry.get("layout", {}).get("shape", fit[0].shape) if fit[0].is_single else fit[0].shape
        finding.tensor = tensor_type(entry["dtype"], shape) if "shape" in entry else entry["dtype"]
        finding.details = list(
            filter(None, [explain.describe(found, fit[0]), _tolerance_line(found, ruling, self.options)])
        )
        if pair.phase == "rng":
            finding.details, finding.rel_error = [], None
        elif len(self.outcome.findings) < (EXPLAINED if pair.phase in ("dump", "") or not self.first_value else 3):
            explain_into(finding, fit, result, min(ruling.limit * found.norm, 0.3 * found.distance), self.known)
        if (
            pair.phase == "dump"
            and entry["dtype"] == "float32"
            and ruling.limit < 1e-3 < found.error < 0.02
            and 2 * found.unequal > found.size
        ):
            finding.details.append(
                "if it was computed in bfloat16, this may be rounding: --noise or --tolerance says so"
            )
        if self.first_value is None:
            finding.cause, sentence = _cause(pair)
            needed = {
                "output": {"input", "param"},
                "grad_output": {"output"},
                "grad": {"grad_output"},
                "input": {"output"},
            }
            if finding.cause != "data" and not needed.get(pair.phase, set()) <= self._phases:
                sentence = "nothing that was recorded before it differed"
            finding.details += [sentence] if sentence else []
            finding.estimated = found.basis != "values" and pair.phase != "rng"
        finding.last_equal = self._last_equal.get((pair.key, pair.leaf))
        self._add(finding, pair)
        self.first_value = self.first_value or pair


def _ranks_of(source: Assembly, result: Result) -> list[int]:
    """Where replicas disagree, only those of the worst one are known to be wrong."""
    split = [tile for tile in source.tiles if len(tile.copies) > 1] if result.variants[0] else []
    return [rank for tile in split for rank in tile.copy(result.variants[0]).ranks] or source.ranks
