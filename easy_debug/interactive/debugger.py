"""A pdb prompt on one rank."""

from __future__ import annotations

import contextlib
import os
import pdb
import stat
import sys
import time
from collections import Counter
from typing import IO, Any

from easy_debug.base.errors import EasyDebugError, warn
from easy_debug.ranks.identity import process_group_module
from easy_debug.ranks.job import job

# How long the other ranks wait for the chosen one to come to its prompt.
_ARRIVAL = 10.0
_calls: Counter[int] = Counter()


def _count(rank: int, what: str, amount: int = 0) -> int:
    """Count in the group's store, which unlike a barrier has no time-out and needs no other rank."""
    dist = process_group_module()
    return (
        dist.distributed_c10d._get_default_store().add(f"easy_debug/prompt/{rank}/{what}", amount) if dist else 0
    )


def _console() -> tuple[IO[str], IO[str]] | None:
    """Multiprocessing replaces sys.stdin and torchrun leaves the terminal's session, but descriptor 0 stays."""
    with contextlib.suppress(OSError):
        if os.isatty(0):
            return open(0, closefd=False), open(
                os.open(os.ttyname(0), os.O_WRONLY | os.O_NOCTTY), "w", buffering=1
            )
    with contextlib.suppress(OSError):
        if not stat.S_ISCHR(os.fstat(0).st_mode):
            is_own = sys.stdin is sys.__stdin__
            return sys.stdin if is_own else open(0, closefd=False), sys.stdout
    with contextlib.suppress(OSError):
        return open("/dev/tty"), open("/dev/tty", "w", buffering=1)
    return None


class _Prompt(pdb.Pdb):
    def __init__(self, rank: int, console: tuple[IO[str], IO[str]]):
        super().__init__(stdin=console[0], stdout=console[1], nosigint=True)
        self.rank, self.prompt, self.is_open = rank, f"(Pdb) [rank {rank}] ", True
        _count(rank, "opened", 1)

    def _release(self) -> None:
        if self.is_open:
            self.is_open = False
            _count(self.rank, "closed", 1)

    # Stepping may enter a collective, which needs the others to run too.
    def set_continue(self) -> None:
        self._release()
        super().set_continue()

    def postcmd(self, stop: bool, line: str) -> bool:
        if stop:
            self._release()
        return stop

    def do_quit(self, arg: str) -> Any:
        _count(self.rank, "quit", 1)
        sys.settrace(None)
        # BdbQuit is an Exception, which a training loop may swallow.
        raise SystemExit(f"rank {self.rank} quit the debugger")

    do_q = do_exit = do_quit

    def do_EOF(self, arg: str) -> Any:
        return self.do_quit(arg) if self.stdin.isatty() else self.do_continue(arg)


def _wait_for(rank: int) -> None:
    _calls[rank] += 1
    deadline = time.monotonic() + _ARRIVAL
    try:
        while _count(rank, "opened") < _calls[rank] and time.monotonic() < deadline:
            time.sleep(0.02)
        while _count(rank, "closed") < _count(rank, "opened") and not _count(rank, "quit"):
            time.sleep(0.05)
        if not _count(rank, "quit"):
            return
    except RuntimeError:  # The store went with the rank that quit.
        pass
    raise SystemExit(1)


def set_trace(rank: int = 0) -> None:
    """Open a pdb prompt on that rank. Other ranks that call this wait until it continues; quitting ends the job."""
    me = job.who()
    if not 0 <= rank < (me.world_size or rank + 1):
        raise EasyDebugError(f"set_trace(rank={rank}): the job has the ranks 0 to {(me.world_size or 1) - 1}")
    if me.rank != rank:
        if process_group_module():
            _wait_for(rank)
    elif console := _console():
        _Prompt(rank, console).set_trace(sys._getframe(1))
    else:
        warn("set_trace found no terminal, so the job goes on")
        _count(rank, "closed", 1)
        _count(rank, "opened", 1)
