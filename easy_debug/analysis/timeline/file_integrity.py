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
from easy_debug.schema.roles import Role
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
        self._suspects: list[tuple[ValueFile, list[Leaf], Index, list[Record]]] = []
        self._damage: list[tuple[str, Index, list[Record]]] = []
        # Of the last step that was settled: the ranks with damage, and what is said of each damaged role and name.
        self.damaged_ranks: set[int] = set()
        self.damaged_names: dict[tuple[Role, str], str] = {}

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
        # A watcher's files, each with its records and its leaves.
        packs: dict[str, tuple[list[Record], list[Leaf]]] = {}
        whole = Level.TENSOR
        for record in records:
            if record.file is not None:
                if self._untouched_size(index, record.file) != record.size:
                    self._suspect(index, [record], record.leaves)
            elif record.level is whole:
                for leaf in record.leaves:
                    if leaf.file is not None:
                        held, leaves = packs.setdefault(leaf.file, ([], []))
                        held.append(record)
                        leaves.append(leaf)
            elif self._every_byte:
                self._check_sketches(index, record)
        for name, (held, leaves) in packs.items():
            last = max(leaves, key=lambda leaf: leaf.offset or 0)
            if self._untouched_size(index, name) < (last.offset or 0) + stored_size(last):
                self._suspect(index, held, leaves)

    def _suspect(self, index: Index, records: list[Record], leaves: list[Leaf]) -> None:
        if file := StoredRecord(records[0], index).value_file(leaves[0] if leaves else None):
            self._suspects.append((file, leaves, index, records))

    def _check_sketches(self, index: Index, record: Record) -> None:
        try:
            for leaf in record.leaves:
                if leaf.sketch is not None:
                    fingerprint.decode_sketch(leaf)
        except DamagedError as error:
            self._damage.append((f"{index.name} is damaged: {error}", index, [record]))

    def settle(self, outcome: Outcome, run_tasks: Mapper) -> set[str]:
        """Verify the files that may have changed. Return the paths of those that are damaged."""
        (suspects, damage), self._suspects, self._damage = (self._suspects, self._damage), [], []
        paths = set()
        for (file, _, index, records), message in zip(
            suspects, run_tasks(_verify, [each[:2] for each in suspects])
        ):
            if message:
                paths.add(file.path)
                damage.append((message, index, records))
        for message, _, _ in damage:
            outcome.cannot_judge(message)
        self.damaged_ranks = {index.rank for _, index, _ in damage}
        self.damaged_names = {
            (each.role, each.name): message for message, _, records in damage for each in records
        }
        return paths
