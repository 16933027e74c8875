"""What differs between the ranks of a run, or between two passes of one."""

from __future__ import annotations

from easy_debug.analysis.findings import evidence as facts
from easy_debug.base.selection import name_ranks
from easy_debug.report.wording.differences import describe
from easy_debug.report.wording.dispatch import Subject, headline, lines
from easy_debug.schema.roles import Role

_FIRST_APART = {
    Role.PARAM: "a parameter came apart first: the ranks did not make the same update, or something changed it",
    Role.BUFFER: "a buffer came apart first",
    Role.GRAD: "a gradient came apart first: it was not reduced, or was changed afterwards on some ranks",
    Role.OPTIMIZER: "the learning rate, or another setting of the optimizer, came apart first",
    Role.OPTIMIZER_STATE: "the optimizer's state came apart first: it was not restored or updated on all ranks alike",
    Role.RESULT: "the weights came apart in the last update",
}


@headline.register
def _ranks_apart(evidence: facts.RanksApart, subject: Subject) -> str:
    finding, odd = subject.finding, name_ranks(subject.finding.ranks)
    if not evidence.others:
        return f"{odd} disagree, with no majority, at step {finding.step}"
    one, several = ("differs from", "differ from") if finding.last_equal is None else ("leaves", "leave")
    return (
        f"{odd} {one if len(finding.ranks) == 1 else several} {name_ranks(evidence.others)} at step {finding.step}"
    )


@lines.register
def _digests_differ(evidence: facts.DigestsDiffer, subject: Subject) -> list[str]:
    if evidence.estimate is None:
        return [f"the digests differ, and the values cannot be read: {evidence.trouble}"]
    return [
        f"the digests differ; relative error {evidence.estimate.difference.error:.2g}: {describe(evidence.estimate)}"
    ]


@lines.register
def _first_apart(evidence: facts.FirstApart, subject: Subject) -> list[str]:
    return [_FIRST_APART[subject.finding.site.role]]


@headline.register
def _is_missing_on(evidence: facts.OthersHaveIt, subject: Subject) -> str:
    return f"{subject.place} is missing on {name_ranks(subject.finding.ranks)} at step {subject.finding.step}"


@lines.register
def _others_have_it(evidence: facts.OthersHaveIt, subject: Subject) -> list[str]:
    if evidence.are_replicas:
        return [f"it is there on {name_ranks(evidence.ranks)}, so these replicas do not make the same update"]
    return ["other ranks recorded it here, and these record it elsewhere"]


@headline.register
def _within_run(evidence: facts.WithinRun, subject: Subject) -> str:
    own = (headline(other, subject) for other in subject.finding.evidence if other is not evidence)
    run = "both runs" if evidence.is_in_both else f"the {evidence.which.noun}"
    return f"in {run}, {next(filter(None, own))}"


@headline.register
def _same_value(evidence: facts.SameValue, subject: Subject) -> str:
    return f"{name_ranks(evidence.ranks)} hold the same value at step {subject.finding.step}"


@lines.register
def _earlier_type(evidence: facts.EarlierType, subject: Subject) -> list[str]:
    return [f"it was {evidence.type_name}"]
