"""How much a process may write."""

from __future__ import annotations

import shutil
import time

from easy_debug.base.errors import EasyDebugError
from easy_debug.base.interruptions import tolerate
from easy_debug.base.text import byte_size

# Left free for the job's own checkpoints and logs, whatever the user's budget.
_RESERVE_SHARE, _RESERVE_MOST = 0.05, 2 << 30
_LOOK_EVERY_BYTES, _LOOK_EVERY_SECONDS = 16 << 20, 1.0


class NoRoomError(EasyDebugError):
    """The disk has no room for a value."""


class BudgetSpentError(NoRoomError):
    """The user's own limit has none."""


class Budget:
    def __init__(self, folder: str):
        self.folder = folder
        self.reset()

    def reset(self) -> None:
        self.used, self._spent = 0, False
        self._room, self._expires = 0, 0.0
        self._free_at_first: int | None = None

    def discount_others(self) -> None:
        """Count the half from what is free now and what we wrote, since the job's own checkpoints may have used it."""
        with tolerate(OSError):
            if self._free_at_first is not None:
                self._free_at_first = min(self._free_at_first, shutil.disk_usage(self.folder).free + self.used)

    def give_back(self, size: int) -> None:
        self.used, self._spent = max(self.used - size, 0), False

    def look_for(self, size: int, limit: int | None) -> None:
        """Raise unless so many more bytes fit."""
        if limit is not None and (self._spent or self.used + size > limit):
            self._spent = True
            raise BudgetSpentError(f"EASY_DUMP_MAX_BYTES ({byte_size(limit)}) is used up")
        # Other ranks write to the same disk, so what we saw of it soon stops being true.
        if size > self._room or time.monotonic() > self._expires:
            self._room = 0
            spare = self._spare_after(size, has_limit=limit is not None)
            self._room = size + min(spare // 16, _LOOK_EVERY_BYTES)
            self._expires = time.monotonic() + _LOOK_EVERY_SECONDS

    def _spare_after(self, size: int, has_limit: bool) -> int:
        disk = shutil.disk_usage(self.folder)
        if not disk.total:  # Some mounts do not tell.
            return _LOOK_EVERY_BYTES
        if self._free_at_first is None:
            self._free_at_first = disk.free
        left, reserve = disk.free - size, int(min(disk.total * _RESERVE_SHARE, _RESERVE_MOST))
        if left < reserve:
            raise NoRoomError("the disk is nearly full")
        # By what is free, and not by what we wrote, so that ranks which share a disk share the half too.
        half = 0 if has_limit else self._free_at_first // 2
        if left < half:
            raise NoRoomError(f"half of the {byte_size(self._free_at_first)} that were free on the disk are used")
        return left - max(reserve, half)

    def take(self, size: int, limit: int | None) -> None:
        self.look_for(size, limit)
        self._room -= size
        self.used += size
