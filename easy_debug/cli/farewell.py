"""What `easy-debug run` says when the job ends."""

from __future__ import annotations

import atexit
import contextlib
import os
import shlex
import subprocess
import sys

from easy_debug.base.text import escape
from easy_debug.interactive.console import write_whole
from easy_debug.ranks.job import job

# In seconds. The job's machines wait for the verdict.
_LONGEST_CHECK = 10.0


class Farewell:
    """Says where the run is. If the job ends well, it waits for the run's last line and gives the verdict too."""

    def __init__(self, wants_verdict: bool):
        self._wants_verdict, self._pid = wants_verdict, os.getpid()
        # As they are before the script and we change them.
        self._environment, self._directory = dict(os.environ), os.getcwd()
        self._waiting: tuple[str, str] | None = None
        # Exit handlers run in the opposite order, so the script's and the recorder's come first.
        atexit.register(self._at_exit)

    def announce(self, folder: str, has_failed: bool) -> None:
        shown = folder
        with contextlib.suppress(FileNotFoundError):  # The script may have left the working directory deleted.
            shown = folder if os.path.relpath(folder).startswith("..") else os.path.relpath(folder)
        say(f"the run is in {shown}")
        me = job.who()
        is_one_host = os.environ.get("LOCAL_WORLD_SIZE") in (None, str(me.world_size))
        if self._wants_verdict and not has_failed and not me.rank and is_one_host and os.getpid() == self._pid:
            self._waiting = folder, shown
        else:
            self._tell(shown, [])

    def _at_exit(self) -> None:
        if self._waiting and os.getpid() == self._pid:
            self._tell(self._waiting[1], self._verdict(self._waiting[0]))

    def _verdict(self, folder: str) -> list[str]:
        """In another process, which can be cut short and cannot crash this one."""
        with contextlib.suppress(Exception, KeyboardInterrupt):
            return subprocess.run(
                [sys.executable, "-m", "easy_debug.cli.first_lines", folder],
                env=self._environment,
                cwd=self._directory,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                timeout=_LONGEST_CHECK,
                check=True,
            ).stdout.splitlines()
        return []

    def _tell(self, folder: str, verdict: list[str]) -> None:
        say(*verdict, f"next: easy-debug check {shlex.quote(folder)}")


def say(*lines: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # The script may have closed its standard error.
        write_whole("".join(f"easy-debug: {escape(line)}\n" for line in lines), sys.stderr)
