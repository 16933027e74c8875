"""What a call's inputs say of its batch: which slots hold tokens, and where sequences begin.

Inputs are told apart by their values and by what the model does with them, never by their names.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from easy_debug.analysis.resharding.assembly import load_dense
from easy_debug.analysis.tokens.calls import ModelCall
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.roles import Role
from easy_debug.store.runs.stored_record import StoredRecord

# A lookup of so few ids is one of the types of tokens.
_MOST_TYPES = 3


@dataclass(eq=False)
class Batch:
    """Rows of slots. A slot holds a token or padding."""

    # The ranks that were given just these inputs, and the later stages of their pipeline.
    calls: list[ModelCall]
    ids: np.ndarray
    real: np.ndarray
    # Whether an input told which slots are padding.
    is_masked: bool = False
    positions: np.ndarray | None = None
    # The slots at which cumulative lengths let a sequence begin.
    starts: np.ndarray | None = None
    # How many columns a token can look at, those of earlier calls included, if a mask tells.
    width: int = 0
    # The leaf of the ids, those that describe the batch, and those that repeat the ids as labels.
    path: str = ""
    describing: set[str] = field(default_factory=set)
    labels: set[str] = field(default_factory=set)
    # How many tokens count in a mean loss.
    targets: int = 0
    # The rows that `generate()` returned, if this was its last call.
    result: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return self.ids.shape[0]

    @property
    def columns(self) -> int:
        return self.ids.shape[1]

    @property
    def is_described(self) -> bool:
        """Whether its inputs would show padding. Positions that count on through it do not."""
        return (
            self.is_masked
            or self.starts is not None
            or bool(self.positions is not None and (self.positions[:, 1:] == 0).any())
        )

    @property
    def trains(self) -> bool:
        return any(call.has_gradients for call in self.calls)


def is_integer(leaf: Leaf) -> bool:
    return leaf.is_tensor and leaf.dtype.startswith(("int", "uint"))


def _values(stored: StoredRecord, leaf: Leaf) -> np.ndarray:
    return load_dense(stored.stored(leaf)).values()


def _lookups(call: ModelCall) -> Iterator[tuple[StoredRecord, Leaf]]:
    """Yield the integers for which a module without children gave one vector each."""
    for given, made in itertools.pairwise(call.records):
        if (given.record.role, made.record.role, made.record.name) == (Role.INPUT, Role.OUTPUT, given.record.name):
            index, vectors = given.leaves, made.leaves
            if index and vectors and is_integer(index[0]) and vectors[0].shape[:-1] == index[0].shape:
                yield given, index[0]


def _ids_leaf(call: ModelCall) -> Leaf | None:
    """Return the input that the model looks up first. Where its inside was not recorded, the first that can be."""
    candidates = [
        leaf for leaf in call.entry.leaves if is_integer(leaf) and len(leaf.shape) in (1, 2) and leaf.size
    ]
    if not candidates:
        return None
    for _, index in _lookups(call):
        for leaf in candidates:
            if (leaf.size, leaf.stats.max, leaf.stats.min) == (index.size, index.stats.max, index.stats.min):
                return leaf
    return next((leaf for leaf in candidates if (leaf.stats.max or 0) > 1), None)


def _counts_up(values: np.ndarray, real: np.ndarray | bool = True) -> bool:
    """Whether most tokens are numbered one above the token before them."""
    steps = np.diff(values, axis=-1)
    counted = np.broadcast_to(real, values.shape)[..., 1:] & (values[..., 1:] != 0)
    return bool(values.min() >= 0 and 2 * np.count_nonzero(counted & (steps == 1)) >= np.count_nonzero(counted))


def _is_offset(values: np.ndarray, ids: np.ndarray) -> bool:
    return values.shape == ids.shape and np.unique((ids - values)[values != 0]).size <= 2


def _has_second_text(call: ModelCall, ids: np.ndarray) -> bool:
    """A decoder's tokens are not its encoder's, and nothing tells which activations belong to which."""
    for stored, leaf in _lookups(call):
        if len(leaf.shape) == 2 and leaf.shape[0] == len(ids) and (leaf.stats.max or 0) >= _MOST_TYPES:
            values = _values(stored, leaf)
            # A rank may look up only its own columns, or only the ids in its own part of the vocabulary.
            are_positions = _counts_up(values) or (len(values) > 1 and _counts_up(values.T))
            if not (are_positions or np.isin(values, ids).all() or _is_offset(values, ids)):
                return True
    return False


def _is_padding(ids: np.ndarray, slots: np.ndarray) -> bool:
    """Padding is one id, at the ends of rows. That tells its mask from types of tokens, and from other masks."""
    return not slots.all() and np.unique(ids[slots]).size <= 1


def _take_mask(batch: Batch, values: np.ndarray, trusts: bool) -> bool:
    is_wide_enough = values.ndim == 2 and len(values) == batch.rows and values.shape[1] >= batch.columns
    # One column of zeros or ones is the position of a first or second token.
    if not is_wide_enough or values.shape[1] == 1 or not np.isin(values, (0, 1)).all():
        return False
    own = values[:, -batch.columns :].astype(bool)
    for real in (own, ~own) if batch.real.all() else ():
        is_at_ends = (np.count_nonzero(np.diff(real, prepend=False, append=False), axis=1) <= 2).all()
        if (is_at_ends and _is_padding(batch.ids, ~real)) or (trusts and real.any(1).all()):
            batch.real, batch.is_masked = real, batch.is_masked or real is own or not real.all()
            batch.width = max(batch.width, values.shape[1])
            return True
    return False


def _take_labels(batch: Batch, values: np.ndarray) -> bool:
    if values.shape != batch.ids.shape:
        return False
    is_target = values >= 0
    repeats_ids = batch.columns > 1 and bool(((values == batch.ids) | ~is_target)[batch.real].all())
    if repeats_ids or not is_target.all():
        batch.targets = int(np.count_nonzero(is_target[:, int(repeats_ids) :]))
    return repeats_ids


def _take_lengths(batch: Batch, values: np.ndarray) -> bool:
    real = np.flatnonzero(batch.real)
    is_cumulative = values.ndim == 1 and len(values) > 1 and values[0] == 0 and (np.diff(values) >= 0).all()
    if not is_cumulative or values[-1] != len(real):
        return False
    batch.starts = np.zeros(batch.ids.shape, bool)
    batch.starts.flat[real[values[values < len(real)]]] = True
    return True


def _take_positions(batch: Batch, values: np.ndarray) -> bool:
    if values.shape not in (batch.ids.shape, (1, batch.columns), (batch.columns,)):
        return False
    values = np.broadcast_to(values, batch.ids.shape)
    # Zeros and ones alone are types of tokens.
    if values.max() < min(batch.columns - 1, 2) or not _counts_up(values, batch.real):
        return False
    # Of two, the one that starts again tells more. The other counts the columns of a cache.
    if batch.positions is None or np.count_nonzero(values == 0) > np.count_nonzero(batch.positions == 0):
        batch.positions = values
    return True


def _pad_by_positions(batch: Batch) -> None:
    """Without a mask, padding shows as positions that stay at 0."""
    if batch.positions is None or batch.is_masked or batch.columns == 1:
        return
    at_zero = batch.positions == 0
    idle = at_zero & np.pad(at_zero[:, 1:], ((0, 0), (0, 1)), constant_values=True)
    if _is_padding(batch.ids, idle):
        batch.real = ~idle


def _take_others(batch: Batch, others: dict[str, np.ndarray], trusts_masks: bool) -> None:
    batch.describing = {path for path, values in others.items() if _take_mask(batch, values, trusts_masks)}
    for path, values in others.items():
        if path in batch.describing or values.dtype.kind not in "iu":
            continue
        if _take_labels(batch, values):
            batch.labels.add(path)
        elif _take_lengths(batch, values) or _take_positions(batch, values):
            batch.describing.add(path)
    _pad_by_positions(batch)


class Manner(NamedTuple):
    """How to read inputs that may be read in several ways."""

    # Whether padding may hold any ids, and whether the ids have a column for each sequence.
    trusts_masks: bool = False
    is_time_first: bool = False


def read_batch(calls: list[ModelCall], manner: Manner) -> Batch | None:
    """Return None if the call was given no text."""
    entry, leaf = calls[0].entry, _ids_leaf(calls[0])
    if leaf is None or (manner.is_time_first and leaf.shape[0] == 1 < leaf.size):
        return None

    def by_rows(other: Leaf) -> np.ndarray:
        values = _values(entry, other)
        return values.T if manner.is_time_first and other.shape == leaf.shape else values

    ids = np.atleast_2d(by_rows(leaf)).astype(np.int64)
    batch = Batch(calls, ids, np.ones(ids.shape, bool), path=leaf.path)
    others = (other for other in entry.leaves if other is not leaf and len(other.shape) in (1, 2) and other.size)
    _take_others(batch, {other.path: by_rows(other) for other in others}, manner.trusts_masks)
    # One integer for each sample is no text.
    is_text = len(leaf.shape) == 2 or batch.positions is not None or batch.starts is not None
    if not is_text or _has_second_text(calls[0], ids.T if manner.is_time_first else ids):
        return None
    batch.targets = batch.targets or int(np.count_nonzero(batch.real))
    if (result := calls[0].result) and len(result.leaves[0].shape) == 2:
        batch.result = _values(result, result.leaves[0]).astype(np.int64)
    return batch
