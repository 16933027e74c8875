"""Holds back differences that count only if they lead to another, such as that of a mask."""

from __future__ import annotations

from collections.abc import Hashable

from easy_debug.analysis.engine.compare_rule import Case
from easy_debug.analysis.findings.tokens import LedToDifference
from easy_debug.analysis.judging.tally import Tally
from easy_debug.analysis.judging.value_log import add_note
from easy_debug.analysis.matching.pair import Pair, Standing
from easy_debug.schema.record import ancestors_of, is_inside
from easy_debug.schema.roles import Role

_HARMLESS = {
    Standing.DESCRIBES: "it differs, but only describes the batch, and the outputs that it leads to agree",
    Standing.GUESSED: "it differs from what was taken for its counterpart, but the values after it agree",
}


def _signature(pair: Pair) -> Hashable:
    return pair.tasks[0].fits[0][0].leaf.signature


class HeldCases:
    """Is shown the cases of a step in the order of execution."""

    def __init__(self, tally: Tally):
        self._tally = tally
        self._held: list[Case] = []
        self._called: set[str] = set()
        # The source's tensors that have differed without harm, and the inputs that came before the first held case.
        self._harmless: set[Hashable] = set()
        self._inputs: set[Hashable] = set()

    def _caller(self, name: str) -> str:
        return next((module for module in ancestors_of(name) if module in self._called), "")

    def _is_used_by(self, module: str) -> bool:
        """Whether a module's own code was given a held value, or got it from a child."""
        sites = (case.pair.site for case in self._held)
        return any((site.name if site.role is Role.INPUT else self._caller(site.name)) == module for site in sites)

    def _drop(self) -> None:
        for case in self._held:
            pair = case.pair
            add_note(case.value, _HARMLESS[pair.standing])
            self._harmless.add(_signature(pair))
            self._tally.remark(_HARMLESS[pair.standing], pair.place)
            self._tally.outcome.note_inexact(pair.place, pair.step)
        self._held = []

    def _release(self) -> list[Case]:
        held, self._held = self._held, []
        for case in held:
            case.pair.evidence += [LedToDifference()] * (case.pair.standing is Standing.DESCRIBES)
        return held

    def end_step(self) -> list[Case]:
        """Return those that nothing has shown to be harmless."""
        self._called, self._harmless, self._inputs = set(), set(), set()
        held, self._held = self._held, []
        return held

    def _after_agreement(self, pair: Pair) -> None:
        name = pair.site.name
        if pair.role is Role.OUTPUT:
            is_settled = self._is_used_by(name) or all(is_inside(case.pair.site.name, name) for case in self._held)
        else:
            are_guesses = all(case.pair.standing is Standing.GUESSED for case in self._held)
            is_settled = are_guesses and _signature(pair) not in self._inputs
        if is_settled:
            self._drop()

    def _after_difference(self, pair: Pair) -> list[Case]:
        user = pair.site.name if pair.role is Role.OUTPUT else self._caller(pair.site.name)
        if self._is_used_by(user) or any(case.pair.standing is Standing.GUESSED for case in self._held):
            return self._release()
        self._held = []  # Something else went wrong first.
        return []

    def take(self, case: Case) -> list[Case]:
        """Return the cases that the rules are to see now."""
        pair = case.pair
        if pair.role not in (Role.INPUT, Role.OUTPUT) or case.rulings is None:
            return [case]
        self._called.add(pair.site.name)
        if case.rulings.wrong and pair.standing is not Standing.FIRM:
            self._held += [] if _signature(pair) in self._harmless else [case]
            return []
        if self._held and case.rulings.wrong:
            return [*self._after_difference(pair), case]
        if self._held and pair.standing is Standing.FIRM:
            self._after_agreement(pair)
        if pair.role is Role.INPUT:
            self._inputs.add(_signature(pair))
        return [case]
