"""At level auto, most tensors of a step have only a size. A record can stand in for each of them."""

from __future__ import annotations

import functools
import math

import numpy as np
from msgspec import structs

from easy_debug.base.errors import DamagedError
from easy_debug.schema.events import Column
from easy_debug.schema.leaf import Leaf, Stats
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.store.runs.index import Index
from easy_debug.tensors import norms

_NAN = Stats(nan_count=1, inf_count=0, neg_inf_count=0, rough=True)
_INFINITY = Stats(nan_count=0, inf_count=1, neg_inf_count=0, rough=True)
_MAY_BE_MASKED = Stats(nan_count=0, inf_count=1, neg_inf_count=1, rough=True)


def sizes_of(index: Index, records: list[Record]) -> np.ndarray | None:
    """Return the root mean square of each column, or None if the step has none. Some may be `norms.ABSENT`."""
    texts = [record.norms for record in records if record.norms is not None]
    if not texts:
        return None
    sizes = np.full(len(index.columns), norms.ABSENT)
    try:
        for part in map(norms.decode, texts):
            sizes[: len(part)] = np.maximum(sizes[: len(part)], part)
    except (DamagedError, ValueError):
        index.note_loss(f"{index.name} is damaged: its norms do not fit its columns. Copy or merge the run again.")
    return sizes


@functools.lru_cache(maxsize=1 << 14)
def template(column: Column) -> Record:
    leaf = Leaf(column.path, column.dtype, column.shape)
    return Record(
        step=0,
        role=column.role,
        name=column.name,
        is_eval=column.is_eval,
        source=column.source,
        source_variant=column.source_variant,
        modal=column.modal,
        eval_mode=column.eval_mode,
        partial=True,
        stands_in=True,
        level=Level.STATS,
        leaves=[leaf],
    )


def with_size(column: Column, step: int, size: float) -> Record:
    record = template(column)
    stats = Stats(norm=size * math.sqrt(record.leaves[0].size))
    if not math.isfinite(size):
        stats = _NAN if size != size else _MAY_BE_MASKED if column.may_be_masked else _INFINITY
    return structs.replace(record, step=step, leaves=[structs.replace(record.leaves[0], stats=stats)])
