"""Sends a writer's files to a URL in the background, and decides when."""

from __future__ import annotations

import contextlib
import itertools
import os
import threading
import time

from easy_debug.base.errors import describe, warn
from easy_debug.schema.file_names import INDEX_NAME
from easy_debug.store.runs import forwarding
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.writer import Writer
from easy_debug.store.transfer.remote_folder import RemoteFolder

_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
# A job that has written nothing for so many seconds may hang, and what it has written is then wanted at once.
_QUIET = 2.0
# The bytes that may be stored again for each second that the mirror has waited, beside one for each that is new.
_RESENT_A_SECOND = 128 << 10
_MOST_PASSES = 3


class Mirror:
    def __init__(self, url: str, writer: Writer):
        self._writer, self._folder, self._index = writer, writer.folder, writer.index_name
        self._remote = RemoteFolder(url)
        # Where files were sent before the folder moved into another run, and their names.
        self._left_behind: tuple[RemoteFolder, list[str]] | None = None
        self._pending: dict[str, int] = {}
        self._index_sent = self._changes = 0
        self._wake = threading.Event()
        self._lock = threading.Lock()
        self._failures = self._waiters = 0
        self._last_state = (0, 0)
        self._last_change = self._last_round = time.monotonic()
        self._warned = self._stopped = False
        writer.listeners.append(self.add)
        threading.Thread(target=self._run, name="easy-debug-mirror", daemon=True).start()

    @property
    def url(self) -> str:
        return self._remote.url

    def add(self, name: str) -> None:
        with self._lock:
            self._changes += 1
            self._pending[name] = self._changes

    def missing(self) -> list[str]:
        names = [*self._pending, *([self._index] if self._index_sent < self._writer.index_size else [])]
        return [f"{self.url}/{name}" for name in names]

    def wait(self, timeout: float, patience: float) -> list[str]:
        """Return the files that have not arrived. `patience` is for a destination that takes nothing."""
        start, failures = time.monotonic(), self._failures
        self._waiters += 1
        try:
            while self.missing() and self._failures == failures:
                now = time.monotonic()
                if now - start > timeout or now - max(start, self._remote.progress) > patience:
                    break
                self._wake.set()
                time.sleep(0.02)
        finally:
            self._waiters -= 1
        return self.missing()

    def stop(self) -> None:
        """End the thread once it has sent what there is."""
        self._stopped = True

    def complain(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"the mirror {self.url} is behind ({cause}). The job goes on, and the run is whole in {self._folder}."
            )

    def _run(self) -> None:
        pause = _PAUSE
        while self.missing() or not self._stopped:
            self._wake.wait(pause)
            self._wake.clear()
            try:
                pause = max(_PAUSE, self._send_round())
            except Exception as error:
                self.complain(describe(error))
                self._failures += 1
                pause = min(2 * pause, _LONGEST_PAUSE)

    def _is_due(self) -> bool:
        """Most stores take a grown file only whole. Waiting until as much is new keeps the cost linear."""
        now, state = time.monotonic(), (self._changes, self._writer.index_size)
        if state != self._last_state:
            self._last_state, self._last_change = state, now
        waited = now - self._last_round
        if self._waiters or self._stopped or now - self._last_change >= _QUIET or waited >= _LONGEST_PAUSE:
            return True
        names = [self._index, *self._pending]
        unpaid = sum(map(self._remote.waste, names)) - waited * _RESENT_A_SECOND
        return unpaid <= 0 or any(new >= unpaid for new in itertools.accumulate(map(self._growth, names)))

    def _growth(self, name: str) -> int:
        with contextlib.suppress(FileNotFoundError):
            return max(os.path.getsize(f"{self._folder}/{name}") - self._remote.size_of(name), 0)
        return 0

    def _send_round(self) -> float:
        """Send values, then the part of the index that names them. Return how long to rest."""
        if not self._is_due():
            return _PAUSE
        for _ in range(_MOST_PASSES):
            self._follow_folder()
            # A drop is written down before it is done, so `size` covers these. It may not cover one that follows.
            self._forget_dropped()
            size = self._writer.index_size
            if self._send_pending() and self._folder_now() == self._folder:
                return self._send_index(size)
        self.complain("files are dropped faster than they can be sent")
        return _PAUSE

    def _settle(self, name: str, version: int) -> None:
        with self._lock:
            if self._pending[name] == version:
                del self._pending[name]

    def _forget_dropped(self) -> None:
        for name, version in self._pending.copy().items():
            if not os.path.exists(f"{self._folder}/{name}"):
                self._settle(name, version)

    def _send_pending(self) -> bool:
        """Return whether all were still there."""
        were_there = True
        # A child's index is among them after a move, and goes after its values.
        for name, version in sorted(self._pending.copy().items(), key=lambda item: _is_index(item[0])):
            were_there &= self._remote.send(f"{self._folder}/{name}")
            self._settle(name, version)
        return were_there

    def _send_index(self, size: int) -> float:
        start = time.monotonic()
        if self._index_sent < size:
            self._remote.send(f"{self._folder}/{self._index}", size)
            self._clear_former_place()
            self._index_sent = size
        self._last_round = time.monotonic()
        # A job that pauses in each step is quiet often, so a long index must not go each time.
        return min(10 * (self._last_round - start), _LONGEST_PAUSE)

    def _folder_now(self) -> str:
        return forwarding.forwarded(self._writer.folder) or self._writer.folder

    def _follow_folder(self) -> None:
        """Once a rank's folder has joined the run that the job agreed on, its files go to that run's URL."""
        folder = self._folder_now()
        if folder == self._folder:
            return
        self._index_sent = 0
        # A value may have been sent whose line is not yet written.
        names = [*(self._remote.copies.keys() - {self._index}), *_files_to_resend(folder, self._index)]
        for name in names:
            self.add(name)
        self._left_behind = self._remote, sorted({self._index, *names}, key=_is_index, reverse=True)
        self._remote = RemoteFolder("/".join([self.url.rsplit("/", 2)[0], *folder.split("/")[-2:]]))
        self._folder = folder

    def _clear_former_place(self) -> None:
        former, self._left_behind = self._left_behind, None
        if former:
            try:
                former[0].remove(former[1])
            except Exception as error:
                warn(
                    f"{former[0].url} is no longer a part of the run, and could not be deleted ({describe(error)})."
                )


def _is_index(name: str) -> bool:
    return bool(INDEX_NAME.fullmatch(name))


def _files_to_resend(folder: str, own_index: str) -> list[str]:
    """Return this writer's files, and those of the children that have ended and can send theirs no more."""
    present, names = os.listdir(folder), []
    for name in filter(_is_index, present):
        index = Index(f"{folder}/{name}", "", "")
        index.scan()
        if name == own_index or index.ended:
            named = {record.file for record in index.read_spans(index.spans)}
            names += [each for each in present if each in named or index.header.writer in each]
    return [name for name in names if name != own_index]
