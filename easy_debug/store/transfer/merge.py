"""Joins the folders of several hosts into one run: a union on writer and sequence number."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import IO, Any

from easy_debug.base.errors import DamagedError, EasyDebugError
from easy_debug.base.progress import progress
from easy_debug.base.selection import Selection, selects
from easy_debug.schema.file_names import MERGING_PREFIX, RANK_PREFIX, TEMPORARY
from easy_debug.schema.leaf import Leaf
from easy_debug.store.formats.buffers import MAP_FROM, open_buffer
from easy_debug.store.runs import collective_log
from easy_debug.store.runs.index import STEP, Index
from easy_debug.store.runs.locate import Location, local_index_names
from easy_debug.store.runs.read_values import ValueFile, stored_size
from easy_debug.store.runs.run import Run, open_run
from easy_debug.store.runs.stored_record import StoredRecord
from easy_debug.store.sources import is_remote, is_safe_name
from easy_debug.store.transfer import index_union
from easy_debug.store.transfer.receipt import Receipt, Stamp

_LOCK = ".merge-lock"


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

    def backdate(self, file: int | str) -> None:
        """Date it as when it was written, which tells readers that nothing has touched it since."""
        os.utime(file, (self.written, self.written - 1))

    def accepts(self, path: str) -> bool:
        """Verify a copy that is already there."""
        try:
            self.file.check(open_buffer(path), self.leaves)
            self.backdate(path)
        except (OSError, EasyDebugError):
            return False
        return True


@dataclass
class _Plan:
    """What is to be brought of one writer."""

    index: Index
    folder: str
    steps: Selection | None
    files: dict[str, _Wanted]
    receipt: Receipt

    def lacking(self) -> Iterator[tuple[_Wanted, str]]:
        """Yield the files that have no sound copy yet, each with its path."""
        present = set(os.listdir(self.folder))
        for name, wanted in self.files.items():
            path = f"{self.folder}/{name}"
            is_there = name in present and (
                self.receipt.vouches_for(self.folder, name, wanted.size) or wanted.accepts(path)
            )
            if not is_there:
                yield wanted, path


def _sizes_of_one_job(of_runs: list[set[int | None]]) -> set[int | None]:
    """Return the world sizes of the first run, and of those that are linked to it by sizes in common."""
    reached = set().union(*of_runs[:1])
    while (more := reached.union(*(sizes for sizes in of_runs if sizes & reached))) != reached:
        reached = more
    return reached


def _refuse_mismatch(runs: list[Run], run_id: str | None) -> None:
    first = runs[0]
    for run in runs[1:]:
        if run.id != first.id and run_id is None:
            raise EasyDebugError(
                f"{first.path} ({first.id}) and {run.path} ({run.id}) are different runs. "
                "If they are one job, pass --run-id NAME."
            )
    # An elastic job may restart at another size, so any size in common will do, also through other hosts.
    sizes = [(run, found) for run in runs if (found := {index.world_size for index in run.indexes} - {None})]
    reached = _sizes_of_one_job([found for _, found in sizes])
    for run, found in sizes[1:]:
        if not found & reached:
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

    def _is_current(self, index: Index) -> bool:
        """Whether an earlier merge took all of this index, and nothing has touched its files since."""
        target, receipt = self._target(index), Receipt.read(self._receipt(index))
        if not (receipt.is_whole and os.path.exists(target)):
            return False
        with open(target, "rb") as file:
            is_same = file.read() == index_union.whole_copy(index, self.run_id)
        folder = os.path.dirname(target)
        return is_same and all(receipt.vouches_for(folder, name) for name in receipt.files)

    def _marker(self, index: Index) -> str:
        return f"{self.output}/{MERGING_PREFIX}{index.header.writer}"

    @contextlib.contextmanager
    def marked_unfinished(self, runs: list[Run]) -> Iterator[None]:
        """Whatever breaks the merge off leaves the marks, which tell readers that the run is not whole."""
        markers = {self._marker(index) for run in runs for index in run.indexes if selects(self.ranks, index.rank)}
        for marker in markers:
            open(marker, "wb").close()
        yield
        for marker in markers:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(marker)

    def _receipt(self, index: Index) -> str:
        return f"{self.output}/{self._folder(index)}.merged-{index.header.writer}"

    def _wanted(self, index: Index, steps: Selection | None) -> dict[str, _Wanted]:
        wanted: dict[str, _Wanted] = {}
        spans = index.spans[[selects(steps, step) for step in index.spans[:, STEP].tolist()]]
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
            wanted.backdate(file.fileno())
        return len(data)

    def _fetch(
        self, location: Location, batch: dict[str, tuple[_Wanted, str]], advance: Callable[[int], Any]
    ) -> dict[str, int | EasyDebugError]:
        """Return the size of each file that arrived, and the error of each that did not."""
        results: dict[str, int | EasyDebugError] = {
            name: wanted.file.missing() for name, (wanted, _) in batch.items()
        }
        for name, stream in location.source.stream(list(batch)):
            wanted, path = batch[name]
            try:
                results[name] = self._receive(wanted, stream, path)
            except EasyDebugError as error:
                if not isinstance(error, DamagedError) and not wanted.file.excuse:
                    raise
                results[name] = error
            advance(wanted.size)
        return results

    def _plan(self, index: Index) -> _Plan:
        target = self._target(index)
        folder = os.path.dirname(target)
        os.makedirs(folder, exist_ok=True)
        steps = self.steps and index_union.steps_to_take(self.steps, _scanned(target))
        return _Plan(index, folder, steps, self._wanted(index, steps), Receipt.read(self._receipt(index)))

    def _settle(self, plan: _Plan, failed: set[str]) -> None:
        """Called last, so that an interrupted merge never names a value that has not arrived."""
        index, receipt, target = plan.index, plan.receipt, self._target(plan.index)
        data = index_union.union(index, _scanned(target), plan.steps, self.run_id)
        with _replacing(target) as file:
            file.write(data)
        receipt.is_whole = plan.steps is None
        for name, wanted in plan.files.items():
            if wanted.file.name in failed:
                receipt.files.pop(name, None)
                receipt.is_whole &= bool(wanted.file.excuse)
            else:
                receipt.files[name] = wanted.size, Stamp.of(f"{plan.folder}/{name}")
        with _replacing(self._receipt(index)) as file:
            file.write(receipt.encode())

    def add(self, run: Run, pool: ThreadPoolExecutor, workers: int) -> None:
        location = run.location
        assert location
        indexes = [index for index in run.indexes if selects(self.ranks, index.rank)]
        plans = [self._plan(index) for index in indexes if not self._is_current(index)]
        todo = {wanted.file.name: (wanted, path) for plan in plans for wanted, path in plan.lacking()}
        names = list(todo)
        lanes = workers if location.source.parallel else 1
        size = -(-len(names) // lanes) or 1
        batches = [{name: todo[name] for name in names[at : at + size]} for at in range(0, len(names), size)]
        results: dict[str, int | EasyDebugError] = {}
        with progress(run.path[-40:], sum(wanted.size for wanted, _ in todo.values())) as advance:
            for of_batch in pool.map(lambda batch: self._fetch(location, batch, advance), batches):
                results |= of_batch
        sizes = [result for result in results.values() if isinstance(result, int)]
        self.result.files += len(sizes)
        self.result.size += sum(sizes)
        self.result.damage += [str(result) for result in results.values() if isinstance(result, DamagedError)]
        failed = {name for name, result in results.items() if not isinstance(result, int)}
        for plan in plans:
            self._settle(plan, failed)
        for index in indexes:
            self._copy_side_files(index)
            self.result.damage += filter(None, [*index.flaws, collective_log.loss(index)])
        self.result.damage += run.unreadable.values()

    def _copy_side_files(self, index: Index) -> None:
        for path in collective_log.side_files(index):
            target = os.path.join(os.path.dirname(self._target(index)), os.path.basename(path))
            with contextlib.suppress(FileNotFoundError), open(path, "rb") as original, _replacing(target) as file:
                shutil.copyfileobj(original, file)


def _scanned(path: str) -> Index | None:
    try:
        index = Index(path, "", "")
    except (FileNotFoundError, DamagedError):
        return None
    index.scan()
    return index


@contextlib.contextmanager
def _alone_in(output: str) -> Iterator[None]:
    """Wait for any other merge into the folder. The lock ends with its process, however that ends."""
    os.makedirs(output, exist_ok=True)
    with open(f"{output}/{_LOCK}", "ab") as lock:
        with contextlib.suppress(OSError):  # Some shared file systems are mounted without locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _refuse_other_run_in(output: str, runs: list[Run], run_id: str | None) -> None:
    try:
        earlier = open_run(output) if local_index_names(output) else None
    except DamagedError:  # No index there can be read, and this merge writes them anew.
        return
    if earlier is None:
        return
    _refuse_mismatch([*runs, earlier], run_id)
    if run_id not in (None, earlier.id):
        raise EasyDebugError(f"{output} already holds the run {earlier.id}. Pass that to --run-id, or another -o.")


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
    _refuse_mismatch(runs, run_id)
    if not any(selects(ranks, rank) for run in runs for rank in run.ranks):
        raise EasyDebugError(f"no source has a rank in {ranks and ranks.text}. Check --ranks.")

    merger = _Merger(output, run_id or runs[0].id, steps, ranks)
    merger.result.sources = [run.path for run in runs]
    is_far = any(map(is_remote, sources))
    workers = 16 if is_far else min(8, os.cpu_count() or 1)
    # Two sources may hold the same writer, and must not write its files at once.
    writers = [index.header.writer for run in runs for index in run.indexes]
    at_once = is_far and len(set(writers)) == len(writers)
    try:
        with _alone_in(output):
            _refuse_other_run_in(output, runs, run_id)
            with (
                merger.marked_unfinished(runs),
                ThreadPoolExecutor(workers) as files,
                ThreadPoolExecutor(8) as hosts,
            ):
                list((hosts.map if at_once else map)(lambda run: merger.add(run, files, workers), runs))
    except OSError as error:
        raise EasyDebugError(
            f"{error.filename or output}: {error.strerror}. Mend that, and merge again to resume."
        ) from None
    return merger.result
