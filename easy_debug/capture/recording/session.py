"""This process's part of the run: its writer, and what happens when recording fails."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be older than ours, to run later.
import contextlib
import linecache
import multiprocessing.util
import operator
import os
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from easy_debug import config
from easy_debug.base.errors import EasyDebugError, describe, warn
from easy_debug.base.selection import selects
from easy_debug.capture.recording import environment
from easy_debug.ranks.identity import Identity
from easy_debug.ranks.job import job
from easy_debug.schema import codec as lines
from easy_debug.store.runs.writer import NoRoomError, Writer

_EXIT_WAIT, _EXIT_PATIENCE = 60.0, 20.0


class Session:
    def __init__(self, settings: config.Settings, me: Identity, run_id: str):
        self.settings, self.me, self.run_id = settings, me, run_id
        self.run_folder = os.path.abspath(os.path.join(settings.root, settings.path, run_id))
        inner = "" if me.world_size == 1 else f"/{lines.rank_folder(me.rank)}"
        header = {
            "run_id": run_id,
            "rank": me.rank,
            "world_size": me.world_size,
            **({"worker": me.worker} if me.worker else {}),
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "versions": environment.versions(),
            "settings": environment.numeric_settings(),
            "filters": _filters(settings),
        }
        urls = [f"{url.rstrip('/')}/{settings.path}/{run_id}{inner}" for url in settings.mirror]
        self.writer = Writer(self.run_folder + inner, header, urls)
        self.writer.max_bytes, self.writer.keep_steps = settings.max_bytes, settings.keep_steps
        self._sources: dict[tuple[str, int], str] = {}
        # What watchers keep for this writer alone, by the class that keeps it.
        self.parts: dict[type, Any] = {}

    def part(self, kind: type) -> Any:
        if kind not in self.parts:
            self.parts[kind] = kind(self)
        return self.parts[kind]

    def continues(self, settings: config.Settings, me: Identity, run_id: str) -> bool:
        """Take on new settings or a world size, unless they call for another writer."""
        old = self.settings
        if (run_id, me.rank, me.worker, me.world_size == 1) != (
            self.run_id,
            self.me.rank,
            self.me.worker,
            self.me.world_size == 1,
        ):
            return False
        if (settings.root, settings.path, settings.mirror) != (old.root, old.path, old.mirror):
            return False
        if me.world_size != self.me.world_size:
            self.writer.event("world", world_size=me.world_size)
        if _filters(settings) != _filters(old):
            self.writer.event("filters", **_filters(settings))
        self.settings, self.me = settings, me
        self.writer.max_bytes, self.writer.keep_steps = settings.max_bytes, settings.keep_steps
        return True

    def source(self, frame: FrameType | None) -> str | None:
        return frame and self.source_at(frame.f_code.co_filename, frame.f_lineno)

    def source_at(self, path: str, line: int) -> str:
        """Return `file:line`. The first time, the run also gets the whole path and the line's text."""
        source = self._sources.get((path, line))
        if source is None:
            source = self._sources[path, line] = f"{os.path.basename(path)}:{line}"
            self.writer.event("source", source=source, path=path, code=linecache.getline(path, line).strip()[:200])
        return source

    def flush(self) -> None:
        for part in list(self.parts.values()):
            part.flush()

    def finish_parts(self, error: BaseException | None) -> None:
        for part in list(self.parts.values()):
            part.finish(error)


def _filters(settings: config.Settings) -> dict[str, str]:
    texts = {name: getattr(settings, name) for name in ("ranks", "steps", "include", "exclude")}
    return {name: getattr(value, "text", None) or value.pattern for name, value in texts.items() if value}


_lock = threading.RLock()
_session: Session | None = None
_earlier_mirrors: list[Any] = []
_warned: set[Any] = set()
_exit_hooked_in = 0
# Watchers that hold records back, such as a ring of ops. They are called with the exception, if any.
flush_hooks: list[Callable[[BaseException | None], None]] = []


def _after_fork() -> None:
    global _lock, _session
    _lock, _session = threading.RLock(), None
    _earlier_mirrors.clear()
    flush_hooks.clear()


os.register_at_fork(after_in_child=_after_fork)


def existing() -> Session | None:
    return _session


def current(settings: config.Settings, me: Identity) -> Session:
    global _session
    session = _session
    run_id = job.run_id(me, settings) if session else None
    if session and session.settings is settings and session.me == me and session.run_id == run_id:
        return session
    with _lock:
        run_id = job.run_id(me, settings)
        if _session is None or not _session.continues(settings, me, run_id):
            close()
            _session = Session(settings, me, run_id)
            _hook_exit()
        return _session


def wants(settings: config.Settings, me: Identity, step: int) -> bool:
    return selects(settings.ranks, me.rank) and selects(settings.steps, step)


