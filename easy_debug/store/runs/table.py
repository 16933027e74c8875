"""A run's statistics as columns, with one row for each leaf."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from easy_debug.schema.leaf import Leaf, Stats
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs import detail, light_steps
from easy_debug.store.runs.index import Index

# A count is a float, so that NaN can say that it is not known.
_TYPES = {
    **dict.fromkeys(("step", "rank", "attempt"), np.int64),
    **dict.fromkeys(("phase", "name", "leaf"), object),
    **dict.fromkeys(("micro", "call"), np.int64),
    "eval": bool,
    **dict.fromkeys(("dtype", "shape"), object),
    **dict.fromkeys(("min", "max", "mean", "norm", "rms", "nan", "inf"), np.float64),
    **dict.fromkeys(("level", "source", "gap"), object),
}
# These have only samples, sizes or other records.
_WITHOUT_STATISTICS = (Role.UPDATE, Role.NORMS, Role.DETAIL)
Writers = Iterable[tuple[Index, list[Record]]]


def _number_statistics(leaf: Leaf) -> Stats:
    """A Python number is stored as its text."""
    if leaf.value is None or leaf.dtype not in ("float", "int", "bool") or len(leaf.value) > 300:
        return leaf.stats
    number = float(leaf.inline_value())
    if math.isfinite(number):
        return Stats(number, number, number, abs(number), nan_count=0, inf_count=0)
    return Stats(nan_count=int(math.isnan(number)), inf_count=int(math.isinf(number)))


def _measures(leaf: Leaf, has_shape: bool) -> tuple[Any, ...]:
    stats = leaf.stats if leaf.is_tensor else _number_statistics(leaf)
    finite = leaf.size - stats.nonfinite
    rms = stats.norm / math.sqrt(finite) if stats.norm is not None and finite else None
    shape, norm = (leaf.tensor_shape, stats.norm) if has_shape else (None, None)
    return leaf.dtype, shape, stats.min, stats.max, stats.mean, norm, rms, stats.nan_count, stats.inf_count


def _with_sizes(index: Index, records: list[Record]) -> Iterator[Record]:
    """At level auto, add a record for each tensor of which a step has only a size."""
    yield from records
    sizes = light_steps.sizes_of(index, [record for record in records if record.partial])
    known = {(record.role, record.name, record.is_eval) for record in records}
    for column, size in zip(index.columns, () if sizes is None else sizes.tolist()):
        if not size < 0 and (column.role, column.name, column.is_eval) not in known:
            yield light_steps.with_size(column, records[0].step, size)


def _rows(index: Index, record: Record) -> Iterator[tuple[Any, ...]]:
    step, level = (record.step, index.rank, index.attempt), "norm" if record.stands_in else record.level.value
    for leaf in record.leaves or [Leaf("", "")]:
        # The shape that goes with a size is that of an earlier step, and a batch's may have changed.
        measures = _measures(leaf, has_shape=not record.stands_in or record.role.traits.of_parameter)
        place = record.role.phase, record.name, leaf.path, record.micro, record.call, record.is_eval
        yield *step, *place, *measures, level, record.source, record.gap


def _column(cells: Iterable[Any], kind: Any, length: int) -> np.ndarray:
    return np.fromiter(
        (math.nan if cell is None else cell for cell in cells) if kind is np.float64 else cells, kind, length
    )


def table(writers: Writers, is_wanted: Callable[[Record], bool]) -> dict[str, np.ndarray]:
    """`writers` has each process's records of each step."""
    rows: list[tuple[Any, ...]] = []
    for index, records in writers:
        if index.facts.auto:
            records = [record for record in records if not record.kept]
            is_thinned = detail.was_thinned(index, records)
            records = list(
                _with_sizes(index, detail.thinned(records) if is_thinned else detail.with_detail(index, records))
            )
        for record in records:
            if record.role not in _WITHOUT_STATISTICS and is_wanted(record):
                rows += _rows(index, record)
    columns = zip(*rows) if rows else [()] * len(_TYPES)
    return {name: _column(cells, kind, len(rows)) for (name, kind), cells in zip(_TYPES.items(), columns)}
