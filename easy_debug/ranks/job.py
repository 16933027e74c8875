"""The run id and the step of this process, and how its children learn them."""

from __future__ import annotations

import multiprocessing
import operator
import os
from typing import Any, NamedTuple

from easy_debug import config
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.interruptions import tolerate
from easy_debug.ranks import identity, run_id
from easy_debug.ranks.identity import Identity

_KEY = "easy_debug"


class ChangeOfId(NamedTuple):
    """The ranks have agreed on another id than the one that this rank went by."""

    former: str
    agreed: str
    children_know: bool


class _Job:
    def __init__(self) -> None:
        self.step = 0
        # Counts calls of set_step, so that watchers notice one.
        self.steps_set = 0
        # The run in which a watcher, and not set_step, last moved the step.
        self._counted_in: Any = None
        # The framework's number for our step 0, and `steps_set` when it told us.
        self._offset: tuple[int, int] | None = None
        self.chosen: str | None = None
        self.generation = 0
        self._agreed: tuple[Any, str, bool] | None = None
        self._parents_id: str | None = None
        self._childrens_id: str | None = None
        # Set until the rank's files have been moved.
        self.change_of_id: ChangeOfId | None = None
        # The settings and id of the run that is being written, and its folder.
        self._folder: tuple[tuple[str, str, str], str] | None = None
        self._bequest: dict[str, Any] | None = None

    def who(self) -> Identity:
        # In a spawned child, this arrives only after the main module has been imported.
        told = _process_config().get(_KEY)
        if type(told) is dict:
            self._inherit(told)
        elif told is None:
            _process_config()[_KEY] = _ForChildren()
        return identity.who()

    def run_id(self, me: Identity | None = None, settings: config.Settings | None = None) -> str:
        me = me or self.who()
        if named := self.chosen or (settings or config.settings()).run_id:
            return named
        if me.worker and self._parents_id:
            return self._parents_id
        state = me[:3]
        if self._agreed is None or not (self._agreed[2] or self._agreed[0] == state):
            before = self._agreed
            self._agreed = (state, *run_id.agree(me, self.generation, before and before[1]))
            # Under another rank, or as a single process, it wrote to a folder that is not this rank's.
            if before and before[1] != self._agreed[1] and before[0][0] == me.rank and before[0][1] != 1:
                self.change_of_id = ChangeOfId(before[1], self._agreed[1], self._childrens_id == before[1])
        return self._agreed[1]

    def run_folder(self, settings: config.Settings, run_id: str) -> str:
        """Return the run's absolute path, which stays the same when the job changes its directory."""
        parts = settings.root, settings.path, run_id
        if self._folder is None or self._folder[0] != parts:
            self._folder = parts, os.path.abspath(os.path.join(*parts))
        return self._folder[1]

    def _run(self) -> tuple[Any, ...]:
        settings = config.settings()
        return self.generation, self.chosen, settings.root, settings.path, settings.run_id

    def set_step(self, step: int) -> None:
        self.step, self.steps_set, self._counted_in = step, self.steps_set + 1, None

    def count_step(self, step: int) -> None:
        self.step, self._counted_in = max(self.step, step), self._run()

    def note_frameworks_step(self, count: int) -> None:
        self._offset = self._offset or (count - self.step, self.steps_set)

    @property
    def step_offset(self) -> int | None:
        """A script that goes on to set the steps itself has numbered them as it wants."""
        if self._offset is None:
            return None
        return self._offset[0] if self._offset[1] == self.steps_set else 0

    def forget_other_runs_steps(self) -> None:
        if self._counted_in and self._counted_in != self._run():
            self.step, self._counted_in = 0, None

    def reset_run_id(self) -> None:
        self.chosen = self._agreed = self._parents_id = self._folder = self._offset = self.change_of_id = None
        self.generation += 1
        config.set_home(None)
        self.forget_other_runs_steps()

    def facts(self) -> dict[str, Any]:
        me, current = self.who(), None
        with tolerate(Exception):  # Starting a child must never fail because of us.
            current = self.run_id(me) if config.enabled() else None
        self._childrens_id = current
        return {
            "identity": tuple(me),
            "run_id": current,
            "chosen": self.chosen,
            "step": self.step,
            "folder": self._folder,
            "home": config.home(),
        }

    def _inherit(self, facts: dict[str, Any]) -> None:
        _process_config()[_KEY] = _ForChildren()
        identity.set_parent(Identity(*facts["identity"]))
        self._parents_id, self._agreed, self.change_of_id = facts["run_id"], None, None
        self.chosen = self.chosen or facts["chosen"]
        self.step = self.step or facts["step"]
        self._folder = self._folder or facts["folder"]
        config.set_home(facts["home"])

    def before_fork(self) -> None:
        self._bequest = self.facts()

    def after_fork(self) -> None:
        if self._bequest:
            self._inherit(self._bequest)


def as_step(step: Any) -> int:
    try:
        number = int(step) if isinstance(step, float) and step.is_integer() else operator.index(step)
    except TypeError:
        raise EasyDebugError(f"the step {step!r} is not a whole number") from None
    if abs(number) >= 10**18:
        raise EasyDebugError(f"the step {number} is too large")
    return int(number)


def set_step(step: int) -> None:
    """Set the step of the records that follow."""
    job.set_step(as_step(step))


def _process_config() -> dict[str, Any]:
    return multiprocessing.current_process()._config  # type: ignore[attr-defined]


class _ForChildren:
    """Multiprocessing pickles its config for each spawned child. This becomes a plain dict on the way."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (job.facts(),)


job = _Job()
_process_config().setdefault(_KEY, _ForChildren())
os.register_at_fork(before=job.before_fork, after_in_child=job.after_fork)
