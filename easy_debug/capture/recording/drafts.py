"""Takes what a record needs of its values, before the job changes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from easy_debug.adapters.registry import local_part
from easy_debug.capture.recording.failures import failed
from easy_debug.capture.summaries import cpu
from easy_debug.config import Settings
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.device.transfer import Pending
from easy_debug.schema.layouts import Layout
from easy_debug.schema.leaf import NO_STATS, Leaf, Signature, Stats
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import PARAMETER_GRADIENTS, PASS_ROLES, Role, place
from easy_debug.tensors import fingerprint, masks, samples, torch_tensors
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest
from easy_debug.tensors.leaves import scalar_leaf
from easy_debug.tensors.trees import flatten

if TYPE_CHECKING:
    from easy_debug.capture.summaries.common import CommonCase

# Their fingerprints need no digest that a run of version 1 or another device could match.
_SUPPLEMENTS = (Role.LOCAL_GRAD, Role.OPTIMIZER_STATE)
# One tensor is often recorded under several of these. The job may do anything between two dumps.
_REPEATING = PASS_ROLES | PARAMETER_GRADIENTS
_SAMPLED = frozenset(role for role in Role if role.traits.of_parameter)


class Descent(NamedTuple):
    """The fields of `Leaf` that say where a value came from."""

    id: int
    producers: tuple[int, ...] = ()
    maybe: tuple[int, ...] = ()
    kinked: bool = False


class Value(NamedTuple):
    """A tensor or a scalar that becomes a leaf."""

    path: str
    content: Any
    # Where the tensor itself does not tell.
    layout: Layout | None = None
    descent: Descent | None = None


@dataclass(slots=True)
class Draft:
    """A record on its way to the writer."""

    record: Record
    # Tensors to store, each with its leaf.
    tensors: list[tuple[Leaf, Dense]] = field(default_factory=list)
    # What keeps their memory alive, where they do not.
    owners: list[Any] = field(default_factory=list)
    # What an accelerator is still working on, and what is to be done once this and all earlier drafts have it.
    pending: list[Pending] = field(default_factory=list)
    afterwards: list[Callable[[], object]] = field(default_factory=list)
    # The host's memory that copies from an accelerator take.
    pinned_bytes: int = 0
    # Whether the record goes when its step is thinned.
    is_passing: bool = False

    @property
    def is_complete(self) -> bool:
        return not self.pending

    def own_memory(self) -> None:
        if self.tensors:
            self.tensors = [(leaf, dense.like(dense.raw.copy())) for leaf, dense in self.tensors]
            self.owners = []

    def complete(self) -> None:
        """Call it once its pending work has finished."""
        self.pending = []
        while self.afterwards:
            self.afterwards.pop(0)()


class Recent:
    """What is known of the tensors of this step and the one before, so that equal ones are worked on once."""

    def __init__(self) -> None:
        self._step: int | None = None
        self._now: dict[Signature, Leaf] = {}
        self._before: dict[Signature, Leaf] = {}

    def begin(self, step: int, forget: bool) -> bool:
        """Return whether the step is a new one."""
        is_new = step != self._step
        if is_new:
            self._step, self._now, self._before = step, {}, {} if forget else self._now
        return is_new

    def twin(self, leaf: Leaf) -> Leaf:
        """Return the first leaf with this digest, which may be the given one."""
        signature = leaf.signature
        first = self._now[signature] = self._now.get(signature) or self._before.get(signature) or leaf
        return first

    def stats(self, leaf: Leaf) -> Stats | None:
        stats = self.twin(leaf).stats
        return None if stats is NO_STATS else stats


def _is_sampled(record: Record, leaf: Leaf) -> bool:
    return record.role in _SAMPLED and samples.can_sample(leaf)


def _add_samples(record: Record, leaf: Leaf, content: Any) -> None:
    if _is_sampled(record, leaf):
        leaf.samples = samples.take(leaf, content)


def _change_digest(record: Record, leaf: Leaf, content: Any) -> None:
    if not isinstance(content, Dense):
        return
    if record.dropped:
        # In the host's memory it is cheap to keep the digest that the whole value would have had.
        leaf.digest = digest(content)
    elif record.partial and record.is_lasting and record.level is Level.STATS and content.is_numeric:
        # A light step's batch is compared with that of a run on any device.
        leaf.digest = fingerprint.exact_digest(content)


class _WholeCopy(Pending):
    def __init__(self, draft: Draft, leaf: Leaf, tensor: Any, measured: Recent):
        super().__init__(tensor)
        self._host = unobserved(accelerator.start_copy_to_host)(tensor)
        self._draft, self._leaf, self._measured = draft, leaf, measured
        draft.pinned_bytes += self._host.nbytes

    def finish(self, arrays: list[np.ndarray]) -> None:
        record, leaf, host, self._host = self._draft.record, self._leaf, self._host, None
        dense = torch_tensors.from_torch(host)
        known_stats = None if record.role.traits.freeform else self._measured.stats
        summary = cpu.summarise(leaf.path, dense, Level.TENSOR, host, known_stats=known_stats)
        leaf.stats, leaf.digest = summary.stats, summary.digest
        _add_samples(record, leaf, dense)
        self._draft.tensors.append((leaf, dense))


class Drafter:
    def __init__(self) -> None:
        self._common: CommonCase | None = None
        self._measured = Recent()
        # The leaves that were finite and without a mask when they were last measured on an accelerator.
        self._finite: set[tuple[Role, str, str]] = set()

    def draft(self, record: Record, values: Iterable[Value], exact: bool, settings: Settings) -> Draft:
        draft = Draft(record)
        if self._measured.begin(record.step, forget=False) and self._common:
            self._common.forget()
        for value in values:
            before = len(record.leaves)
            try:
                self._add(draft, value, exact)
            except Exception as error:
                record.gap = failed(settings, place(record.role, record.name, value.path), error)
            if value.descent:
                for leaf in record.leaves[before:]:
                    leaf.id, leaf.producers, leaf.maybe, leaf.kinked = value.descent
        return draft

    def _add(self, draft: Draft, value: Value, exact: bool) -> None:
        if type(value.content) is float:
            draft.record.leaves.append(scalar_leaf(value.path, value.content))
            return
        if not torch_tensors.is_tensor(value.content):
            self._add_on_cpu(draft, value.path, value.content)
            return
        tensor, own_layout = local_part(value.content)
        layout, is_on_device = own_layout or value.layout, accelerator.holds(tensor)
        if not is_on_device and self._add_common(draft, value.path, tensor, layout, exact):
            return
        exact = exact or not tensor.is_floating_point()
        is_ordinary = torch_tensors.is_ordinary(tensor)
        if is_ordinary and is_on_device and torch_tensors.has_arithmetic(tensor):
            self._start_on_device(draft, torch_tensors.type_leaf(value.path, tensor, layout), tensor, exact)
            return
        # A sparse or nested tensor, or a subclass, may be several leaves.
        for inner, content in flatten(torch_tensors.from_torch(tensor)).items():
            if isinstance(content, Dense):
                content.layout = layout
            path = ".".join(filter(None, (value.path, inner)))
            self._add_on_cpu(draft, path, content, tensor if is_ordinary else None, exact)

    def _add_common(self, draft: Draft, path: str, tensor: Any, layout: Layout | None, exact: bool) -> bool:
        """Return False, with nothing done, if the quick way does not apply."""
        if self._common is None:
            from easy_debug.capture.summaries.common import CommonCase

            self._common = CommonCase()
        record = draft.record
        if record.level is not Level.FINGERPRINT:
            found = self._common.whole(path, tensor, None if record.role.traits.freeform else self._measured.stats)
        else:
            role = record.role
            found = self._common.fingerprint(path, tensor, layout, exact, role in _SUPPLEMENTS, role in _REPEATING)
        if found is None:
            return False
        leaf, dense, owner = found
        leaf.layout = layout
        _change_digest(record, leaf, dense)
        _add_samples(record, leaf, dense)
        record.leaves.append(leaf)
        if record.level is Level.TENSOR:
            draft.tensors.append((leaf, dense))
            draft.owners.append(owner)
        return True

    def _add_on_cpu(self, draft: Draft, path: str, content: Any, tensor: Any = None, exact: bool = True) -> None:
        record = draft.record
        is_stored = record.level is Level.TENSOR and isinstance(content, Dense)
        if is_stored:
            content = content.contiguous()
        # A job that only dumps may never leave step 0, and what is remembered would grow for ever.
        known_stats = None if record.role.traits.freeform else self._measured.stats
        leaf = cpu.summarise(path, content, record.level, tensor, exact, known_stats)
        is_sketched = record.level is Level.FINGERPRINT and isinstance(content, Dense)
        if is_sketched and record.role in _SUPPLEMENTS and leaf.digest:
            # As the quick way makes it, which another rank's shard may have taken.
            leaf.digest = digest(content)
        _change_digest(record, leaf, content)
        _add_samples(record, leaf, content)
        record.leaves.append(leaf)
        if is_stored:
            draft.tensors.append((leaf, content))

    def _start_on_device(self, draft: Draft, leaf: Leaf, tensor: Any, exact: bool) -> None:
        from easy_debug.capture.summaries.device import Summary

        record = draft.record
        torch_tensors.refuse_unless_readable(tensor)
        if record.level is Level.TENSOR:
            draft.pending.append(_WholeCopy(draft, leaf, tensor, self._measured))
        else:
            key = record.role, record.name, leaf.path
            draft.pending.append(
                Summary(tensor, leaf, record.level, exact, key in self._finite, _is_sampled(record, leaf))
            )
            if not record.role.traits.freeform:
                draft.afterwards.append(lambda: self._note_finite(key, leaf))
        record.leaves.append(leaf)

    def _note_finite(self, key: tuple[Role, str, str], leaf: Leaf) -> None:
        if leaf.stats.nonfinite or leaf.stats.rough or masks.may_have_one(leaf):
            self._finite.discard(key)
        else:
            self._finite.add(key)
