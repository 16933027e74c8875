from __future__ import annotations

from easy_debug.analysis.engine.check_rule import Check
from easy_debug.analysis.engine.law_rule import Breach, LawRule
from easy_debug.analysis.findings.finding import Cause
from easy_debug.analysis.findings.position import Tier
from easy_debug.analysis.findings.training import NeverReached
from easy_debug.analysis.laws.roster import SETTLED_AFTER, Member, Roster
from easy_debug.schema.record import parent_of
from easy_debug.schema.roles import Role


class NoGradient(LawRule):
    code = "no-gradient"
    roles = frozenset({Role.PARAM, Role.OUTPUT, Role.GRAD})
    cause = Cause.BACKWARD
    # It was so all along, and so explains no NaN and no hang.
    tier = Tier.STANDING
    settles_after = SETTLED_AFTER
    summary = (
        "A parameter is trainable, is in an optimizer and its module is called, and it never gets a gradient."
    )
    gives = "a finding; a suspicion if the module has others inside, and so may have passed the parameter over, and with --steps"
    causes = (
        "detach(), .data or no_grad() on its way to the loss, reentrant checkpointing of a block whose input needs "
        "no gradient, or an output that the loss does not use."
    )
    ignore_if = "The loss is not meant to use that module, as with a pooler. Freezing it says so too."
    headline = "{name} never gets a gradient"
    advice = "look for detach(), no_grad() or reentrant checkpointing between it and the loss; or freeze it"
    faulty = "x = checkpoint(block, frozen_embedding(ids), use_reentrant=True)"
    correct = "x = checkpoint(block, frozen_embedding(ids), use_reentrant=False)"

    def __init__(self, check: Check):
        super().__init__(check)
        self._roster = check.study(Roster)

    def _starved(self) -> list[Member]:
        roster = self._roster
        return [
            member
            for name, member in roster.members.items()
            if name in roster.held
            and not (member.has_gradient or member.has_changed)
            and member.calls
            and roster.has_gradients
        ]

    def _is_certain(self, member: Member) -> bool:
        return parent_of(member.first.record.name) not in self._roster.containers

    def finish(self) -> None:
        self.has_judged = self._roster.has_gradients and bool(self._roster.held)
        starved = self._starved()
        is_certain = any(map(self._is_certain, starved)) and self.options.steps is None
        starved.sort(key=self._is_certain, reverse=True)
        self.tell(
            [
                Breach(
                    member.first,
                    [NeverReached(member.calls, parent_of(member.first.record.name))],
                    is_certain,
                    sorted(member.ranks),
                )
                for member in starved
            ]
        )
