"""Name the first thing that went wrong in a multi-rank PyTorch job."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from easy_debug.easy_dump import easy_dump, get_run_id, reset_run_id, set_run_id

if TYPE_CHECKING:
    from easy_debug.api import check, compare_ranks, compare_runs, verify
    from easy_debug.base.errors import EasyDebugError
    from easy_debug.capture.probes.collectives import watch_collectives
    from easy_debug.capture.probes.watch import watch, watch_ops
    from easy_debug.capture.recording.lifetime import flush, reset_disk_usage
    from easy_debug.interactive.agreement import assert_in_sync, print_summary
    from easy_debug.interactive.console import configure_logging, print_in_order, rank_log, rank_print
    from easy_debug.interactive.debug_info import debug_info
    from easy_debug.interactive.debugger import set_trace
    from easy_debug.interactive.validate import validate_correctness
    from easy_debug.ranks.job import set_step
    from easy_debug.store.runs.run import open_run

__version__ = "0.1.0"

# Imported on first use, since most of these bring in torch, which takes seconds.
_HOMES = {
    "EasyDebugError": "base.errors",
    "assert_in_sync": "interactive.agreement",
    "check": "api",
    "compare_ranks": "api",
    "compare_runs": "api",
    "configure_logging": "interactive.console",
    "debug_info": "interactive.debug_info",
    "flush": "capture.recording.lifetime",
    "open_run": "store.runs.run",
    "print_in_order": "interactive.console",
    "print_summary": "interactive.agreement",
    "rank_log": "interactive.console",
    "rank_print": "interactive.console",
    "reset_disk_usage": "capture.recording.lifetime",
    "set_step": "ranks.job",
    "set_trace": "interactive.debugger",
    "validate_correctness": "interactive.validate",
    "verify": "api",
    "watch": "capture.probes.watch",
    "watch_collectives": "capture.probes.collectives",
    "watch_ops": "capture.probes.watch",
}

__all__ = [
    "EasyDebugError",
    "assert_in_sync",
    "check",
    "compare_ranks",
    "compare_runs",
    "configure_logging",
    "debug_info",
    "easy_dump",
    "flush",
    "get_run_id",
    "open_run",
    "print_in_order",
    "print_summary",
    "rank_log",
    "rank_print",
    "reset_disk_usage",
    "reset_run_id",
    "set_run_id",
    "set_step",
    "set_trace",
    "validate_correctness",
    "verify",
    "watch",
    "watch_collectives",
    "watch_ops",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'easy_debug' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"easy_debug.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
