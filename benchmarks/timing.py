"""Ratios, measured in one run with the baseline's turns in between."""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import easy_debug as ed

Work = Callable[[], Any]
# Rounds, and steps in each. At level auto, each parameter has its turn once in 16 steps.
AUTO_ROUNDS = 7, 16


def seconds(work: Work, calls: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) / calls


def show(name: str, figure: str, target: str = "", note: str = "") -> None:
    print(f"| {name} | {figure} | {target} | {note} |", flush=True)


def _time(value: float) -> str:
    return next(
        f"{value / unit:.3g} {name}"
        for unit, name in ((1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns"))
        if value >= unit
    )


def ratio(
    name: str,
    target: float | None,
    ours: Work,
    baseline: Work,
    rounds: int = 9,
    calls: int = 1,
    between: Work = int,
) -> None:
    """Show the median of the rounds' ratios. The first round only warms up, and `between` is not timed."""
    pairs = []
    for _ in range(rounds + 1):
        between()
        pairs.append((seconds(ours, calls), seconds(baseline, calls)))
    a, b = (statistics.median(side) for side in zip(*pairs[1:]))
    figure = statistics.median(x / y for x, y in pairs[1:])
    show(name, f"{figure:.2f}×", f"{target:g}×" if target else "", f"{_time(a)} against {_time(b)}")


@contextlib.contextmanager
def recording(name: str, rank: int = 0, world: int = 1, **settings: Any) -> Iterator[str]:
    variables = {"ENABLE_EASY_DUMP": "1", "EASY_DUMP_ROOT": ".", "EASY_DUMP_PATH": ".", "EASY_DUMP_RUN_ID": name}
    variables |= {"RANK": str(rank), "WORLD_SIZE": str(world)} if world > 1 else {}
    with mock.patch.dict(
        os.environ, variables | {f"EASY_DUMP_{key.upper()}": str(value) for key, value in settings.items()}
    ):
        ed.set_step(0)
        yield name
        ed.reset_run_id()


def peak_megabytes(*arguments: Any, open_files: int = 1024) -> float:
    """Run the command in a process of its own, and return the most memory that it held."""
    code = (
        f"import resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, ({open_files}, {open_files}));"
        "from easy_debug.cli.main import main; assert main(sys.argv[1:]) < 2;"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    out = subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, check=True
    ).stdout
    return int(out.split()[-1]) / 1000
