"""Where a NaN or an infinity began."""

from __future__ import annotations

from easy_debug.analysis.findings import evidence as facts
from easy_debug.analysis.findings.finding import Cause, Finding
from easy_debug.base.selection import name_ranks
from easy_debug.report.wording.dispatch import Subject, headline, lines
from easy_debug.schema.roles import Role, place

_ORIGINS: dict[tuple[Role, Cause | None], str] = {
    (Role.OP, Cause.OP): "this op's inputs were finite, and its output is not",
    (Role.OP, Cause.DATA): "it came in with an input that no recorded op made",
    (Role.INPUT, Cause.DATA): "it came in with the model's input",
    (Role.OUTPUT, Cause.MODULE): "this module's inputs were finite, and its output is not",
    (
        Role.PARAM,
        Cause.WEIGHTS,
    ): "the parameter was not finite when the step began: look at the update before, or the checkpoint",
    (Role.BUFFER, Cause.WEIGHTS): "the buffer was not finite when the step began",
    (Role.GRAD, Cause.GRADIENT): "the gradients of all outputs were finite",
    (Role.LOSS, Cause.LOSS): "the model's outputs were finite, and the loss is not",
    (
        Role.OPTIMIZER_STATE,
        Cause.OPTIMIZER,
    ): "the optimizer held it before this update: look at the last, or the checkpoint",
    (Role.RESULT, Cause.UPDATE): "it came with the last update",
}


@headline.register
def _begins(evidence: facts.Nonfinite, subject: Subject) -> str:
    is_inherited = any(isinstance(other, facts.CameFrom) for other in subject.finding.evidence)
    is_inherited |= any(
        isinstance(other, facts.Origin) and other.unseen_ranks for other in subject.finding.evidence
    )
    return f"{'a NaN' if evidence.nan else 'an infinity'} {'arrives' if is_inherited else 'begins'}{subject.where}"


@lines.register
def _counts(evidence: facts.Nonfinite, subject: Subject) -> list[str]:
    if evidence.size is None:
        return []
    return [f"{evidence.nan:,} NaN and {evidence.inf:,} infinite among {evidence.size:,} elements"]


def _how(finding: Finding, previous: str | None) -> str:
    if finding.cause is Cause.BETWEEN_MODULES:
        return f"it appeared between {previous or 'the start of the model'} and this call"
    if finding.cause is Cause.BACKWARD:
        return f"it appeared in the backward pass after {previous or 'the loss'}; watch_ops() names the op"
    otherwise = f"the last finite record was {previous}" if previous else "nothing finite was recorded before it"
    return _ORIGINS.get((finding.site.role, finding.cause), otherwise)


@lines.register
def _origin(evidence: facts.Origin, subject: Subject) -> list[str]:
    previous = evidence.previous
    said = [_how(subject.finding, None if previous is None else place(previous.role, previous.name))]
    if not evidence.saw_sources:
        said = ["what fed it was not recorded, so it may have begun there"]
    if evidence.backward_node:
        said.append(
            f"in the backward pass, in {evidence.backward_node}; the source line is that of its forward op"
        )
    if evidence.unseen_ranks:
        said.append(f"the reduction may have brought it from {name_ranks(evidence.unseen_ranks)}, not seen here")
    if evidence.module:
        said.append(f"inside the module {evidence.module}")
    return said


@lines.register
def _kept(evidence: facts.KeptForReplay, subject: Subject) -> list[str]:
    for_one = ["if the script is told how many devices to use, tell it one"] if evidence.has_many_ranks else []
    return [f"the step was kept; to find the op: {evidence.command}", *for_one]


@lines.register
def _replayed(evidence: facts.Replayed, subject: Subject) -> list[str]:
    if evidence.op is None:
        return [f"in a replay of the kept step, {_how(subject.finding, None)}"]
    inputs = "finite but for a mask of -inf; is a whole row masked?" if evidence.was_masked else "finite"
    said = [f"in a replay of the kept step it begins in {evidence.op}, whose inputs were {inputs}"]
    if evidence.backward_node:
        said.append(
            f"in the backward pass, in {evidence.backward_node}; the source line is that of its forward op"
        )
    if evidence.backward_node and evidence.is_guessed:
        said.append("the replay started from random gradients, as the job's were too large to hold")
    return said


@lines.register
def _came_from(evidence: facts.CameFrom, subject: Subject) -> list[str]:
    return [f"it began in {place(evidence.site.role, evidence.site.name)}, which the filters leave out"]


@lines.register
def _caught_later(evidence: facts.CaughtLater, subject: Subject) -> list[str]:
    return [f"{name_ranks(evidence.ranks)} caught it later"]
