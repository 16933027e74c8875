"""How much a process may write."""

from __future__ import annotations

import shutil
import time

from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import byte_size

# Left free for the job's own checkpoints and logs.
_RESERVE_SHARE, _RESERVE_MOST = 0.05, 2 << 30
_LOOK_EVERY_BYTES, _LOOK_EVERY_SECONDS = 16 << 20, 1.0


class NoRoomError(EasyDebugError):
    """The disk has no room for a value."""


class BudgetSpentError(NoRoomError):
    """The user's own limit has none."""


class Budget:
    def __init__(self, folder: str):
        self.folder = folder
        self.used = 0
        self._spent = False
        self._room = 0
        self._expires = 0.0

    def reset(self) -> None:
        self.used, self._spent, self._room = 0, False, 0

    def give_back(self, size: int) -> None:
        self.used, self._spent = max(self.used - size, 0), False

    def take(self, size: int, limit: int | None) -> None:
        if limit is not None and (self._spent or self.used + size > limit):
            self._spent = True
            raise BudgetSpentError(f"EASY_DUMP_MAX_BYTES ({byte_size(limit)}) is used up")
        # Other ranks write to the same disk, so what we saw of it soon stops being true.
        if size > self._room or time.monotonic() > self._expires:
            disk = shutil.disk_usage(self.folder)
            room = disk.free - int(min(disk.total * _RESERVE_SHARE, _RESERVE_MOST))
            if size > room and disk.total:
                self._room = 0
                raise NoRoomError("the disk is nearly full")
            self._room, self._expires = min(room // 16, _LOOK_EVERY_BYTES), time.monotonic() + _LOOK_EVERY_SECONDS
        self._room -= size
        self.used += size
