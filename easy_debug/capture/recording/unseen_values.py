"""The gaps that a dump leaves where only a value's repr was seen, as of a generator or a lock."""

from __future__ import annotations

from msgspec import structs

from easy_debug.base.errors import EasyDebugError
from easy_debug.capture.recording.failures import failed
from easy_debug.config import Settings
from easy_debug.schema.record import Record
from easy_debug.schema.roles import place
from easy_debug.tensors.trees import is_unseen


def mark_unseen(record: Record, settings: Settings) -> list[Record]:
    """Mark a record that is nothing else. For a part of one, return a record of the gap, so that the rest compares."""
    gaps = []
    for leaf in record.leaves:
        if not is_unseen(leaf.value):
            continue
        error = EasyDebugError(f"{leaf.value}; dump its contents, such as list(iterator)")
        cause = failed(settings, place(record.role, record.name, leaf.path), error)
        if leaf.path:
            gaps.append(structs.replace(record, name=f"{record.name}.{leaf.path}", gap=cause, leaves=[]))
        else:
            record.gap = cause
    return gaps
