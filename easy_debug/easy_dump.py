"""`easy_dump`, and the id of the run that it writes to."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from easy_debug import config as _config
from easy_debug.adapters.frameworks.compile import run_while_tracing as _run_while_tracing
from easy_debug.ranks.job import job as _job
from easy_debug.schema.levels import parse_level as _parse_level

_modules = sys.modules


def easy_dump(
    value: Any,
    keys: str | Sequence[Any] | None = None,
    training_step: int | None = None,
    value_formatter: Callable[[Any], Any] | None = None,
    *,
    ranks: int | Sequence[int] | str | None = None,
    layout: Any = None,
    group: Any = None,
    level: str | None = None,
    role: str | None = None,
) -> str | None:
    """Record a value if ENABLE_EASY_DUMP is on. Return its file's path, or None if none was written.

    `keys` name the record. `layout` says how the ranks' values relate within `group`: "replicated",
    "local", "distinct", Shard(dim) or Partial(). `role` says how it is to be judged, where the value does not tell:
    "activation", "gradient", "weight" or "metric". The call never waits for another rank.
    """
    if "torch._dynamo" in _modules and _is_compiling():
        _dump_in_graph(value, keys, training_step, value_formatter, ranks, layout, group, level, role)
        return None
    if level is not None:
        _parse_level(level)
    if not _config.enabled():
        if layout is not None and layout not in ("replicated", "local", "distinct"):
            from easy_debug.schema.layouts import parse_layout

            parse_layout(layout)
        if role is not None:
            from easy_debug.schema.leaf import parse_use

            parse_use(role)
        return None
    from easy_debug.capture.probes import dump

    frame = sys._getframe(1)
    caller = dump.Caller(frame.f_code.co_name, frame.f_code.co_filename, frame.f_lineno)
    return dump.dump(value, keys, training_step, value_formatter, ranks, layout, group, level, role, caller)


def _is_compiling() -> bool:
    return _modules["torch"].compiler.is_compiling()


def _dump_in_graph(*arguments: Any) -> None:
    if _prepare_graph():
        from easy_debug.capture.probes.dump_in_graph import dump_in_graph

        dump_in_graph(*arguments)


@_run_while_tracing
def _prepare_graph() -> bool:
    if _config.enabled():
        import easy_debug.capture.probes.dump_in_graph  # noqa: F401
    return _config.enabled()


def set_run_id(run_id: str) -> None:
    """Name the folder of the run that later records go to."""
    _job.chosen = _config.parse_run_id(str(run_id))
    _job.forget_other_runs_steps()


def get_run_id() -> str:
    """Return the name of the run's folder."""
    return _job.run_id()


def reset_run_id() -> None:
    """End this run. Later records start a new one, unless EASY_DUMP_RUN_ID names it."""
    if lifetime := _modules.get("easy_debug.capture.recording.lifetime"):
        lifetime.end_run()
    _job.reset_run_id()


# The package's attribute of this name is the function, so `import easy_debug.easy_dump as m` gets that.
vars(easy_dump).update(
    easy_dump=easy_dump, set_run_id=set_run_id, get_run_id=get_run_id, reset_run_id=reset_run_id
)
