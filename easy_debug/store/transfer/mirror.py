"""Sends a writer's files to a URL in the background."""

from __future__ import annotations

import os
import threading
import time
from typing import Any

from easy_debug.base.errors import describe, warn
from easy_debug.schema.file_names import TEMPORARY
from easy_debug.store.runs.writer import Writer
from easy_debug.store.sources import open_url

_PAUSE, _LONGEST_PAUSE = 0.5, 30.0


class Mirror:
    def __init__(self, url: str, writer: Writer):
        self.url, self._writer, self._folder, self._index = url, writer, writer.folder, writer.index_name
        self._pending: dict[str, int] = {}
        self._index_sent = 0
        self._wake = threading.Event()
        self._lock = threading.Lock()
        self._failures = 0
        self._progress = time.monotonic()
        self._warned = self._stopped = False
        self._target: tuple[Any, str] | None = None
        writer.listeners.append(self.add)
        threading.Thread(target=self._run, name="easy-debug-mirror", daemon=True).start()

    def add(self, name: str) -> None:
        with self._lock:
            self._pending[name] = self._pending.get(name, 0) + 1

    def missing(self) -> list[str]:
        names = [*self._pending, *([self._index] if self._index_sent < self._writer.index_size else [])]
        return [f"{self.url}/{name}" for name in names]

    def wait(self, timeout: float, patience: float) -> list[str]:
        """Return the files that have not arrived. `patience` is for a destination that takes nothing."""
        start, failures = time.monotonic(), self._failures
        while self.missing() and self._failures == failures:
            now = time.monotonic()
            if now - start > timeout or now - max(start, self._progress) > patience:
                break
            self._wake.set()
            time.sleep(0.02)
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

    def _send_round(self) -> float:
        """Send values, then the part of the index that names them. Return how long to rest."""
        size = self._writer.index_size
        for name, version in list(self._pending.items()):
            self._send(name)
            with self._lock:
                if self._pending[name] == version:
                    del self._pending[name]
        start = time.monotonic()
        if self._index_sent < size:
            self._send(self._index, size)
            self._index_sent = size
        # The index goes whole each time, so a long one goes less often.
        return min(10 * (time.monotonic() - start), _LONGEST_PAUSE)

    def _send(self, name: str, size: int | None = None) -> None:
        if self._target is None:
            target = open_url(self.url)
            if not _is_object_store(target[0]):
                target[0].makedirs(target[1], exist_ok=True)
            self._target, self._progress = target, time.monotonic()
        fs, root = self._target
        try:
            file = open(os.path.join(self._folder, name), "rb")
        except FileNotFoundError:
            return  # Dropped by EASY_DUMP_KEEP_STEPS, as the index will say.
        final = f"{root}/{name}"
        path = final if _is_object_store(fs) else f"{root}/.{name}{TEMPORARY}"
        with file:
            left = os.fstat(file.fileno()).st_size if size is None else size
            if left <= 32 << 20:
                fs.pipe_file(path, file.read(left))
            else:
                with fs.open(path, "wb") as remote:
                    while piece := file.read(min(left, 8 << 20)):
                        remote.write(piece)
                        left -= len(piece)
                        self._progress = time.monotonic()
        if path != final:
            fs.mv(path, final)
        self._progress = time.monotonic()


def _is_object_store(fs: Any) -> bool:
    """Object stores have no folders, and show a file only once it is whole."""
    return bool(getattr(fs, "async_impl", False))
