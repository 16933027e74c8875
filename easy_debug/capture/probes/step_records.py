"""Makes the records of one model in one step, as far as its filters admit them."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from re import Pattern
from typing import Any, NamedTuple

from msgspec import structs

from easy_debug.adapters.interface import Held
from easy_debug.adapters.registry import local_part
from easy_debug.capture.probes.filters import Filters
from easy_debug.capture.probes.turns import Turns
from easy_debug.capture.probes.watcher import raise_if_harmful
from easy_debug.capture.recording import environment, lifetime, schedule
from easy_debug.capture.recording.drafts import Draft, Value
from easy_debug.capture.recording.recorder import stored_bytes
from easy_debug.capture.recording.schedule import Depth, Plan
from easy_debug.capture.recording.session import Session
from easy_debug.capture.runtime.updates import updates
from easy_debug.schema.events import Column
from easy_debug.schema.layouts import FlatShard, Layout
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Phases, Role
from easy_debug.tensors.torch_tensors import dtype_name


class Named(NamedTuple):
    """What becomes one record."""

    name: str
    values: list[Value]
    # The class of its module, for the filters.
    kind: type | None = None
    layout: Layout | None = None


# A tensor's name and path, whether it is an evaluation's, and for a dropout or a norm whether that is in eval mode.
ColumnKey = tuple[str, str, bool, bool | None]
# With the tensor, and the class of its module.
Measured = tuple[ColumnKey, Any, type | None]
_NEW: Any = object()


def is_large(weights: Sequence[Held]) -> bool:
    shapes = (
        held.layout.whole_shape if isinstance(held.layout, FlatShard) else held.tensor.shape for held in weights
    )
    sizes = (math.prod(shape) * held.tensor.element_size() for shape, held in zip(shapes, weights))
    return sum(sizes) > schedule.MOST_WEIGHT_BYTES


def stops_job(role: Role) -> bool:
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
        # At level auto, what is recorded of this step.
        self._plan: Plan | None = None
        self.is_auto = self.is_light = False
        self.turns = Turns()
        # Until the first pass has ended, what was to be written whole.
        self.counts_bytes = True
        self.whole_bytes: Counter[Role] = Counter()

    def is_at(self, step: int) -> bool:
        return step == self.step and (self.session is None or self.session is lifetime.existing())

    def begin(self, step: int) -> None:
        self.step, self.session = step, None
        self.session = self.filters.open(step)
        self._plan, self.is_auto, self.is_light = None, False, False
        if self.session is None:
            return
        self._level = self.filters.level or self.session.settings.level
        if self._level is Level.AUTO:
            self._plan = self.session.schedule.plan(step)
            self._level = Level.TENSOR if self._plan.depth is Depth.WHOLE else Level.FINGERPRINT
            self.is_auto, self.is_light = True, self._plan.depth is Depth.LIGHT

    def fit(self, weights: Sequence[Held]) -> None:
        """At level auto, a large model is not written whole. Its size is that of all shards, which ranks agree on."""
        self.turns.fit(len(weights))
        if self.is_auto and self._level is Level.TENSOR and is_large(weights):
            self._level = Level.FINGERPRINT

    def visits(self, name: str) -> bool:
        """Whether a parameter or a buffer gets its records in this step."""
        return not self.is_light or self.turns.visits(name)

    def measure(
        self, role: Role, tensors: Iterable[Measured], scale: Any = None, are_results: bool = False
    ) -> None:
        """At level auto, add their sizes to the step's norms. `scale` is a loss scale that they still carry."""
        session, step = self.session, self.step
        if not self.is_auto or role not in self.roles or session is None or step is None:
            return
        norms, columns = session.norms, []
        for key, tensor, kind in tensors:
            number = norms.numbers.get((role, key, are_results), _NEW)
            if number is _NEW:
                number = norms.new_column(
                    (role, key, are_results), self._column(role, key, tensor, kind, are_results)
                )
            if number is not None:
                columns.append((number, tensor))
        norms.add(step, self.is_light, columns, 1.0 if scale is None else float(scale), are_results)

    def _column(
        self, role: Role, key: ColumnKey, tensor: Any, kind: type | None, is_result: bool
    ) -> Column | None:
        name, path, is_eval, eval_mode = key
        if not self.filters.wants((name,), path, kind, tensor.dtype):
            return None
        shape = () if tensor.is_nested else tuple(local_part(tensor)[0].shape)
        source, is_modal = self.new(role).source_line, eval_mode is not None
        return Column(
            role,
            name,
            path,
            dtype_name(tensor.dtype),
            shape,
            *source,
            is_eval,
            is_modal,
            bool(eval_mode),
            is_result,
        )

    def number_of(self, optimizer: object) -> int:
        assert self.session is not None
        if optimizer not in self.session.optimizers:
            self.session.optimizers[optimizer] = next(self.session.optimizer_numbers)
        return self.session.optimizers[optimizer]

    def _level_of(self, role: Role) -> Level:
        # Sketches serve to compare runs, which takes all of a step.
        if self.is_light and (role.traits.of_parameter or role is Role.BUFFER) and role is not Role.RESULT:
            return Level.STATS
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
            partial=self.is_light,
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

    def hand_in(self, draft: Draft, now: bool = False) -> None:
        assert self.session is not None
        plan, record = self._plan, draft.record
        if plan is not None:
            draft.is_passing = plan.is_passing and not record.is_lasting
        self.session.recorder.put(draft, now, later=plan is not None and plan.depth is not Depth.WHOLE)

    def _count_whole(self, session: Session, record: Record, values: list[Value]) -> None:
        if self.is_auto and not session.schedule.admits_whole(stored_bytes(values)):
            record.level = Level.FINGERPRINT
        elif self.counts_bytes:
            self.whole_bytes[record.role] += stored_bytes(values)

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
        if record.level is Level.TENSOR:
            self._count_whole(session, record, values)
        elif self.is_light and (record.is_model_input or role is Role.LOSS):
            # These stay for good, and their digests and statistics say all that the laws ask.
            record.level = Level.STATS
        draft = session.recorder.capture(record, values, exact)
        raises = self.filters.raises and stops_job(role)
        self.hand_in(draft, now=raises)
        if raises:
            raise_if_harmful(record, session.me.rank)
        return record
