"""Measures a value of the job against the reference's, and has the judge rule on it."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from easy_debug.analysis.findings.evidence import FirstDifference, JobNumber
from easy_debug.analysis.findings.finding import Cause, Finding, Kind
from easy_debug.analysis.findings.position import Position
from easy_debug.analysis.judging import explanation
from easy_debug.analysis.judging.judge import Judge
from easy_debug.analysis.judging.lockstep import OwnRounding, Stretch
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.measuring import difference_evidence
from easy_debug.analysis.measuring.measure_pair import Result, Task, run_task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding.assembly import Assembly
from easy_debug.base.errors import DamagedError, NoValueError
from easy_debug.base.text import tensor_type
from easy_debug.replay import values
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role, place
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import dtypes
from easy_debug.tensors.difference import Difference

# A leaf in any pass of any step.
Place = tuple[Role, str, str]


class Doubt(NamedTuple):
    """Why a difference would prove nothing. A value that agrees all the same has been verified."""

    reason: str
    rules_out_pass: bool = False
    # Whether it is then reported as a suspicion, and not as skipped.
    is_suspicious: bool = False
    # Whether it is only noted, since the value is judged in another way.
    is_note: bool = False


ENCLOSED = Doubt("no counterpart, so judged at the enclosing module", is_note=True)
BEFORE_PASSES = (-1, 0, 0)


class Spot(NamedTuple):
    """A leaf of the job, and where it stands in its step."""

    stored: StoredRecord
    leaf: str
    cause: Cause
    # Whose code is at fault if it differs. Differences with one blame are one fault.
    blame: Hashable
    # The pass and its share of the batch, and the count of the leaves judged in it.
    order: tuple[int, int, int] = (1 << 30, 0, 0)
    # Of a value in a pass, the reference's module in whose call it was made.
    module: str | None = None

    @property
    def place(self) -> Place:
        return self.stored.record.role, self.stored.record.name, self.leaf

    @property
    def words(self) -> str:
        return place(*self.place)


@dataclass(eq=False)
class Judgement:
    spot: Spot
    ranks: list[int]
    ruling: Ruling
    difference: Difference
    finding: Finding | None = None
    # What explains its difference, if it has one.
    excuse: Judgement | Doubt | None = None
    # Of the whole that was measured, if any was.
    type_name: str = ""

    @property
    def doubt(self) -> Doubt | None:
        return self.excuse.doubt if isinstance(self.excuse, Judgement) else self.excuse

    @property
    def cause(self) -> Judgement:
        return self.excuse.cause if isinstance(self.excuse, Judgement) else self

    @property
    def is_fault(self) -> bool:
        return self.finding is not None and self.excuse is None


class Weighing(NamedTuple):
    """A judgement, with the job's value for as long as that is needed."""

    judgement: Judgement
    whole: Assembly
    variant: int = 0
    fit: int = 0
    # The reference's, where only these were compared.
    samples: torch.Tensor | None = None

    @property
    def failed(self) -> bool:
        return self.judgement.finding is not None


# Is shown each weighing with the reference's value, before that is overwritten.
Witness = Callable[[Weighing, torch.Tensor], None]


class Referee:
    """Keeps the judgements of one replay of one step."""

    def __init__(
        self,
        options: Options,
        job_numbers: Mapping[int, JobNumber],
        own_rounding: Mapping[Place, OwnRounding],
        witness: Witness | None = None,
    ):
        self.options, self._job_numbers, self._own_rounding = options, job_numbers, own_rounding
        self._judge, self._witness = Judge(options), witness
        self.judgements: list[Judgement] = []
        # What was not judged at all, by the reason.
        self.left_out: dict[Doubt, dict[str, None]] = {}
        # For how many more findings the pattern of the difference is sought, which takes reading both values again.
        self.inspections = difference_evidence.INSPECTED

    def leave_out(self, what: str, doubt: Doubt) -> None:
        self.left_out.setdefault(doubt, {})[what] = None

    @property
    def faults(self) -> list[Judgement]:
        return [each for each in self.judgements if each.is_fault]

    def weigh(
        self, spot: Spot, wholes: Sequence[Assembly], own: torch.Tensor, stretch: Stretch, inspects: bool = True
    ) -> Weighing:
        """Judge the nearest of the ways in which the job's pieces may fit. `keep` makes the weighing count."""
        record, baseline = spot.stored.record, values.as_whole(own)
        pair = Pair.of(record.step, Site(record.role, record.name), spot.leaf, spot.stored)
        noise = max(stretch.noise, pair.arithmetic, dtypes.noise(wholes[0].leaf.dtype))
        task = Task([(whole, baseline) for whole in wholes], self.options.bounds, 3 * noise)
        result = run_task(task)
        if result.difference is None:
            raise (DamagedError if result.damaged else NoValueError)(result.trouble)
        if result.difference.is_estimate:
            raise NoValueError(spot.stored.why_no_value())
        measured = Measurement(task.fits[result.fit], result.difference, result.variants)
        stretch = stretch._replace(own_rounding=self._own_rounding.get(spot.place, OwnRounding()))
        ruling = self._judge.rule_in_lockstep(pair, measured, stretch)
        whole = wholes[result.fit]
        judgement = Judgement(spot, whole.ranks, ruling, result.difference, type_name=whole.type_name)
        if ruling.failed:
            judgement.finding = self._finding(judgement, measured, inspects)
        return Weighing(judgement, whole, result.variants[0], result.fit)

    def keep(self, weighing: Weighing, own: torch.Tensor | None = None) -> Weighing:
        self.judgements.append(weighing.judgement)
        if self._witness and own is not None:
            self._witness(weighing, own)
        return weighing

    def judge(self, spot: Spot, wholes: Sequence[Assembly], own: torch.Tensor, stretch: Stretch) -> Weighing:
        return self.keep(self.weigh(spot, wholes, own, stretch), own)

    def agree(self, spot: Spot, ranks: list[int]) -> None:
        """Take a value that is, bit for bit, one which the reference was handed."""
        self.judgements.append(Judgement(spot, ranks, Ruling(), Difference()))

    def fault(self, spot: Spot, ranks: list[int], finding: Finding) -> Judgement:
        """Take a fault that no measurement found."""
        self.judgements.append(Judgement(spot, ranks, Ruling(error=math.inf), Difference(), finding))
        return self.judgements[-1]

    def _finding(self, judgement: Judgement, measured: Measurement, inspects: bool) -> Finding:
        (fit, difference, variants), ruling, source = measured, judgement.ruling, measured.fit[0]
        finding = new_finding("value-mismatch", Kind.VALUE, judgement.spot, source.ranks)
        finding.type_name, finding.rel_error = (
            tensor_type(source.leaf.dtype, source.shape),
            difference.reported_error,
        )
        finding.evidence.append(difference_evidence.measured(difference, source))
        finding.evidence += explanation.held_to(ruling, difference, self.options.bounds)
        if inspects and self.inspections:
            self.inspections -= 1
            allowed = min(ruling.limit * difference.norm, 0.3 * difference.distance)
            result = Result(difference, variants=variants)
            difference_evidence.inspect(finding, fit, result, allowed, self._job_numbers)
        finding.evidence.append(FirstDifference(inputs_agreed=True))
        return finding


def new_finding(code: str, kind: Kind, spot: Spot, ranks: list[int]) -> Finding:
    record = spot.stored.record
    finding = Finding(code, kind, Position.at(record.step), Site(record.role, record.name), spot.leaf, record.step)
    finding.ranks, finding.cause = ranks, spot.cause
    finding.source, finding.source_text = record.source, spot.stored.source_text
    return finding
