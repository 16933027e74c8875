"""Opens the process's session when it is needed, and ends it with the run or the process."""

from __future__ import annotations

import atexit
import concurrent.futures.thread  # noqa: F401  Its exit hook must be older than ours, to run later.
import contextlib
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Callable

from easy_debug import config
from easy_debug.base.errors import describe
from easy_debug.base.interruptions import tolerate
from easy_debug.base.listeners import Listeners
from easy_debug.base.selection import selects
from easy_debug.capture.recording import agreed_run, environment, failures, gaps, vanished_folder
from easy_debug.capture.recording.session import Session
from easy_debug.ranks.identity import Identity
from easy_debug.ranks.job import job
from easy_debug.schema.events import End
from easy_debug.store.transfer.mirror import Mirror

_EXIT_WAIT, _EXIT_PATIENCE = 60.0, 20.0
_LONGEST_TRACEBACK = 8000

# For watchers that hold records back: called on `flush()`, and when an exception ends the job.
flushing = Listeners()
# Called when the job ends, while records can still be written, with the exception that ends it.
ending = Listeners()
# Called last before the interpreter shuts down.
exiting = Listeners()

_lock = threading.RLock()
_session: Session | None = None
_earlier_mirrors: list[Mirror] = []
_exit_hooked_in = 0
_has_recorded = False
# How the job failed. Its threads and exit handlers may record on, and the end is then marked again.
# Not the exception itself, whose frames would keep the job's objects alive.
_failure: End | None = None
# Whether this process was to record, had it lived. The command that watches a whole job knows better.
was_meant_to_record: Callable[[], bool] = lambda: True  # noqa: E731


def _after_fork() -> None:
    global _lock, _session, _failure
    _lock, _session, _failure = threading.RLock(), None, None
    _earlier_mirrors.clear()
    for listeners in (flushing, ending, exiting):
        listeners.clear()


os.register_at_fork(after_in_child=_after_fork)


def existing() -> Session | None:
    return _session


def has_recorded() -> bool:
    """Whether this process has written to any run, ended or not."""
    return _has_recorded


def current(settings: config.Settings, me: Identity) -> Session:
    global _session, _has_recorded
    # A finaliser may record on the writing thread, for which the lock's holder may be waiting.
    if (old := _session) is not None and old.recorder.queue.is_own_thread:
        return old
    with _lock:
        run_id, old = job.run_id(me, settings), _session
        if old is not None and old.run_id != run_id:
            agreed_run.join(old, run_id)
        is_same = old is not None and old.settings is settings and old.me == me and old.run_id == run_id
        if old is not None and not (is_same or old.continues(settings, me, run_id)):
            close()
        elif old is not None and old.writer.has_vanished():
            vanished_folder.tell_old_half(old)
            close()
            vanished_folder.tell_new_half(old)
        if _session is None:
            _session, _has_recorded = Session(settings, me, agreed_run.id_to_open(run_id)), True
            agreed_run.join(_session, run_id)
            config.keep_dotenv()
            hook_exit()
        gaps.pay(_session.say_once)
        return _session


def mark_unrecorded(what: str, cause: str, step: int | None = None, by_adapter: bool = False) -> None:
    """Say in the run that it lacks something, which rules out a pass. Without a step, that holds for all of them."""
    settings, me = config.settings(), job.who()
    if config.enabled() and selects(settings.ranks, me.rank):
        gaps.owe(what, cause, None if step is None else (step, step), by_adapter)
        with tolerate(OSError):
            current(settings, me)


def close() -> None:
    global _session
    with _lock:
        try:
            # While the session is still set, so that a finaliser on the writing thread does not ask for the lock.
            with tolerate(OSError):
                flush_recorder()
        finally:
            session, _session = _session, None
        if session is not None:
            with tolerate(OSError):
                gaps.pay(session.say_once)
            session.close()
            _earlier_mirrors.extend(session.mirrors)


def end_run() -> None:
    close()
    gaps.forget()