def close() -> None:
    global _session
    with _lock:
        session, _session = _session, None
        if session is not None:
            with contextlib.suppress(OSError):
                session.finish_parts(None)
            with contextlib.suppress(OSError):
                session.writer.close()
            for mirror in session.writer.mirrors:
                mirror.stop()
                _earlier_mirrors.append(mirror)


def failed(settings: config.Settings, what: str, error: BaseException) -> str:
    """Raise if strict, else warn once a cause. Return the cause, for the gap in the run."""
    if isinstance(error, NoRoomError):
        cause, key = str(error), "storage"
        message = f"{cause}, so from {what} on only statistics are kept. Free space, or narrow what is recorded."
    elif isinstance(error, OSError):
        cause, key = error.strerror or describe(error), "storage"
        folder = _session.writer.folder if _session else os.path.join(settings.root, settings.path)
        message = f"cannot write {what} to {folder}: {cause}. The job goes on; check EASY_DUMP_ROOT."
    else:
        cause = key = describe(error)
        message = f"cannot record {what}: {cause}. The job goes on, and the run marks the gap."
    # A budget that runs out is the user's own wish, and no failure.
    if settings.strict and "EASY_DUMP_MAX_BYTES" not in cause:
        raise error
    warn_once(key, message)
    return cause


def warn_once(key: Any, message: str) -> None:
    if key not in _warned and len(_warned) < 100:
        _warned.add(key)
        warn(message)


def _hook_exit() -> None:
    global _exit_hooked_in
    if _exit_hooked_in != os.getpid():
        _exit_hooked_in = os.getpid()
        # A child of multiprocessing runs no atexit, and by atexit a mirror can start no thread.
        multiprocessing.util.Finalize(None, _finish, exitpriority=0)
        atexit.register(_finish)
        with contextlib.suppress(RuntimeError):
            threading._register_atexit(_finish)  # type: ignore[attr-defined]


def fatal_exception() -> BaseException | None:
    """Return the exception that is ending the process, without taking sys.excepthook from the job."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        error = error.__context__ if error.code else None
    interactive = hasattr(sys, "ps1") or "pytest" in sys.modules or "IPython" in sys.modules
    return error or (None if interactive else getattr(sys, "last_value", None))


def _describe_exception(error: BaseException) -> dict[str, Any]:
    frames = list(traceback.walk_tb(error.__traceback__))
    theirs = [(frame, line) for frame, line in frames if environment.user_frame(frame) is frame] or frames
    source = f"{os.path.basename(theirs[-1][0].f_code.co_filename)}:{theirs[-1][1]}" if theirs else None
    stack = "".join(traceback.format_exception(error))[-8000:]
    return {"exception": describe(error), "source": source, "traceback": stack}


def finish(error: BaseException | None = None) -> None:
    """Write what is held back, mark the end, and give the mirrors a bounded time to catch up."""
    with contextlib.suppress(Exception):
        for hook in list(flush_hooks) if error else ():
            hook(error)
    session = _session
    if session is not None and session.writer.ended:
        return
    with contextlib.suppress(Exception):
        if session is not None:
            session.finish_parts(error)
            session.writer.end(step=job.step, **(_describe_exception(error) if error else {}))
    for mirror in _mirrors():
        if missing := mirror.wait(_EXIT_WAIT, _EXIT_PATIENCE):
            mirror.complain(f"{len(missing)} files had not arrived when the job ended")
    _earlier_mirrors.clear()


def _finish() -> None:
    finish(fatal_exception())


def _mirrors() -> list[Any]:
    return [*_earlier_mirrors, *(_session.writer.mirrors if _session else ())]


def flush(timeout: float = 30.0) -> list[str]:
    """Write what watchers hold back, wait for the mirrors, and return the files that have not arrived."""
    for hook in list(flush_hooks):
        hook(None)
    if _session is not None:
        _session.flush()
    missing = []
    for mirror in _mirrors():
        if behind := mirror.wait(timeout, timeout):
            mirror.complain(f"{len(behind)} files have not arrived")
            missing += behind
    return missing


def as_step(step: Any) -> int:
    try:
        number = int(step) if isinstance(step, float) and step.is_integer() else operator.index(step)
    except TypeError:
        raise EasyDebugError(f"the step {step!r} is not a whole number") from None
    if abs(number) >= 10**18:
        raise EasyDebugError(f"the step {number} is too large")
    return int(number)


def set_step(step: int) -> None:
    """Set the step of the records that follow."""
    job.set_step(as_step(step))


def reset_disk_usage() -> None:
    """Start the budget of EASY_DUMP_MAX_BYTES anew. No file is deleted."""
    _warned.discard("storage")
    if _session is not None:
        _session.writer.budget.reset()
