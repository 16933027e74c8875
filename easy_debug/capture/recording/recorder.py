"""Turns what watchers see into records: at once on the CPU, and once a step from an accelerator."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from easy_debug.analysis.findings.finding import place
from easy_debug.base.errors import EasyDebugError
from easy_debug.capture.recording import session
from easy_debug.capture.summaries import cpu as quick
from easy_debug.capture.summaries import device
from easy_debug.store.runs.writer import NoRoomError
from easy_debug.tensors import torch_tensors as bridge
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest
from easy_debug.tensors.leaves import Entry, describe_leaf, tensor_entry
from easy_debug.tensors.shards import Layout
from easy_debug.tensors.statistics import nonfinite, statistics
from easy_debug.tensors.trees import flatten

# A leaf's path, a tensor or a number, and its layout where the tensor does not tell.
Value = tuple[str, Any, Layout | None]
_MOST_PINNED, _MOST_WAITING = 1 << 30, 20_000


def is_on_accelerator(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu


@dataclass(slots=True)
class Item:
    """A record on its way to the writer."""

    step: int
    phase: str
    name: str
    fields: dict[str, Any]
    level: str
    leaves: list[Entry] = field(default_factory=list)
    # Values to store, and numbers to fetch, each with its leaf.
    values: list[tuple[Entry, Dense]] = field(default_factory=list)
    pending: list[device.Pending] = field(default_factory=list)
    copies: list[tuple[Entry, torch.Tensor, torch.device]] = field(default_factory=list)


class Recorder:
    def __init__(self, owner: session.Session):
        self._session = owner
        self._lock = threading.RLock()
        self._waiting: list[Item] = []
        self._pinned = 0
        self._step: int | None = None
        # What is known of the values of this step and the one before, by digest.
        self._known: dict[Any, Entry] = {}
        self._earlier: dict[Any, Entry] = {}
        self._finite: set[Any] = set()

    def capture(self, item: Item, values: Iterable[Value], exact: bool = True) -> Item:
        """Take what is needed of the values before the job changes them. `exact` asks a fingerprint for a digest."""
        if item.step != self._step:
            self._step, self._known, self._earlier = (
                item.step,
                {},
                {} if self._session.writer.keep_steps else self._known,
            )
        for path, value, layout in values:
            try:
                if isinstance(value, torch.Tensor):
                    self._tensor(item, path, value, layout, exact)
                else:
                    item.leaves.append(describe_leaf(path, value))
            except Exception as error:
                item.fields["gap"] = session.failed(
                    self._session.settings, place(item.phase, item.name, path), error
                )
        return item

    def _tensor(self, item: Item, path: str, value: torch.Tensor, layout: Layout | None, exact: bool) -> None:
        tensor, own = bridge.unwrap(value)
        layout, exact = own or layout, exact or not tensor.is_floating_point()
        if is_on_accelerator(tensor) and bridge.is_ordinary(tensor) and device.can_measure(tensor):
            self._start(item, tensor, device.entry_of(path, tensor, layout), exact)
            return
        if not layout and quick.applies(tensor) and self._take_quickly(item, path, tensor, exact):
            return
        for inner, leaf in flatten(bridge.from_torch(tensor)).items():
            name = f"{path}.{inner}" if path and inner else path or inner
            if not isinstance(leaf, Dense):
                item.leaves.append(describe_leaf(name, leaf))
                continue
            leaf.layout = layout
            if item.level != "fingerprint":
                self._describe(item, tensor_entry(name, leaf), leaf)
            elif inner or leaf.note or not (entry := quick.any_fingerprint(name, tensor, leaf, exact)):
                item.leaves.append(describe_leaf(name, leaf, "fingerprint"))
            else:
                item.leaves.append(entry)

    def _take_quickly(self, item: Item, path: str, tensor: torch.Tensor, exact: bool) -> bool:
        """Return False, with nothing done, if the tensor needs the general way after all."""
        entry: Entry = {"path": path, "dtype": "float32", "shape": list(tensor.shape)}
        if item.level == "fingerprint":
            if exact or not quick.add_fingerprint(entry, tensor):
                return False
        else:
            entry["digest"] = quick.digest(tensor)
            key = (entry["digest"], "float32", tuple(entry["shape"]))
            known = self._known.get(key) or self._earlier.get(key) or {"stats": quick.statistics(tensor)}
            self._known[key], entry["stats"] = known, known["stats"]
            if item.level == "tensor":
                item.values.append((entry, bridge.from_torch(tensor)))
        item.leaves.append(entry)
        return True

    def _describe(self, item: Item, entry: Entry, dense: Dense, append: bool = True) -> None:
        if not dense.raw.flags.c_contiguous:
            dense = dense.like(np.ascontiguousarray(dense.raw))
        entry["digest"] = digest(dense)
        key = (entry["digest"], dense.dtype, dense.shape)
        known = self._known.get(key) or self._earlier.get(key) or {"stats": statistics(dense)}
        self._known[key], entry["stats"] = known, known["stats"]
        item.leaves += [entry] * append
        if item.level == "tensor":
            item.values.append((entry, dense))

    def _start(self, item: Item, tensor: torch.Tensor, entry: Entry, exact: bool) -> None:
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise EasyDebugError("a value cannot be read during CUDA graph capture")
        if item.level == "tensor":
            with bridge.unobserved():
                host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
                host.copy_(tensor.detach(), non_blocking=tensor.is_cuda)
            item.copies.append((entry, host, tensor.device))
            self._pinned += host.nbytes
        else:
            finite = (item.phase, item.name, entry["path"]) in self._finite
            item.pending.append(device.start(tensor, entry, item.level, exact, finite))
        item.leaves.append(entry)

    def detach(self, item: Item) -> Item:
        """Make an item complete, and independent of the job's memory, so that it can be held back."""
        self._complete([item])
        item.values = [(entry, dense.like(dense.raw.copy())) for entry, dense in item.values]
        return item

    def put(self, item: Item, now: bool = False) -> None:
        with self._lock:
            if not (self._waiting or item.pending or item.copies):
                self._write(item)
                return
            item.values = [(entry, dense.like(dense.raw.copy())) for entry, dense in item.values]
            self._waiting.append(item)
            if now or self._pinned > _MOST_PINNED or len(self._waiting) > _MOST_WAITING:
                self.flush()

    def _complete(self, items: list[Item]) -> None:
        device.fetch([pending for item in items for pending in item.pending])
        for source in {source for item in items for *_, source in item.copies if source.type == "cuda"}:
            torch.cuda.synchronize(source)
        for item in items:
            for entry, host, _ in item.copies:
                self._describe(item, entry, bridge.from_torch(host), append=False)
            for pending in item.pending:
                stats = pending.entry["stats"]
                change = self._finite.discard if nonfinite(stats) or "rough" in stats else self._finite.add
                change((item.phase, item.name, pending.entry["path"]))
            item.pending, item.copies = [], []

    def flush(self) -> None:
        with self._lock:
            items, self._waiting, self._pinned = self._waiting, [], 0
            if not items:
                return
            try:
                self._complete(items)
            except Exception as error:
                cause = session.failed(self._session.settings, f"step {items[0].step}", error)
                items = [
                    Item(item.step, item.phase, item.name, item.fields | {"gap": cause}, item.level)
                    for item in items
                ]
            for item in items:
                self._write(item)

    def finish(self, error: BaseException | None) -> None:
        self.flush()

    def _write(self, item: Item) -> None:
        writer, fields = self._session.writer, item.fields
        for entry, dense in item.values:
            known = self._known.get((entry["digest"], dense.dtype, dense.shape), {})
            try:
                if "file" not in known or (writer.keep_steps and known["step"] != item.step):
                    known["file"], known["offset"] = writer.pack_value(
                        item.step, dense.raw.reshape(-1).view(np.uint8)
                    )
                    known["step"] = item.step
                entry["file"], entry["offset"] = known["file"], known["offset"]
            except (NoRoomError, OSError) as error:
                fields["dropped"] = session.failed(self._session.settings, place(item.phase, item.name), error)
        if item.level != "tensor":
            fields["level"] = item.level
        fields["leaves"] = item.leaves
        try:
            writer.record(item.step, item.phase, item.name, fields)
        except OSError as error:
            session.failed(self._session.settings, place(item.phase, item.name), error)

    def event(self, kind: str, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            self._session.writer.event(kind, **fields)
