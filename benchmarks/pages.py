"""The size of the page, and the time until it shows, for each kind of large run."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable
from typing import Any

import large_runs
from browsing import Reader, chromium
from timing import seconds, show

RUNS: dict[str, Callable[[], Any]] = {
    "`compare` on 1,024 ranks": large_runs.many_ranks,
    "`check` on 10,000 steps": large_runs.many_steps,
    "`compare` on 20,000 modules, with all phases": lambda: large_runs.many_modules(trains=True),
    "`verify` on 20,000 modules": large_runs.many_modules_verified,
}


def _until_painted(browser: Any) -> float:
    reader = Reader(browser)
    painted = "new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"
    milliseconds = reader.page.evaluate(painted)
    reader.page.close()
    assert not reader.trouble, reader.trouble
    return milliseconds / 1000


def pages() -> None:
    with chromium() as browser:
        for name, make in RUNS.items():
            report = make()
            written = seconds(lambda: report.write_html("report.html"))
            opened = statistics.median(_until_painted(browser) for _ in range(5))
            figures = f"{os.path.getsize('report.html') / 1e6:.2f} MB, {opened:.1f} s"
            show(f"The page of {name}", figures, "5 MB, 2 s", f"written in {written:.1f} s")
