"""A progress bar, on a terminal and for long work only."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def progress(what: str, total: int, unit: str = "B") -> Iterator[Callable[[int], Any]]:
    """Yield a function that takes the amount done since its last call."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda amount: None
        return
    from tqdm import tqdm

    with tqdm(desc=what, total=total, unit=unit, unit_scale=total > 10_000, delay=0.5, leave=False) as bar:
        yield bar.update
