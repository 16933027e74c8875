"""Which settings the reference's optimizer takes from the job's, and which it holds the job's to."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from easy_debug.analysis.findings.evidence import SettingsDiffer
from easy_debug.analysis.findings.finding import Cause, Kind
from easy_debug.analysis.laws.audit import settings_of
from easy_debug.analysis.laws.process_step import holdings
from easy_debug.replay.recorded.model_step import ModelStep
from easy_debug.replay.referee import Doubt, Referee, Spot, new_finding
from easy_debug.replay.reference.optimizer import ReferenceOptimizer, Settings
from easy_debug.schema.roles import Role
from easy_debug.store.runs.stored_record import StoredRecord

_RATE = "lr"
# A framework may keep a setting in float32.
_TOLERANCE = 1e-6
_SCHEDULED = Doubt("settings that differ after the first step, and were taken from the job", is_note=True)


def _numbers(value: Any, key: str) -> dict[str, float]:
    if isinstance(value, (tuple, list)):
        return {
            path: number for at, item in enumerate(value) for path, number in _numbers(item, f"{key}.{at}").items()
        }
    return {key: float(value)} if hasattr(value, "__float__") and not isinstance(value, bool) else {}


def _with_numbers(value: Any, key: str, numbers: Mapping[str, float]) -> Any:
    if isinstance(value, (tuple, list)):
        return type(value)(_with_numbers(item, f"{key}.{at}", numbers) for at, item in enumerate(value))
    return (
        round(numbers[key]) if type(value) is int and numbers.get(key, 0.5) % 1 == 0 else numbers.get(key, value)
    )


class JobsSettings:
    def __init__(self, step: ModelStep):
        self._step = step
        self._groups: dict[str, tuple[StoredRecord, int, Mapping[str, Any]]] = {}
        for stored in reversed(step.settings):
            for name, (facts, group) in holdings(stored.origin, stored.record.optimizer or 0, step.number).items():
                if name in step.model.weights:
                    self._groups[step.model.local_name(name)] = stored, group, facts.flags[group]

    def _group(self, names: tuple[str, ...]) -> tuple[StoredRecord, int, Mapping[str, Any]] | None:
        return next((self._groups[name] for name in names if name in self._groups), None)

    def holds(self, names: tuple[str, ...]) -> bool:
        """Whether an optimizer that made a step holds the parameter."""
        return self._group(names) is not None

    def other_flags(self, names: tuple[str, ...], optimizer: ReferenceOptimizer) -> dict[str, tuple[str, str]]:
        """These are never taken: some only choose a kernel, and the update shows whether the others matter."""
        if (found := self._group(names)) is None:
            return {}
        own, types = optimizer.settings[names[0]], (found[0].record.owner_type, optimizer.type_name)
        flags = {key: (str(flag), str(own[key])) for key, flag in found[2].items() if own.get(key, flag) != flag}
        return flags if types[0] == types[1] else {"optimizer": types} | flags

    def changes(self, names: tuple[str, ...], optimizer: ReferenceOptimizer, referee: Referee) -> Settings:
        """The rate is the job's. A schedule may change any other setting too, but has not at the first step."""
        if (found := self._group(names)) is None:
            return {}
        stored, group, _ = found
        theirs, own, changes = settings_of(stored.record, group), optimizer.settings[names[0]], {}
        for key in optimizer.defaults:
            for path, number in _numbers(own.get(key), key).items():
                if math.isclose(theirs.get(path, number), number, rel_tol=_TOLERANCE if key != _RATE else 0):
                    continue
                changes[key] = _with_numbers(own[key], key, theirs)
                if key != _RATE and not self._step.is_first:
                    referee.leave_out(key, _SCHEDULED)
                elif key != _RATE:
                    spot = Spot(
                        stored, f"{group}.{path}", Cause.OPTIMIZER, (self._step.model, Role.OPTIMIZER, path)
                    )
                    finding = new_finding("value-mismatch", Kind.VALUE, spot, sorted(self._step.shares))
                    finding.evidence.append(
                        SettingsDiffer({f"{path} of {names[0]}": (f"{theirs[path]:g}", f"{number:g}")})
                    )
                    referee.fault(spot, finding.ranks, finding)
        return changes
