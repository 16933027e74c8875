"""Joins the folders of several hosts into one run: a union on writer and sequence number."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, Any

from easy_debug.base.errors import DamagedError, EasyDebugError
from easy_debug.base.progress import progress
from easy_debug.base.selection import Selection, selects
from easy_debug.schema import codec
from easy_debug.schema.file_names import RANK_PREFIX, TEMPORARY
from easy_debug.schema.leaf import Leaf
from easy_debug.store.formats.buffers import MAP_FROM, open_buffer
from easy_debug.store.runs import collective_log
from easy_debug.store.runs.index import STEP, Index
from easy_debug.store.runs.locate import Location, local_index_names
from easy_debug.store.runs.read_values import ValueFile, stored_size
from easy_debug.store.runs.run import Run, open_run
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.store.sources import is_remote, is_safe_name


@dataclass
class Merged:
    sources: list[str] = field(default_factory=list)
    files: int = 0
    size: int = 0
    damage: list[str] = field(default_factory=list)


@dataclass
class _Wanted:
    file: ValueFile
    leaves: list[Leaf]
    written: float

    @property
    def size(self) -> int:
        """A watcher's file grows, so only its least size is known."""
        return self.file.size or max(
            (leaf.offset + stored_size(leaf) for leaf in self.leaves if leaf.offset is not None), default=0
        )


def _refuse_mismatch(runs: list[Run], run_id: str | None) -> None:
    first = runs[0]
    for run in runs[1:]:
        if run.id != first.id and run_id is None:
            raise EasyDebugError(
                f"{first.path} ({first.id}) and {run.path} ({run.id}) are different runs. "
                "If they are one job, pass --run-id NAME."
            )
    # An elastic job may restart at another size, so any size in common will do.
    sizes = [(run, found) for run in runs if (found := {index.world_size for index in run.indexes} - {None})]
    for run, found in sizes[1:]:
        if not found & sizes[0][1]:
            raise EasyDebugError(
                f"{sizes[0][0].path} has world size {sizes[0][0].world_size} and {run.path} has {run.world_size}, "
                "so they are not one job. Check the sources."
            )
    owners: dict[int, tuple[Run, Index]] = {}
    for run in runs:
        for rank, index in run.newest().items():
            other, other_index = owners.setdefault(rank, (run, index))
            if other.id != run.id and other_index.header.writer != index.header.writer:
                raise EasyDebugError(
                    f"{other.path} and {run.path} each have a rank {rank}, so they are not one job. Compare them instead."
                )


