"""Makes the records of one model in one step, as far as its filters admit them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from re import Pattern
from typing import NamedTuple

from msgspec import structs

from easy_debug.capture.probes.filters import Filters
from easy_debug.capture.probes.watcher import raise_if_harmful
from easy_debug.capture.recording import environment, lifetime
from easy_debug.capture.recording.recorder import Draft, Value
from easy_debug.capture.recording.session import Session
from easy_debug.capture.runtime.updates import updates
from easy_debug.schema.layouts import Layout
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Phases, Role


class Named(NamedTuple):
    """What becomes one record."""

    name: str
    values: list[Value]
    # The class of its module, for the filters.
    kind: type | None = None
    layout: Layout | None = None


def _stops_job(role: Role) -> bool:
    """Whether `on_nonfinite="raise"` applies. Under a loss scaler, gradients overflow by design."""
    return role.traits.must_be_finite and not (role.carries_loss_scale and updates.loss_is_scaled)


class StepRecords:
    def __init__(self, filters: Filters, phases: Phases, layouts: Sequence[tuple[Pattern[str], Layout]] = ()):
        self.filters, self.phases, self.roles, self._layouts = filters, phases, phases.roles, layouts
        self.step: int | None = None
        # None if the step is not wanted.
        self.session: Session | None = None
        self.stage: int | None = None
        # While an op of a compiled graph runs: the line and the autocast under which it was traced.
        self.traced: tuple[tuple[str, int], str | None] | None = None
        self._level = Level.TENSOR

    def is_at(self, step: int) -> bool:
        return step == self.step and (self.session is None or self.session is lifetime.existing())

    def begin(self, step: int) -> None:
        self.step, self.session = step, None
        self.session = self.filters.open(step)
        if self.session is not None:
            self._level = self.filters.level or self.session.settings.level

    def number_of(self, optimizer: object) -> int:
        assert self.session is not None
        if optimizer not in self.session.optimizers:
            self.session.optimizers[optimizer] = next(self.session.optimizer_numbers)
        return self.session.optimizers[optimizer]

    def _level_of(self, role: Role) -> Level:
        if role is Role.OPTIMIZER_STATE and not (self.phases.are_named and self._level is Level.TENSOR):
            return Level.FINGERPRINT
        return Level.FINGERPRINT if role.traits.is_term else self._level

    def new(self, role: Role) -> Record:
        """Return a record of this step and the user's present line, with no name yet."""
        assert self.session is not None and self.step is not None
        if self.traced is None:
            label, variant = self.session.source(environment.model_frame(sys._getframe(1)))
        else:
            label, variant = self.session.source_at(*self.traced[0])
        record = Record(
            step=self.step,
            role=role,
            name="",
            source=label,
            source_variant=variant,
            stage=self.stage,
            level=self._level_of(role),
            leaves=[],
        )
        self.session.stamp(record, self.traced and self.traced[1])
        return record

    def admitted(self, name: str, values: Iterable[Value], kind: type | None = None) -> list[Value]:
        names, wants = (name,), self.filters.wants
        return [value for value in values if wants(names, value.path, kind, getattr(value.content, "dtype", None))]

    def _declared(self, role: Role, named: Named) -> Layout | None:
        """The user's layouts are those of weights and activations, which a term of a gradient does not have."""
        declared = () if role.traits.is_term else self._layouts
        return next((layout for pattern, layout in declared if pattern.search(named.name)), named.layout)

    def hand_in(self, draft: Draft) -> None:
        assert self.session is not None
        self.session.recorder.put(draft)

    def put(self, template: Record, named: Named, exact: bool | None = None) -> Record | None:
        """Return the record, if one was made. Without `exact`, a large fingerprint gets no digest."""
        session, role = self.session, template.role
        values = self.admitted(named.name, named.values, named.kind)
        if not values or session is None:
            return None
        record = structs.replace(template, name=named.name, layout=self._declared(role, named), leaves=[])
        if exact is None:
            # Activations are compared across ranks, and so need a digest, only if they are the batch or were declared.
            exact = not role.traits.of_call or record.is_model_input or record.layout is not None
        draft = session.recorder.capture(record, values, exact)
        raises = self.filters.raises and _stops_job(role)
        session.recorder.put(draft, now=raises)
        if raises:
            raise_if_harmful(record, session.me.rank)
        return record
