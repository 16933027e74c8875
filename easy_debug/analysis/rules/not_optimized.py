from __future__ import annotations

from collections import Counter

from easy_debug.analysis.engine.check_rule import Check
from easy_debug.analysis.engine.law_rule import Breach, LawRule
from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.findings.training import NotHeld
from easy_debug.analysis.laws.roster import SETTLED_AFTER, Roster
from easy_debug.schema.events import OptimizerFacts
from easy_debug.schema.roles import Role
from easy_debug.tensors.samples import whole_shape


class NotOptimized(LawRule):
    code = "not-optimized"
    roles = frozenset({Role.PARAM, Role.GRAD})
    cause = Cause.OPTIMIZER
    settles_after = SETTLED_AFTER
    summary = "A parameter gets gradients, no optimizer holds it, and it never changes."
    gives = "a suspicion; a finding if an optimizer holds a tensor that the parameter has replaced"
    causes = (
        "The optimizer was made before load_state_dict(assign=True), a new head, a resized embedding or sharding; "
        "or its groups leave the parameter out."
    )
    ignore_if = "It is meant to stay as it is. requires_grad_(False) says so, and saves the work."
    faulty = "optimizer = AdamW(model.parameters())\nmodel.load_state_dict(saved, assign=True)"
    correct = "model.load_state_dict(saved, assign=True)\noptimizer = AdamW(model.parameters())"

    def __init__(self, check: Check):
        super().__init__(check)
        self._roster = check.study(Roster)

    def _breaches(self) -> list[Breach]:
        roster, breaches = self._roster, []
        spare: dict[object, Counter[tuple[int, ...]]] = {}
        for name, member in roster.members.items():
            if name in roster.held or member.has_changed or not member.gradients:
                continue
            index = member.first.origin
            told = [facts for facts in index.events(OptimizerFacts) if facts.model == member.model]
            if not told:
                continue
            # One that has had a gradient since is in use, by a model that is not watched.
            facts = min(told, key=lambda facts: len(facts.idle))
            shapes = spare.setdefault((index, facts.number), Counter(facts.idle))
            shape = whole_shape(member.first.leaves[0])
            is_replaced, shapes[shape] = shapes[shape] > 0, shapes[shape] - 1
            evidence = NotHeld(facts.type, len(facts.idle), is_replaced)
            breaches.append(Breach(member.first, [evidence], is_replaced, sorted(member.ranks)))
        return breaches

    def finish(self) -> None:
        self.has_judged = self._roster.has_gradients and self.can_apply()
        self.tell(self._breaches())
