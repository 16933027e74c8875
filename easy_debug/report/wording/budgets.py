"""What a value was held to."""

from __future__ import annotations

import math

from easy_debug.analysis.findings import evidence as facts
from easy_debug.report.wording.dispatch import Subject, lines


def describe(allowed: facts.Allowed) -> str:
    parts = ", ".join(f"{words} {amount:.2g}" for words, amount in allowed.parts.items())
    if len(allowed.parts) > 1:
        parts += ", added as squares"
    if allowed.margin > 1:
        parts += f"; times {allowed.margin:g} for an estimate"
    if allowed.cancellation > 1:
        parts += f"; relative to {allowed.cancellation:.3g} times its size, as its terms may cancel"
    return f"the limit of {allowed.limit:.2g} is made of: {parts}"


@lines.register
def _allowed(evidence: facts.Allowed, subject: Subject) -> list[str]:
    return []


@lines.register
def _off_slope(evidence: facts.OffSlope, subject: Subject) -> list[str]:
    size = "large" if evidence.slope > 0 else "small"
    return [
        f"it is {100 * abs(evidence.slope):.3g}% too {size} along the baseline; "
        f"rounding explains a scale of at most {100 * evidence.limit:.2g}%"
    ]


@lines.register
def _off_terms(evidence: facts.OffTerms, subject: Subject) -> list[str]:
    return [
        f"after the backward pass, the {evidence.stray.noun} scaled it by {evidence.factor:.3g} "
        f"against its other gradients, and the {evidence.stray.other.noun} did not"
    ]


@lines.register
def _off_update(evidence: facts.OffUpdate, subject: Subject) -> list[str]:
    share = evidence.share
    if evidence.stray is None:
        if math.isinf(share):
            return ["the last update changed it in the source, and not in the baseline"]
        return [f"the last update moved it {share:.2g} times as far as in the baseline"]
    if evidence.has_other_settings:
        return [
            f"the last update moved it {share:.2g} times as far in the {evidence.stray.noun} as in the {evidence.stray.other.noun}; "
            "each follows other settings of the optimizer, so is it in another parameter group?"
        ]
    made = f": it made {round(100 * share)}% of that move" if abs(share - 1) > 0.05 else ""
    stray = evidence.stray
    return [
        f"the {stray.other.noun}'s last update follows its gradient and moments, and the {stray.noun}'s does not{made}"
    ]


@lines.register
def _fits_half(evidence: facts.FitsHalf, subject: Subject) -> list[str]:
    return [
        f"one side's values all fit {evidence.dtype}; if they were rounded to it on purpose, --tolerance says so"
    ]


@lines.register
def _may_have_role(evidence: facts.MayHaveRole, subject: Subject) -> list[str]:
    return [f'a {evidence.role} may differ this much; if it is one, dump it with role="{evidence.role}"']
