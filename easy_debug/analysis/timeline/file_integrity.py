"""Equal digests in an index stand for equal files only while nothing has touched the files."""

from __future__ import annotations

import os
from collections.abc import Iterable

from easy_debug.analysis.executors import Mapper
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.base.errors import DamagedError, EasyDebugError, NoValueError
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.read_values import ValueFile, stored_size
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.tensors import fingerprint


def _verify(suspect: tuple[ValueFile, list[Leaf]]) -> str | None:
    file, leaves = suspect
    try:
        file.check(file.read()[0], leaves)
    except NoValueError:
        return None
    except EasyDebugError as error:
        return str(error)
    return None


class FileIntegrity:
    def __init__(self, run: Run, every_byte: bool = False):
        self._every_byte = every_byte
        location = run.location
        self._remote_sizes = None if location is None or location.is_local else location.source.files()
        # An archive is at hand, and unlike a folder has no dates that we set.
        self._is_archive = location is not None and os.path.isfile(location.source.place)
        self._suspects: list[tuple[ValueFile, list[Leaf]]] = []
        self._damage: list[str] = []

    def _untouched_size(self, index: Index, name: str) -> int:
        """Return a file's size, or -1 if it has to be read to be trusted."""
        if self._every_byte or self._is_archive:
            return -1
        if self._remote_sizes is not None:
            return self._remote_sizes.get(index.folder + name, -1)
        try:
            stat = os.stat(f"{index.place}/{index.folder}{name}")
        except (OSError, ValueError):
            return -1
        return stat.st_size if stat.st_mtime <= index.sealed else -1

    def take(self, index: Index, records: Iterable[Record]) -> None:
        # A watcher's files, each with its first record and its leaves.
        packs: dict[str, tuple[Record, list[Leaf]]] = {}
        whole = Level.TENSOR
        for record in records:
            if record.file is not None:
                if self._untouched_size(index, record.file) != record.size:
                    self._suspect(StoredRecord(record, index), record.leaves)
            elif record.level is whole:
                for leaf in record.leaves:
                    if leaf.file is not None:
                        packs.setdefault(leaf.file, (record, []))[1].append(leaf)
            elif self._every_byte:
                self._check_sketches(index, record)
        for name, (record, leaves) in packs.items():
            last = max(leaves, key=lambda leaf: leaf.offset or 0)
            if self._untouched_size(index, name) < (last.offset or 0) + stored_size(last):
                self._suspect(StoredRecord(record, index), leaves)

    def _suspect(self, stored: StoredRecord, leaves: list[Leaf]) -> None:
        if file := stored.value_file(leaves[0] if leaves else None):
            self._suspects.append((file, leaves))

    def _check_sketches(self, index: Index, record: Record) -> None:
        try:
            for leaf in record.leaves:
                if leaf.sketch is not None:
                    fingerprint.decode_sketch(leaf)
        except DamagedError as error:
            self._damage.append(f"{index.name} is damaged: {error}")

    def settle(self, outcome: Outcome, run_tasks: Mapper) -> set[str]:
        """Verify the files that may have changed. Return the paths of those that are damaged."""
        suspects, self._suspects = self._suspects, []
        messages = run_tasks(_verify, suspects)
        damaged = {file.path: message for (file, _), message in zip(suspects, messages) if message}
        for message in [*self._damage, *damaged.values()]:
            outcome.cannot_judge(message)
        self._damage = []
        return set(damaged)
