"""Name the first thing that went wrong in a multi-rank PyTorch job."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from easy_debug.easy_dump import easy_dump, get_run_id, reset_run_id, set_run_id

if TYPE_CHECKING:
    from easy_debug.capture.collectives import watch_collectives
    from easy_debug.capture.debug_info import debug_info
    from easy_debug.capture.modules import watch
    from easy_debug.capture.ops import watch_ops
    from easy_debug.capture.session import flush, reset_disk_usage, set_step
    from easy_debug.capture.validate import validate_correctness
    from easy_debug.core.errors import EasyDebugError
    from easy_debug.ranks.agreement import assert_in_sync, print_summary
    from easy_debug.ranks.console import configure_logging, print_in_order, rank_log, rank_print
    from easy_debug.ranks.debugger import set_trace
    from easy_debug.report.api import check, compare_ranks, compare_runs
    from easy_debug.store.reader import open_run

__version__ = "0.1.0"

# Imported on first use, since most of these bring in torch, which takes seconds.
_HOMES = {
    "EasyDebugError": "core.errors",
    "assert_in_sync": "ranks.agreement",
    "check": "report.api",
    "compare_ranks": "report.api",
    "compare_runs": "report.api",
    "configure_logging": "ranks.console",
    "debug_info": "capture.debug_info",
    "flush": "capture.session",
    "open_run": "store.reader",
    "print_in_order": "ranks.console",
    "print_summary": "ranks.agreement",
    "rank_log": "ranks.console",
    "rank_print": "ranks.console",
    "reset_disk_usage": "capture.session",
    "set_step": "capture.session",
    "set_trace": "ranks.debugger",
    "validate_correctness": "capture.validate",
    "watch": "capture.modules",
    "watch_collectives": "capture.collectives",
    "watch_ops": "capture.ops",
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
