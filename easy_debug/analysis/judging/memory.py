"""What the judge keeps from step to step."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from easy_debug.analysis.judging.facts import Facts, Nature
from easy_debug.analysis.judging.lineage import Carried
from easy_debug.analysis.judging.ruling import Measurement, Ruling
from easy_debug.analysis.judging.update_audit import Audit, UpdateAudit
from easy_debug.analysis.matching.pair import Pair
from easy_debug.schema.roles import Role

_LASTING = (Nature.WEIGHT, Nature.BUFFER, Nature.MOMENT)


class _Past(NamedTuple):
    measured: Measurement
    step: int | None
    was_wrong: bool


def _key(pair: Pair, measured: Measurement) -> Hashable:
    site = pair.site
    if site.role is Role.RESULT or (site.lane and site.role is not Role.DUMP):
        # A validation's weights, and the last ones, are the same weights.
        site = site._replace(role=Role.PARAM if site.role is Role.RESULT else site.role, lane="")
    return site, pair.leaf, measured.fit[0].tiles[0].copies[0].ranks[0]


class Memory:
    def __init__(self) -> None:
        # The errors that passed in earlier steps, and the largest distance of a weight of each shape.
        self.earlier = Carried()
        self.weight_distances: dict[tuple[int, ...], float] = {}
        # Whether a step has been judged before this one.
        self.has_steps = self._has_begun = False
        self._optimizers: set[str] = set()
        self._pasts: dict[Hashable, _Past] = {}
        # The largest relative error of each watched parameter's gradients, which its moments remember.
        self._gradient_errors: dict[str, float] = {}
        # By the step that made the update.
        self._audits: dict[int | None, UpdateAudit] = {}

    @property
    def is_adaptive(self) -> bool:
        """Any optimizer may be. Its class only ever makes the judge stricter."""
        return self._optimizers != {"SGD"}

    def start_step(self, first: Pair) -> None:
        self.has_steps, self._has_begun = self._has_begun, True
        self._audits = dict(list(self._audits.items())[-1:])
        if first.sides:
            self._audits[first.step] = UpdateAudit(first.sides)

    def has_seen(self, pair: Pair, measured: Measurement) -> bool:
        return _key(pair, measured) in self._pasts

    def before(self, pair: Pair, measured: Measurement) -> Measurement | None:
        """Return a value's last measurement. A difference that was once a finding excuses nothing later."""
        past = self._pasts.get(_key(pair, measured))
        return None if past is None or past.was_wrong else past.measured

    def gradient_error(self, pair: Pair) -> float | None:
        return None if pair.role is Role.DUMP else self._gradient_errors.get(pair.site.name)

    def audit(self, pair: Pair, measured: Measurement) -> Audit | None:
        """Of a watched weight that has been seen, if just one update lies between then and now."""
        then = self._pasts[_key(pair, measured)].step
        if pair.role is Role.DUMP or pair.site.lane or pair.step is None or then not in self._audits:
            return None
        is_next = then == (pair.step if pair.role is Role.RESULT else pair.step - 1)
        return self._audits[then].of(pair, measured) if is_next else None

    def learn(self, pair: Pair, measured: Measurement, facts: Facts, ruling: Ruling) -> None:
        role, difference = pair.role, measured.difference
        if role is Role.DUMP or facts.nature in _LASTING:
            self._pasts[_key(pair, measured)] = _Past(measured, pair.step, ruling.wrong)
        error = min(difference.error, 1.0) if difference.unequal and not ruling.wrong else None
        if role is Role.GRAD:
            rounded = 0.0 if error is None else max(error, facts.storage)
            self._gradient_errors[pair.site.name] = max(rounded, self.gradient_error(pair) or 0.0)
        elif role is Role.OPTIMIZER and pair.stored:
            self._optimizers.add(pair.stored.record.owner_type)
        elif error and facts.nature is Nature.WEIGHT:
            self.weight_distances[pair.shape] = max(
                self.weight_distances.get(pair.shape, 0.0), difference.distance
            )