def hook_exit() -> None:
    global _exit_hooked_in
    if _exit_hooked_in != os.getpid():
        _exit_hooked_in = os.getpid()
        # A child of multiprocessing runs no atexit, and by atexit a mirror can start no thread.
        multiprocessing.util.Finalize(None, _finish_at_exit, exitpriority=0)
        with contextlib.suppress(RuntimeError):
            threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
        # These run in the opposite order.
        atexit.register(exiting.call)
        atexit.register(_finish_at_exit)


def _finish_at_exit() -> None:
    error = _fatal_exception() or (SystemExit(1) if _failure else None)
    if error is not None and not _has_recorded:
        with contextlib.suppress(Exception):
            if was_meant_to_record():
                begin_run_of_failed_job()
    finish(error)


def begin_run_of_failed_job() -> None:
    """Without a run of its own, the one before it would be taken for the newest."""
    settings, me = config.settings(), job.who()
    if _session is None and config.enabled() and me.worker is None and selects(settings.ranks, me.rank):
        current(settings, me)


def _fatal_exception() -> BaseException | None:
    """Return the exception that is ending the process, without taking sys.excepthook from the job."""
    error = sys.exc_info()[1]
    if isinstance(error, SystemExit):
        error = None if error.code in (None, 0) else error.__context__ or error
    interactive = hasattr(sys, "ps1") or "pytest" in sys.modules or "IPython" in sys.modules
    return error or (None if interactive else getattr(sys, "last_value", None))


def _end(error: BaseException | None) -> End:
    if error is None:
        return End(job.step)
    frames = list(traceback.walk_tb(error.__traceback__))
    users = [(frame, line) for frame, line in frames if environment.user_frame(frame) is frame] or frames
    source = f"{os.path.basename(users[-1][0].f_code.co_filename)}:{users[-1][1]}" if users else None
    return End(job.step, describe(error), source, "".join(traceback.format_exception(error))[-_LONGEST_TRACEBACK:])


def finish(error: BaseException | None = None) -> None:
    """Write what is held back, mark the end, and give the mirrors a bounded time to catch up."""
    global _failure
    with contextlib.suppress(Exception):
        if error is not None and _failure is None:
            _failure = _end(error)
        if error is not None and _session is not None:
            _session.recorder.patience.is_limited = True
    with contextlib.suppress(Exception):
        ending.call(error)
        if error:
            flushing.call()
    session = _session
    if session is not None:
        had_ended = session.writer.ended
        with contextlib.suppress(Exception):
            gaps.pay(session.say_once)
            session.finish(None if had_ended else error)
            gaps.pay(session.say_once)
            session.writer.end(_failure or _end(error))
        if had_ended:
            return
        vanished_folder.warn_at_end(session)
    for mirror in _mirrors():
        if missing := mirror.wait(_EXIT_WAIT, _EXIT_PATIENCE):
            mirror.complain(f"{len(missing)} files had not arrived when the job ended")
    _earlier_mirrors.clear()


def _mirrors() -> list[Mirror]:
    return [*_earlier_mirrors, *(_session.mirrors if _session else ())]


def end_step() -> None:
    if _session is not None and _session.schedule.is_in_use:
        _session.hand_in_norms()
        _session.recorder.queue.write_behind()
    else:
        flush_recorder()


def flush_recorder() -> None:
    if _session is not None:
        _session.hand_in_norms()
        _session.recorder.flush()


def flush(timeout: float = 30.0) -> list[str]:
    """Write what watchers hold back, wait for the mirrors, and return the files that have not arrived."""
    flushing.call()
    flush_recorder()
    missing = []
    for mirror in _mirrors():
        if behind := mirror.wait(timeout, timeout):
            mirror.complain(f"{len(behind)} files have not arrived")
            missing += behind
    return missing


def reset_disk_usage() -> None:
    """Start the budget of EASY_DUMP_MAX_BYTES anew. No file is deleted."""
    failures.warn_again(failures.STORAGE)
    if _session is not None:
        _session.writer.budget.reset()
