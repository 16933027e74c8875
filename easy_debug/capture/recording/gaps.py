"""What a run lacks and has not yet been told of, since a failure may leave no way to write."""

from __future__ import annotations

import os
from collections.abc import Callable

from easy_debug.schema.events import Unrecorded

_MOST_OWED = 1000
# By what is lacking, why, and whether an adapter failed: its first and last step, or None for all.
_owed: dict[tuple[str, str, bool], tuple[int, int] | None] = {}
os.register_at_fork(after_in_child=_owed.clear)


def owe(what: str, cause: str, steps: tuple[int, int] | None = None, by_adapter: bool = False) -> None:
    earlier = _owed.get((what, cause, by_adapter), steps)
    if len(_owed) < _MOST_OWED:
        _owed[what, cause, by_adapter] = (
            (min(*steps, *earlier), max(*steps, *earlier)) if steps and earlier else None
        )


def pay(say: Callable[[Unrecorded], object]) -> None:
    """What `say` raises leaves the rest owed."""
    for (what, cause, by_adapter), steps in list(_owed.items()):
        say(Unrecorded(what, cause, steps, by_adapter))
        _owed.pop((what, cause, by_adapter), None)


def forget() -> None:
    _owed.clear()
