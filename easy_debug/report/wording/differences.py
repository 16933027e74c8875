"""How two values differ."""

from __future__ import annotations

import os
from typing import Any

from easy_debug.analysis.findings import evidence as facts
from easy_debug.analysis.findings.evidence import JobNumber, Test
from easy_debug.base.selection import name_numbers
from easy_debug.base.text import number_pair, shorten
from easy_debug.report.wording.dispatch import Subject, headline, lines
from easy_debug.tensors.difference import Basis

_ESTIMATES = {
    Basis.SKETCH: "estimated from fingerprints",
    Basis.SUMS: "estimated from the norm and sums, as the shards' offsets were not known when they were recorded",
    Basis.NORM: "a lower bound from the norm alone",
    Basis.STATS: "a lower bound from statistics, as the values were not kept",
}
_JOB_NUMBERS = {
    JobNumber.WORLD_SIZE: "the world size",
    JobNumber.DATA_PARALLEL_SIZE: "the number of data-parallel ranks",
    JobNumber.MICRO_BATCHES: "the number of micro-batches",
}
_SHORT_TEXT = 50


def _against(a: Any, b: Any) -> str:
    if not (isinstance(a, str) and isinstance(b, str) and max(len(a), len(b)) > _SHORT_TEXT):
        return number_pair(a, b)
    same = len(os.path.commonprefix([a, b]))
    start, line = max(a.rfind("\n", 0, same) + 1, same - 15), a.count("\n", 0, same) + 1
    first, second = (repr(shorten(text[start : start + 40].partition("\n")[0])) for text in (a, b))
    return f"from line {line} on: {first} against {second}"


def describe(measured: facts.Measured) -> str:
    """Return how many elements differ, and the worst of them."""
    difference = measured.difference
    if difference.is_estimate:
        return (
            "NaNs, infinities or masked elements lie in other places"
            if difference.nonfinite
            else f"the error is {_ESTIMATES[difference.basis]}"
        )
    if difference.pair is None:
        return (
            "the bits differ"
            if difference.unequal
            else "the values are equal, and differ in the bits of a zero or a NaN"
        )
    if measured.index is None:
        return _against(*difference.pair)
    verb = "differs" if difference.unequal == 1 else "differ"
    which = (
        f"{difference.nonfinite:,} by a NaN or infinity, the first" if difference.nonfinite else "the largest is"
    )
    amount = f"{difference.unequal:,} of {difference.size:,} elements {verb}"
    return f"{amount}; {which} at {list(measured.index)}: {_against(*difference.pair)}"


@lines.register
def _measured(evidence: facts.Measured, subject: Subject) -> list[str]:
    return [describe(evidence)]


@lines.register
def _beyond_tolerance(evidence: facts.BeyondTolerance, subject: Subject) -> list[str]:
    difference = evidence.difference
    error = f"relative error {'about ' if difference.is_estimate else ''}{difference.error:.2g}"
    if evidence.test is Test.EXACT:
        return [f"{error}; no tolerance"]
    if evidence.test is Test.BOUNDS and evidence.bounds:
        beyond = "beyond" if difference.is_estimate else f"{difference.outside:,} beyond"
        return [f"{error}; {beyond} the tolerance of rtol {evidence.bounds[0]:g}, atol {evidence.bounds[1]:g}"]
    element = "; rounding does not explain the worst element" if evidence.test is Test.ELEMENT else ""
    return [f"{error}, tolerance {evidence.limit:.2g}{element}"]


@lines.register
def _types_differ(evidence: facts.TypesDiffer, subject: Subject) -> list[str]:
    if ranks := subject.finding.compared_ranks:
        return [f"{evidence.source} on rank {ranks[0]} against {evidence.baseline} on rank {ranks[1]}"]
    exact = ", which --exact does not allow" if evidence.only_if_exact else ""
    return [f"{evidence.source} against {evidence.baseline}{exact}"]


@lines.register
def _scaled(evidence: facts.Scaled, subject: Subject) -> list[str]:
    factor, whole = evidence.factor, evidence.whole
    if whole is None:
        digits = next((digits for digits in range(4, 17) if f"{factor:.{digits}g}" != "1"), 17)
        return [f"{subject.source} is scaled: {factor:.{digits}g}× {subject.baseline}"]
    amount, joint = (f"1/{whole} of", f"and {whole}") if evidence.is_inverse else (f"{whole}×", "which")
    meaning = f", {joint} is {_JOB_NUMBERS[evidence.meaning]}" if evidence.meaning else ""
    return [f"{subject.source} is scaled: exactly {amount} {subject.baseline}{meaning}"]


@lines.register
def _all_zeros(evidence: facts.AllZeros, subject: Subject) -> list[str]:
    return [f"{subject.source} is all zeros"]


@lines.register
def _offset(evidence: facts.Offset, subject: Subject) -> list[str]:
    return [f"{subject.source} is {subject.baseline} shifted by a constant, {evidence.amount:+.4g}"]


@lines.register
def _transposed(evidence: facts.Transposed, subject: Subject) -> list[str]:
    dims = f" in dims {evidence.dims[0]} and {evidence.dims[1]}" if evidence.ndim > 2 else ""
    return [f"{subject.source} is {subject.baseline} transposed{dims}"]


@lines.register
def _rolled(evidence: facts.Rolled, subject: Subject) -> list[str]:
    return [f"{subject.source} is {subject.baseline} shifted by {evidence.shift} along dim {evidence.dim}"]


@lines.register
def _only_slices(evidence: facts.OnlySlices, subject: Subject) -> list[str]:
    noun, along = "position", f" along dim {evidence.dim}"
    if evidence.dim == 0:
        noun, along = "row", ""
    elif len(evidence.shape) == 2:
        noun, along = "column", ""
    return [f"wrong only in {name_numbers(noun, evidence.positions)} of {evidence.shape[evidence.dim]:,}{along}"]


@headline.register
def _in_row_headline(evidence: facts.InRow, subject: Subject) -> str:
    return f"{subject.place} differs in row {evidence.row}"


@lines.register
def _in_row(evidence: facts.InRow, subject: Subject) -> list[str]:
    places = [f"line {line} of the {which.noun}" for which, line in evidence.lines.items()]
    return ["rows and columns count from 0" + (f"; this is {' and '.join(places)}" if places else "")]


@lines.register
def _same_elements(evidence: facts.SameElements, subject: Subject) -> list[str]:
    return ["the elements are the same, in the same order"]


@lines.register
def _may_be_bfloat16(evidence: facts.MayBeBfloat16, subject: Subject) -> list[str]:
    return ["if it was computed in bfloat16, this may be rounding: --noise or --tolerance says so"]
