"""Puts the tensors that have only a size among the records of a light step, if one is not finite."""

from __future__ import annotations

import numpy as np
from msgspec import structs

from easy_debug.schema.record import Record
from easy_debug.schema.roles import STEP_ORDER, Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.light_steps import sizes_of, with_size
from easy_debug.store.runs.step_reader import FOR_LAWS_ONLY
from easy_debug.tensors import norms


def in_place_of_norms(index: Index, records: list[Record]) -> list[Record]:
    """Take all of a process's records of a step, and leave out those that only the laws read.

    If a size is not finite, the tensors that have nothing else stand among the rest.
    """
    sizes = sizes_of(index, [record for record in records if record.partial]) if index.facts.auto else None
    step, last = records[0].step if records else 0, records[-1].seq if records else 0
    records = [record for record in records if record.role not in FOR_LAWS_ONLY]
    if sizes is None or np.isfinite(sizes).all():
        return records
    known = {(record.role, record.name, record.is_eval) for record in records}
    # An evaluation follows the training of the step before, and so comes first.
    new = sorted(
        (
            with_size(column, step, size)
            for column, size in zip(index.columns, sizes.tolist())
            if size != norms.ABSENT
            and (column.role is Role.OUTPUT or (column.role, column.name, False) not in known)
        ),
        key=lambda record: (not record.is_eval, STEP_ORDER[record.role]),
    )
    every = []
    for record in records:
        while new and (new[0].is_eval or STEP_ORDER[new[0].role] < STEP_ORDER.get(record.role, -1)):
            every.append(new.pop(0))
        every.append(record)
    every += new
    return [structs.replace(record, seq=last - len(every) + at + 1) for at, record in enumerate(every)]
