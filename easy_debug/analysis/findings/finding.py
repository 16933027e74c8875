"""What analysis returns."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

# Findings past this many are counted and not kept.
MAX_FINDINGS = 1000


@dataclass
class Finding:
    """Something wrong. `headline` follows the verdict, and `details` are the lines under the place."""

    kind: str
    headline: str
    name: str = ""
    leaf: str = ""
    phase: str | None = None
    step: int | None = None
    ranks: list[int] = field(default_factory=list)
    rel_error: float | None = None
    source: str | None = None
    cause: str | None = None
    tensor: str = ""
    details: list[str] = field(default_factory=list)
    # Where in the tensor the error lies, for the HTML page.
    picture: dict[str, Any] | None = field(default=None, repr=False)
    # The text of the source line.
    code: str | None = None
    last_equal: int | None = None
    # Whether an earlier finding explains it.
    consequence: bool = False
    # Whether it rests on fingerprints or statistics, not on whole values.
    estimated: bool = False
    # An undeclared value on which the ranks never agreed.
    never_agreed: bool = False

    @property
    def message(self) -> str:
        return "; ".join([self.headline, *self.details])

    @property
    def place(self) -> str:
        return place(self.phase, self.name, self.leaf)

    def to_json(self) -> dict[str, Any]:
        error = self.rel_error
        return {
            "kind": self.kind,
            "name": self.name,
            "leaf": self.leaf,
            "phase": self.phase,
            "step": self.step,
            "ranks": self.ranks,
            "rel_error": error if error is not None and math.isfinite(error) else None,
            "source": self.source,
            "cause": self.cause,
            "estimated": self.estimated,
            "message": self.message,
        }


def place(phase: str | None, name: str, leaf: str = "") -> str:
    """Return how a leaf is called in reports, such as `output of layers.0 > 1`."""
    if phase not in (None, "dump"):
        joint = " of " if phase in ("input", "output", "recompute", "grad_output", "grad") else " "
        name = name if phase == name else f"{phase}{joint}{name or 'the model'}"
    return " > ".join(part for part in (name, leaf) if part)


@dataclass
class Outcome:
    """Everything that a comparison or a check found out."""

    compared: int = 0
    # Leaves that were searched for NaNs.
    inspected: int = 0
    findings: list[Finding] = field(default_factory=list)
    total_findings: int = 0
    warnings: list[str] = field(default_factory=list)
    # Parts that could not be judged. Any of them rules out a pass.
    unjudged: list[str] = field(default_factory=list)
    # Where the two sides stopped being identical, if they did without a finding.
    inexact: str | None = None
    largest_error: tuple[float, str] = (0.0, "")
    scope: str = ""
    notes: list[str] = field(default_factory=list)
    # Data for the HTML page.
    charts: dict[str, Any] = field(default_factory=dict)

    def add(self, finding: Finding) -> None:
        self.total_findings += 1
        if len(self.findings) < MAX_FINDINGS:
            self.findings.append(finding)

    def warn(self, message: str) -> None:
        if len(self.warnings) < MAX_FINDINGS and message not in self.warnings:
            self.warnings.append(message)

    def cannot_judge(self, message: str) -> None:
        if len(self.unjudged) < MAX_FINDINGS and message not in self.unjudged:
            self.unjudged.append(message)

    @property
    def verdict(self) -> str:
        if self.findings:
            return "different"
        if self.unjudged or not self.compared:
            return "inconclusive"
        return "close" if self.inexact else "identical"
