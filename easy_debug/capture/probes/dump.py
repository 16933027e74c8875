"""Records one value that the user handed us."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from easy_debug import config
from easy_debug.base.interruptions import pass_on_interruption
from easy_debug.base.selection import Selection, pack_numbers, selects
from easy_debug.capture.recording import gaps, lifetime
from easy_debug.capture.recording.drafts import Draft
from easy_debug.capture.recording.failures import failed
from easy_debug.capture.recording.session import wants
from easy_debug.ranks.identity import process_group_module
from easy_debug.ranks.job import as_step, job
from easy_debug.schema.layouts import Layout, Local, Replicated, parse_layout, within
from easy_debug.schema.leaf import Leaf, Use, parse_use
from easy_debug.schema.levels import Level, parse_level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role


class Caller(NamedTuple):
    function: str
    path: str
    line: int


def _declared_layout(layout: Any, group: Any) -> Layout | None:
    parsed = None if layout is None else parse_layout(layout)
    if group is None:
        return parsed
    dist = process_group_module()
    if isinstance(group, (list, tuple, range)):
        ranks = list(group)
    elif dist is None or type(group) is int:  # Torch hands a number to ranks outside a new group.
        return Local()
    else:
        ranks = dist.get_process_group_ranks(group.get_group() if hasattr(group, "get_group") else group)
    return within(parsed or Replicated(assumed=True), pack_numbers(ranks))


def _words(keys: Any) -> list[str]:
    if keys is None:
        return []
    return list(map(str, keys)) if isinstance(keys, (list, tuple)) else [str(keys)]


def _teller(record: Record, value: Any, use: Use | None, writer: str) -> Callable[[Leaf], None]:
    """Return what gives each leaf its facts. What the user says goes before what a tensor tells."""
    facts = {}
    if "torch" in sys.modules:
        from easy_debug.capture.probes.dumped_facts import told_by
        from easy_debug.capture.runtime import autograd

        record.backward = type(autograd.current_node()).__name__ if autograd.is_recomputing() else None
        try:
            facts = told_by(record, value, writer)
        except (
            Exception
        ) as error:  # The value is worth more than its facts, and without them it is judged strictly.
            pass_on_interruption(error)

    def tell(leaf: Leaf) -> None:
        if leaf.path in facts:
            facts[leaf.path].write_into(leaf)
        leaf.use = use or leaf.use

    return tell


def dump(
    value: Any,
    keys: Any,
    training_step: Any,
    value_formatter: Callable[[Any], Any] | None,
    ranks: Any,
    layout: Any,
    group: Any,
    level: str | None,
    role: str | None,
    caller: Caller,
) -> str | None:
    settings, me = config.settings(), job.who()
    step = job.step if training_step is None else as_step(training_step)
    words = _words(keys)
    name = "/".join(words) or caller.function
    only = Selection.of(ranks)
    if not (selects(only, me.rank) and wants(settings, me, step) and settings.wants_name(name)):
        return None
    record = Record(
        step=step,
        role=Role.DUMP,
        name=name,
        function=caller.function,
        layout=_declared_layout(layout, group),
        ranks=None if only is None else only.text,
        level=settings.level if level is None else parse_level(level),
        leaves=[],
    )
    use, session = None if role is None else parse_use(role), None
    try:
        session = lifetime.current(settings, me)
        if record.level is Level.AUTO:
            record.level = Level.TENSOR if session.schedule.dumps_whole(step) else Level.FINGERPRINT
        record.source, record.source_variant = session.source_at(caller.path, caller.line)
        session.stamp(record)
        value = value if value_formatter is None else value_formatter(value)
        label = "_".join([caller.function.strip("<>"), *words])
        return session.recorder.dump(record, value, label, _teller(record, value, use, session.writer.id))
    except Exception as error:
        record.level = Level.FINGERPRINT if record.level is Level.AUTO else record.level
        record.gap, record.leaves = failed(settings, repr(name[:80]), error), []
        if session is None:
            gaps.owe("some dumps", record.gap, (step, step))
        else:
            session.recorder.put(Draft(record))
        return None