def _refuse_output(output: str, runs: list[Run]) -> None:
    if is_remote(output) or os.path.isfile(output):
        raise EasyDebugError(f"{output} is not a folder on this machine. Give -o one that is.")
    target = os.path.realpath(output)
    for run in runs:
        if os.path.isdir(run.path) and os.path.commonpath(
            [target, os.path.realpath(run.path)]
        ) == os.path.realpath(run.path):
            raise EasyDebugError(
                f"{output} lies in the source {run.path}, which must stay as it is. Choose another -o."
            )


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[IO[bytes]]:
    """Write under a name that the next merge reuses, so that a kill leaves no litter for good."""
    folder, name = os.path.split(path)
    temporary = f"{folder}/.{name}{TEMPORARY}"
    try:
        with open(temporary, "wb") as file:
            yield file
        os.replace(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
        raise


class _Merger:
    def __init__(self, output: str, run_id: str, steps: Selection | None, ranks: Selection | None):
        self.output, self.run_id, self.steps, self.ranks = output, run_id, steps, ranks
        self.result = Merged()

    def _folder(self, index: Index) -> str:
        """Return the index's folder within its run."""
        last = index.folder.rstrip("/").rpartition("/")[2]
        is_ranks = last.startswith(RANK_PREFIX) and last == os.path.basename(os.path.dirname(index.path))
        return f"{last}/" if is_ranks else ""

    def _target(self, index: Index) -> str:
        return f"{self.output}/{self._folder(index)}{os.path.basename(index.path)}"

    def _header(self, index: Index, partial: bool) -> bytes:
        return codec.rewrite_header(index.header_line, self.run_id, partial)

    def _is_current(self, index: Index) -> bool:
        """Whether an earlier merge took all of this index, and its files are still there."""
        target = self._target(index)
        try:
            with open(target, "rb") as file:
                same = file.readline() == self._header(index, False) and file.read() == index.body()
            with open(self._receipt(index), "rb") as file:
                sizes = json.load(file)
            folder = os.path.dirname(target)
            return same and all(os.stat(f"{folder}/{name}").st_size >= size for name, size in sizes.items())
        except (OSError, ValueError):
            return False

    def _receipt(self, index: Index) -> str:
        return f"{self.output}/{self._folder(index)}.merged-{index.header.writer}"

    def _wanted(self, index: Index) -> dict[str, _Wanted]:
        wanted: dict[str, _Wanted] = {}
        spans = index.spans[[selects(self.steps, step) for step in index.spans[:, STEP].tolist()]]
        for record in index.read_spans(spans):
            for leaf in record.leaves:
                if file := StoredRecord(record, index).value_file(leaf):
                    name = file.name[len(index.folder) :]
                    if "/" in name or not is_safe_name(name):
                        raise EasyDebugError(f"{index.name} names {name}, which lies outside its folder")
                    wanted.setdefault(name, _Wanted(file, [], index.header.started)).leaves.append(leaf)
        return wanted

    def _receive(self, wanted: _Wanted, stream: IO[bytes], path: str) -> int:
        with _replacing(path) as file:
            data: Any = stream.read(MAP_FROM if wanted.file.size is None else min(wanted.size + 1, MAP_FROM))
            file.write(data)
            if piece := stream.read(MAP_FROM):
                file.write(piece)
                shutil.copyfileobj(stream, file, MAP_FROM)
                file.flush()
                data = open_buffer(file.name)
            wanted.file.check(data, wanted.leaves)
            file.flush()
            # Dated as when it was written, which tells readers that nothing has touched it since.
            os.utime(file.fileno(), (wanted.written, wanted.written - 1))
        return len(data)

    def _fetch(
        self, location: Location, batch: dict[str, tuple[_Wanted, str]], advance: Callable[[int], Any]
    ) -> list[Any]:
        """Return the size of each file that arrived, and the error of each that did not."""
        results: dict[str, Any] = {name: wanted.file.missing() for name, (wanted, _) in batch.items()}
        for name, stream in location.source.stream(list(batch)):
            wanted, path = batch[name]
            try:
                results[name] = self._receive(wanted, stream, path)
            except EasyDebugError as error:
                if not isinstance(error, DamagedError) and not wanted.file.excuse:
                    raise
                results[name] = error
            advance(wanted.size)
        return list(results.values())

    def _write_index(self, index: Index) -> None:
        target, body = self._target(index), index.body()
        partial = index.header.partial
        old = Index(target, self.output, "") if _has_header(target) else None
        if old:
            old.scan()
        if self.steps is not None or (old and not body.startswith(old.body())):
            taken = [line for line in body.splitlines(keepends=True) if self._takes(line)]
            union = {_seq(line): line for line in [*(old.body().splitlines(keepends=True) if old else ()), *taken]}
            body = b"".join(union[seq] for seq in sorted(union))
            whole = sorted(union) == list(range(len(union))) and len(union) > index.last_seq
            partial = not whole and (partial or self.steps is not None or bool(old and old.header.partial))
        with _replacing(target) as file:
            file.write(self._header(index, partial) + body)

    def _takes(self, line: bytes) -> bool:
        step = codec.step_of(line)
        return step is None or selects(self.steps, step)

    def add(self, run: Run, pool: ThreadPoolExecutor, workers: int) -> None:
        assert run.location
        indexes = [index for index in run.indexes if selects(self.ranks, index.rank)]
        stale = {index: self._wanted(index) for index in indexes if not self._is_current(index)}
        todo: dict[str, tuple[_Wanted, str]] = {}
        for index, files in stale.items():
            folder = os.path.dirname(self._target(index))
            os.makedirs(folder, exist_ok=True)
            present = set(os.listdir(folder))
            for name, wanted in files.items():
                if name not in present or os.path.getsize(f"{folder}/{name}") < wanted.size:
                    todo[wanted.file.name] = (wanted, f"{folder}/{name}")
        source = run.location.source
        names = list(todo)
        lanes = workers if source.parallel else 1
        size = -(-len(names) // lanes) or 1
        batches = [{name: todo[name] for name in names[at : at + size]} for at in range(0, len(names), size)]
        with progress(run.path[-40:], sum(wanted.size for wanted, _ in todo.values())) as advance:
            for results in pool.map(lambda batch: self._fetch(run.location, batch, advance), batches):  # type: ignore[arg-type]
                self.result.files += sum(isinstance(result, int) for result in results)
                self.result.size += sum(result for result in results if isinstance(result, int))
                self.result.damage += [str(result) for result in results if isinstance(result, DamagedError)]
        for index, files in stale.items():
            # Last, so that an interrupted merge never names a value that has not arrived.
            self._write_index(index)
            sizes = {name: wanted.size for name, wanted in files.items() if not wanted.file.excuse}
            with _replacing(self._receipt(index)) as file:
                file.write(json.dumps(sizes).encode() if self.steps is None else b"")
        for index in indexes:
            self._copy_side_files(index)
            self.result.damage += index.damage
        self.result.damage += run.unreadable.values()

    def _copy_side_files(self, index: Index) -> None:
        for path in collective_log.side_files(index):
            target = os.path.join(os.path.dirname(self._target(index)), os.path.basename(path))
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as original, _replacing(target) as file:
                shutil.copyfileobj(original, file)


def _has_header(path: str) -> bool:
    try:
        Index(path, "", "")
    except (FileNotFoundError, DamagedError):
        return False
    return True


def _seq(line: bytes) -> int:
    try:
        return codec.decode_line(line).seq
    except ValueError:
        return -1


def merge(
    sources: Sequence[str],
    output: str,
    *,
    steps: Selection | None = None,
    ranks: Selection | None = None,
    run_id: str | None = None,
) -> Merged:
    with ThreadPoolExecutor(8) as pool:
        # Threads only hide a network's delay; locally they fight over the interpreter.
        runs = list((pool.map if any(map(is_remote, sources)) else map)(open_run, sources))
    for run in runs:
        if run.location is None:
            raise EasyDebugError(f"{run.path} has no index, so it is not a run. Copy such folders with cp.")
    _refuse_output(output, runs)
    earlier = [open_run(output)] if os.path.isdir(output) and local_index_names(output) else []
    _refuse_mismatch(runs + earlier, run_id)
    if earlier and run_id not in (None, earlier[0].id):
        raise EasyDebugError(
            f"{output} already holds the run {earlier[0].id}. Pass that to --run-id, or another -o."
        )
    if not any(selects(ranks, rank) for run in runs for rank in run.ranks):
        raise EasyDebugError(f"no source has a rank in {ranks and ranks.text}. Check --ranks.")

    merger = _Merger(output, run_id or runs[0].id, steps, ranks)
    merger.result.sources = [run.path for run in runs]
    workers = 16 if any(map(is_remote, sources)) else min(8, os.cpu_count() or 1)
    try:
        with ThreadPoolExecutor(workers) as files, ThreadPoolExecutor(8) as hosts:
            # Two sources may hold the same writer, and must not write its files at once.
            writers = [index.header.writer for run in runs for index in run.indexes]
            at_once = len(set(writers)) == len(writers) and any(map(is_remote, sources))
            list((hosts.map if at_once else map)(lambda run: merger.add(run, files, workers), runs))
    except OSError as error:
        raise EasyDebugError(
            f"{error.filename or output}: {error.strerror}. Mend that, and merge again to resume."
        ) from None
    return merger.result
