"""What a replay on a reference found."""

from __future__ import annotations

import math

from easy_debug.analysis.findings import evidence as facts
from easy_debug.report.wording.dispatch import Subject, headline, lines


@lines.register
def _other_move(evidence: facts.OtherMove, subject: Subject) -> list[str]:
    given = "from the same weight, gradient and moments"
    if math.isinf(evidence.error):
        return [f"{given}, the job's optimizer moved it and the reference's did not"]
    made = f", and made {round(100 * evidence.share)}% of it" if abs(evidence.share - 1) > 0.05 else ""
    return [f"{given}, the job's optimizer is {100 * evidence.error:.3g}% off the reference's move{made}"]


@lines.register
def _other_moment(evidence: facts.OtherMoment, subject: Subject) -> list[str]:
    return [f"it is {100 * evidence.error:.3g}% off what the reference's optimizer made of the same gradients"]


@lines.register
def _changed_after_update(evidence: facts.ChangedAfterUpdate, subject: Subject) -> list[str]:
    return [
        f"after optimizer.step(), the job changed it by {100 * evidence.error:.2g}%, and left most weights alone",
        "look at what runs between the step and the next call of the model",
    ]


@headline.register
def _untied(evidence: facts.Untied, subject: Subject) -> str:
    return f"{subject.place} is a weight of its own in the job, and is tied to {evidence.other} in the reference"


@lines.register
def _may_be_meant(evidence: facts.MayBeMeant, subject: Subject) -> list[str]:
    return [f"{evidence.reason}, perhaps on purpose"]


@lines.register
def _saved_to(evidence: facts.SavedTo, subject: Subject) -> list[str]:
    return [f"its weights, inputs and both values are saved; this loads them: {evidence.path}"]
