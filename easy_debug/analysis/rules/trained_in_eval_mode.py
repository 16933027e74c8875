from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Check, Step
from easy_debug.analysis.engine.law_rule import Breach, LawRule
from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.findings.training import TrainedBefore
from easy_debug.analysis.laws.process_step import ProcessStep
from easy_debug.schema.roles import Role


class TrainedInEvalMode(LawRule):
    code = "trained-in-eval-mode"
    beside_verify = True
    roles = frozenset({Role.OUTPUT})
    cause = Cause.MODULE
    noun = "module"
    lacks = "no dropout or batch norm was called"
    summary = "A dropout or a batch norm that trained in train mode now trains in eval mode."
    gives = "a suspicion"
    causes = "model.train() is not called after a validation."
    ignore_if = "The job freezes its norms' statistics, or turns dropout off, late in training."
    advice = "is model.train() called after the validation?"
    faulty = "model.eval()\nvalidate(model)"
    correct = "model.eval()\nvalidate(model)\nmodel.train()"

    def __init__(self, check: Check):
        super().__init__(check)
        # When each was last in train mode.
        self._trained: dict[str, int] = {}
        self._in_train_mode: set[str] = set()
        self._breaches: list[Breach] = []

    def can_apply(self) -> bool:
        return self.has_judged

    def observe(self, process: ProcessStep) -> None:
        modal = [record for record in process.outputs if record.modal]
        modal += [record for record, _ in process.measured(Role.OUTPUT) if record.modal]
        if not modal or not process.turns:
            return
        self.has_judged = True
        training = {record.name for record in modal if not record.eval_mode}
        # A validation with gradients on, or a model that only passes them to another, updates nothing of its own.
        suspects = [each for each in modal if each.name not in training and each.name in self._trained]
        turns = process.turns.values() if suspects else ()
        updated = {process.model_of(name) for turn in turns for name in turn.gradients}
        updated.update(process.model_of(each.name) for each, _ in process.measured(Role.GRAD) if suspects)
        self._breaches += [
            Breach(process.stored(record), [TrainedBefore(self._trained[record.name])])
            for record in suspects
            if process.model_of(record.name) in updated
        ]
        self._in_train_mode.update(training)

    def visit(self, step: Step) -> None:
        breaches, self._breaches = self._breaches, []
        self.tell(breaches, step)
        self._trained.update(dict.fromkeys(self._in_train_mode, step.number))
        self._in_train_mode.clear()
