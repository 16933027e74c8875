"""Level auto: decides that a step has gone wrong, and writes what was held of it."""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass, field

from msgspec import structs

from easy_debug.adapters.model import ModelTree
from easy_debug.adapters.registry import local_part
from easy_debug.base.listeners import Listeners
from easy_debug.base.selection import unpack_numbers
from easy_debug.capture.probes import model_state
from easy_debug.capture.probes.held_step import HeldPass, HeldStep
from easy_debug.capture.probes.model_state import ModelState
from easy_debug.capture.probes.step_records import Named, StepRecords, is_large, stops_job
from easy_debug.capture.probes.watcher import nonfinite_error
from easy_debug.capture.recording.drafts import Draft, Value
from easy_debug.capture.recording.failures import warn_once
from easy_debug.capture.recording.session import Session
from easy_debug.schema.events import Column, StepKept
from easy_debug.schema.layouts import FlatShard, Layout, MeshShard, Replicated
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role, place

_OVERWRITTEN = "the job changed or freed it, and it was too large to copy"

# Called with a `Keeper`, to which each model gives its part.
keeping = Listeners()


@dataclass
class Keeper:
    session: Session
    step: int
    records: list[Record] = field(default_factory=list)
    is_part: bool = False

    def _write(self, template: Record, named: Named, level: Level = Level.TENSOR, gap: str | None = None) -> None:
        """No filter applies, since a replay needs all of it."""
        record = structs.replace(template, name=named.name, layout=named.layout, level=level, gap=gap, leaves=[])
        record.kept = record.extra = True
        self.records.append(record)
        self.session.recorder.put(self.session.recorder.capture(record, named.values))

    def _write_types(self, record: Record) -> None:
        self.session.recorder.put(Draft(structs.replace(record, kept=True, extra=True, level=Level.STATS)))

    def _is_left_to_replica(self, layout: Layout | None) -> bool:
        if not isinstance(layout, Replicated) or layout.group is None:
            return False
        return self.session.me.rank != min(unpack_numbers(layout.group))

    def _write_weights(self, tree: ModelTree, state: ModelState, template: Record) -> None:
        weights = tree.parameters()
        is_shared_out = is_large(weights)
        for held in weights:
            layout = state.layout_of(held) or local_part(held.tensor)[1]
            named = state.named(held.name, [Value("", held.tensor)], state.layout_of(held))
            is_left = is_shared_out and self._is_left_to_replica(named.layout)
            self.is_part |= is_left or isinstance(layout, (FlatShard, MeshShard)) or template.stage is not None
            record = structs.replace(template, frozen=model_state.is_frozen(held))
            self._write(record, named, Level.FINGERPRINT if is_left else Level.TENSOR)

    def _write_pass(self, each: HeldPass, state: ModelState, first_weight: str | None) -> None:
        template, name = each.template, each.template.name
        generators = [Value(device, numbers) for device, numbers in each.generators.items()]
        of_generators = structs.replace(template, role=Role.RNG, root=None, arguments=None)
        self._write(of_generators, Named(state.full_name("rng"), generators))
        intact = [held.value for held in each.inputs if held.is_intact]
        template = structs.replace(template, eval_modules=each.eval_modules, module=first_weight)
        self._write(template, Named(name, intact), gap=_OVERWRITTEN if len(intact) < len(each.inputs) else None)
        if each.outputs is not None:
            self._write_types(each.outputs)
            of_gradients = structs.replace(each.outputs, role=Role.GRAD_OUTPUT)
            for gradient in each.gradients:
                self._write(of_gradients, Named(name, [gradient]))
            if each.lost_gradients:
                self._write_types(structs.replace(of_gradients, leaves=each.lost_gradients))

    def take(self, held: HeldStep, tree: ModelTree, state: ModelState, records: StepRecords) -> None:
        """Call it before an optimizer has changed the weights."""
        if held.passes:
            template, earlier = records.new(Role.PARAM), held.buffers()
            self._write_weights(tree, state, template)
            for buffer in tree.buffers():
                values = [Value("", earlier.get(buffer.name, buffer.tensor))]
                named = state.named(buffer.name, values, state.layout_of(buffer))
                self._write(structs.replace(template, role=Role.BUFFER), named)
        first_weight = next((state.full_name(weight.name) for weight in tree.parameters()), None)
        for each in held.passes:
            self._write_pass(each, state, first_weight)
        held.forget()


def _spoils_step(column: Column) -> bool:
    """Only one step is kept, so it is not spent on a NaN that the model masks away itself, or on a metric."""
    return column.role is not Role.OUTPUT or column.is_result


def keep_if_wrong(records: StepRecords) -> None:
    """Write the step of all models, once in a run, if its training is not finite. This waits for a device."""
    session, step = records.session, records.step
    if session is None or step is None or session.has_kept_step:
        return
    wrong = {column: size for column, size in session.norms.not_finite() if not column.is_eval}
    if not any(
        records.filters.raises or _spoils_step(column) for column in wrong if column.role is not Role.PARAM
    ):
        return
    session.has_kept_step, keeper = True, Keeper(session, step)
    session.writer.spare(step)
    keeping.call(keeper)
    session.recorder.flush()
    lack = next(filter(None, (record.dropped for record in keeper.records)), None)
    outcome = f", and could not be kept: {lack}" if lack else ""
    if keeper.records and not lack:
        is_infinite = any(column.role is Role.LOSS and size == math.inf for column, size in wrong.items())
        session.recorder.event(
            StepKept(step, sorted({column.role for column in wrong}), keeper.is_part, is_infinite)
        )
        outcome = ", and this rank's part of it was kept" if keeper.is_part else ", and was kept for a replay"
    warn_once(
        ("kept", session.writer.id),
        f"step {step} is not finite{outcome}. Next: easy-debug check {shlex.quote(session.run_folder)}",
    )


def raise_if_asked(records: StepRecords) -> None:
    """Under `on_nonfinite="raise"`, judge a light step's sizes. This waits for a device."""
    session, step = records.session, records.step
    if not (records.filters.raises and records.is_light) or session is None or step is None:
        return
    for column, size in session.norms.not_finite():
        if stops_job(column.role):
            keep_if_wrong(records)
            # The job may catch the error, and go on with another batch in the same step.
            session.norms.hand_in()
            where = place(column.role, column.name, column.path)
            raise nonfinite_error(size != size, where, session.me.rank, step, column.source)
