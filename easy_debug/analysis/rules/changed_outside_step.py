from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Check, Step
from easy_debug.analysis.engine.law_rule import Breach, LawRule
from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.laws.edits import Edits
from easy_debug.schema.roles import Role


class ChangedOutsideStep(LawRule):
    code = "changed-outside-step"
    beside_verify = True
    roles = frozenset({Role.PARAM})
    cause = Cause.WEIGHTS
    lacks = "no update and the step after it were both recorded"
    summary = "A weight changed between an update and the next forward pass, and not by a clamp."
    gives = "a suspicion"
    causes = (
        "An average or a checkpoint that was loaded for a validation and left there, or a write through .data."
    )
    ignore_if = "The job averages, normalises or prunes its weights on purpose."
    advice = "look at what runs between optimizer.step() and the next call of the model"
    faulty = "model.load_state_dict(average)\nvalidate(model)"
    correct = "kept = deepcopy(model.state_dict())\nmodel.load_state_dict(average)\nvalidate(model)\nmodel.load_state_dict(kept)"

    def __init__(self, check: Check):
        super().__init__(check)
        self._edits = check.study(Edits)

    def visit(self, step: Step) -> None:
        self.has_judged = bool(self._edits.judged)
        self.tell([Breach(stored, [evidence]) for stored, evidence in self._edits.edits], step)
