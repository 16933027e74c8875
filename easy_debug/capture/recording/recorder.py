"""The one write path. Values become records at once on the CPU, and once a step from an accelerator."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from easy_debug.adapters.registry import local_part
from easy_debug.capture.recording import dump_file_types
from easy_debug.capture.recording.failures import failed
from easy_debug.capture.recording.unseen_values import mark_unseen
from easy_debug.capture.summaries import cpu
from easy_debug.config import Settings
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.schema.events import Event
from easy_debug.schema.layouts import Layout
from easy_debug.schema.leaf import NO_STATS, Leaf, Signature, Stats
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role, place
from easy_debug.store.runs.budget import NoRoomError
from easy_debug.store.runs.writer import Writer
from easy_debug.tensors import masks, samples, torch_tensors
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.leaves import scalar_leaf
from easy_debug.tensors.trees import flatten, normalise

if TYPE_CHECKING:
    from easy_debug.capture.summaries.common import CommonCase
    from easy_debug.capture.summaries.device import Pending

_MOST_PINNED_BYTES, _MOST_WAITING = 1 << 30, 20_000
# Their fingerprints need no digest that a run of version 1 or another device could match.
_SUPPLEMENTS = (Role.LOCAL_GRAD, Role.OPTIMIZER_STATE)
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
    # What an accelerator is still working on: numbers, and copies with the device that they come from.
    pending: list[Pending] = field(default_factory=list)
    copies: list[tuple[Leaf, Any, Any]] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return not (self.pending or self.copies)

    def own_memory(self) -> None:
        self.tensors = [(leaf, dense.like(dense.raw.copy())) for leaf, dense in self.tensors]
        self.owners = []


class _Recent:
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


class Recorder:
    def __init__(self, writer: Writer, settings: Settings):
        self.writer, self.settings = writer, settings
        self._lock = threading.RLock()
        self._waiting: list[Draft] = []
        self._deferred: list[Callable[[], object]] = []
        self._common: CommonCase | None = None
        self._pinned_bytes = 0
        self._measured, self._stored = _Recent(), _Recent()
        # The leaves that were finite and without a mask when they were last measured on an accelerator.
        self._finite: set[tuple[Role, str, str]] = set()

    def capture(self, record: Record, values: Iterable[Value], exact: bool = True) -> Draft:
        """Take what is needed of the values before the job changes them. `exact` asks a fingerprint for a digest."""
        draft = Draft(record)
        if self._measured.begin(record.step, forget=False) and self._common:
            self._common.forget()
        for value in values:
            before = len(record.leaves)
            try:
                self._add(draft, value, exact)
            except Exception as error:
                record.gap = failed(self.settings, place(record.role, record.name, value.path), error)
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
        layout = own_layout or value.layout
        if self._add_common(draft, value.path, tensor, layout, exact):
            return
        exact = exact or not tensor.is_floating_point()
        is_ordinary = torch_tensors.is_ordinary(tensor)
        if is_ordinary and accelerator.holds(tensor) and torch_tensors.has_arithmetic(tensor):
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
        if accelerator.holds(tensor):
            return False
        if record.level is not Level.FINGERPRINT:
            found = self._common.whole(path, tensor, None if record.role.traits.freeform else self._measured.stats)
        else:
            # A shard's sketch has the signs of its place in the whole.
            found = None if layout else self._common.fingerprint(path, tensor, exact, record.role in _SUPPLEMENTS)
        if found is None:
            return False
        leaf, dense = found
        leaf.layout = layout
        _add_samples(record, leaf, dense)
        record.leaves.append(leaf)
        if record.level is Level.TENSOR:
            draft.tensors.append(found)
            draft.owners.append(tensor.untyped_storage())
        return True

    def _add_on_cpu(self, draft: Draft, path: str, content: Any, tensor: Any = None, exact: bool = True) -> None:
        record = draft.record
        is_stored = record.level is Level.TENSOR and isinstance(content, Dense)
        if is_stored:
            content = content.contiguous()
        # A job that only dumps may never leave step 0, and what is remembered would grow for ever.
        known_stats = None if record.role.traits.freeform else self._measured.stats
        leaf = cpu.summarise(path, content, record.level, tensor, exact, known_stats)
        _add_samples(record, leaf, content)
        record.leaves.append(leaf)
        if is_stored:
            draft.tensors.append((leaf, content))

    def _start_on_device(self, draft: Draft, leaf: Leaf, tensor: Any, exact: bool) -> None:
        from easy_debug.capture.summaries import device

        record = draft.record
        accelerator.refuse_during_capture(tensor)
        if record.level is Level.TENSOR:
            host = unobserved(accelerator.start_copy_to_host)(tensor)
            draft.copies.append((leaf, host, tensor.device))
            self._pinned_bytes += host.nbytes
        else:
            expect_finite = (record.role, record.name, leaf.path) in self._finite
            sampled = _is_sampled(record, leaf)
            draft.pending.append(device.start(tensor, leaf, record.level, exact, expect_finite, sampled))
        record.leaves.append(leaf)

    def _complete(self, drafts: list[Draft]) -> None:
        """Wait for the accelerators."""
        from easy_debug.capture.summaries import device

        device.fetch([pending for draft in drafts for pending in draft.pending])
        for source in {source for draft in drafts for *_, source in draft.copies}:
            accelerator.synchronize(source)
        for draft in drafts:
            record = draft.record
            for leaf, host, _ in draft.copies:
                dense = torch_tensors.from_torch(host)
                summary = cpu.summarise(leaf.path, dense, Level.TENSOR, host, known_stats=self._measured.stats)
                leaf.stats, leaf.digest = summary.stats, summary.digest
                _add_samples(record, leaf, dense)
                draft.tensors.append((leaf, dense))
            for leaf in (pending.leaf for pending in draft.pending):
                if (
                    leaf.stats.nonfinite
                    or leaf.stats.rough
                    or masks.may_have_one(leaf)
                    or record.role.traits.freeform
                ):
                    self._finite.discard((record.role, record.name, leaf.path))
                else:
                    self._finite.add((record.role, record.name, leaf.path))
            draft.pending, draft.copies = [], []

    def detach(self, draft: Draft) -> None:
        """Make a draft complete, and independent of the job's memory, so that it can be held back."""
        if not draft.is_complete:
            self._complete([draft])
        draft.own_memory()

    def put(self, draft: Draft, now: bool = False) -> None:
        with self._lock:
            if draft.is_complete and not self._waiting:
                self._write(draft)
                return
            draft.own_memory()
            self._waiting.append(draft)
            if now or self._pinned_bytes > _MOST_PINNED_BYTES or len(self._waiting) > _MOST_WAITING:
                self.flush()

    def when_idle(self, action: Callable[[], object]) -> None:
        """Act now, unless this thread is in the middle of a write, as a finaliser may find it. Then act at the next flush."""
        if self._lock._is_owned() or self.writer.is_busy:  # type: ignore[attr-defined]
            self._deferred.append(action)
        else:
            action()

    def flush(self) -> None:
        with self._lock:
            while self._deferred:
                self._deferred.pop()()
            drafts, self._waiting, self._pinned_bytes = self._waiting, [], 0
            if not drafts:
                return
            try:
                self._complete(drafts)
            except Exception as error:
                cause = failed(self.settings, f"step {drafts[0].record.step}", error)
                for draft in drafts:
                    draft.record.gap, draft.record.leaves, draft.tensors = cause, [], []
            for draft in drafts:
                self._write(draft)

    def _write(self, draft: Draft) -> bool:
        record = draft.record
        # A value may not lie in the file of another step if steps' files are deleted.
        self._stored.begin(record.step, forget=bool(self.writer.keep_steps))
        for leaf, dense in draft.tensors:
            first = self._stored.twin(leaf)
            try:
                if first.file is None:
                    first.file, first.offset = self.writer.pack_value(
                        record.step, dense.raw.reshape(-1).view(np.uint8)
                    )
                leaf.file, leaf.offset = first.file, first.offset
            except (NoRoomError, OSError) as error:
                record.dropped = failed(self.settings, place(record.role, record.name), error)
        try:
            self.writer.record(record)
        except OSError as error:
            failed(self.settings, place(record.role, record.name), error)
            return False
        return True

    def dump(self, record: Record, value: Any, label: str, tell: Callable[[Leaf], None]) -> str | None:
        """Record any value now. At level tensor it gets a file of its own, whose path is returned."""
        self.flush()
        if record.level is not Level.TENSOR:
            leaves = flatten(normalise(value, on_tensor=lambda tensor: tensor))
            draft = self.capture(record, (Value(*leaf) for leaf in leaves.items()))
            self._finish_dump(record, tell)
            self.put(draft, now=True)
            return None
        encoded = dump_file_types.encode(value)
        record.leaves = encoded.leaves
        self._finish_dump(record, tell)
        try:
            record.file, record.size = self.writer.write_value(record.step, label, encoded.suffix, encoded.parts)
            record.frame = encoded.frame
        except (NoRoomError, OSError) as error:
            record.dropped = failed(self.settings, repr(record.name), error)
        with self._lock:
            is_written = self._write(Draft(record))
        return f"{self.writer.folder}/{record.file}" if is_written and record.file else None

    def _finish_dump(self, record: Record, tell: Callable[[Leaf], None]) -> None:
        for leaf in record.leaves:
            tell(leaf)
        for gap in mark_unseen(record, self.settings):
            self.put(Draft(gap))

    def event(self, event: Event) -> None:
        try:
            self.writer.event(event)
        except OSError as error:
            failed(self.settings, "the index", error)
