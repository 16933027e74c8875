"""What differs between two runs."""

from __future__ import annotations

from easy_debug.analysis.findings import evidence as facts
from easy_debug.analysis.findings.finding import Cause
from easy_debug.base.text import count, shorten
from easy_debug.report.wording.dispatch import Subject, headline, lines
from easy_debug.schema.roles import Role

_FIRST_DIFFERENCE: dict[Cause | None, str] = {
    Cause.DATA: "the data differed: the model was given other inputs",
    Cause.LEARNING_RATE: "the learning rate differed",
    Cause.OPTIMIZER: "the optimizer's settings differed",
    Cause.WEIGHTS: "the weights already differed when the step began",
    Cause.GENERATOR: "the generator's state differed, and the model draws from it",
    Cause.BETWEEN_MODULES: "the outputs before it agreed, so the fault lies in the code that leads to this call",
    Cause.MODULE: "this module got equal inputs and weights, and gave a different output",
    Cause.BACKWARD: "the forward pass agreed, so the fault lies in the loss or in the backward pass up to here",
    Cause.GRADIENT: "both passes agreed, so look at how gradients are reduced, accumulated or clipped",
    Cause.LOSS: "the model's outputs agreed, so the fault lies in the loss or in its targets",
    Cause.UPDATE: "the weights and gradients agreed, so the fault lies in the last update or after it",
    Cause.SAMPLING: "the model's outputs agreed, so the fault lies in how tokens are chosen from them",
}


@lines.register
def _first_difference(evidence: facts.FirstDifference, subject: Subject) -> list[str]:
    if not evidence.inputs_agreed:
        return ["nothing that was compared before it differed"]
    if subject.finding.site.role is Role.BUFFER:
        return ["this buffer already differed when the step began"]
    if subject.finding.site.role is Role.OPTIMIZER_STATE:
        return ["the optimizer holds other moments or master weights; were they restored with the model?"]
    return [_FIRST_DIFFERENCE[subject.finding.cause]]


@headline.register
def _is_missing(evidence: facts.OneSideLacks, subject: Subject) -> str:
    return f"{subject.place} is missing from the {evidence.lacking.noun}{subject.where}"


@lines.register
def _one_side_lacks(evidence: facts.OneSideLacks, subject: Subject) -> list[str]:
    reason = ""
    if evidence.first_step is not None:
        reason = (
            f"; the other starts at step {evidence.first_step} (--steps {evidence.first_step}- compares the rest)"
        )
    elif evidence.filters is not None:
        given = [
            f"EASY_DUMP_{name.upper()}={text} (pass --{name} too)"
            for name, text in evidence.filters.given().items()
        ]
        reason = f"; the other was recorded with {', '.join(given)}"
    elif subject.finding.site.role is Role.OPTIMIZER_STATE:
        reason = f"; in the {evidence.lacking.noun} the optimizer's state was not restored, or was cleared"
    return [f"only the {evidence.lacking.other.noun} has it{reason}"]


@lines.register
def _settings_differ(evidence: facts.SettingsDiffer, subject: Subject) -> list[str]:
    return [evidence.describe()]


@lines.register
def _one_side_skipped(evidence: facts.OneSideSkipped, subject: Subject) -> list[str]:
    noun = evidence.skipping.noun
    return [
        f"only the {noun}'s loss scaler skipped this step, so the weights part here",
        f"if the scale alone overflows, start the {noun} with a lower one",
    ]


@lines.register
def _calls_differ(evidence: facts.CallsDiffer, subject: Subject) -> list[str]:
    changes = ", ".join(
        f"{name} {shorten(repr(a), 40)} against {shorten(repr(b), 40)}" for name, (a, b) in evidence.values.items()
    )
    return [f"this module got equal tensors, but was called with {changes}"]


@lines.register
def _rest_only_scaled(evidence: facts.RestOnlyScaled, subject: Subject) -> list[str]:
    others = count(evidence.count, "other gradient")
    return [
        f"{others} differ only by a factor of {evidence.factor:.6g}, as clipping by the global norm would make them"
    ]


@lines.register
def _siblings_agree(evidence: facts.SiblingsAgree, subject: Subject) -> list[str]:
    return ["the ranks disagree here, and agree at this layer of the other blocks: a sum over them is missing"]
