"""`watch` and `watch_ops`: their arguments are checked here, whether recording is on or not."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from easy_debug import config
from easy_debug.adapters import holdings
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import parse_pattern
from easy_debug.capture.probes.filters import Filters
from easy_debug.capture.probes.modules import ModelWatcher
from easy_debug.capture.probes.ops import OpWatcher
from easy_debug.capture.probes.watcher import Watcher
from easy_debug.capture.runtime.guard import absorb
from easy_debug.schema.layouts import parse_layout
from easy_debug.schema.roles import parse_phases


def _as_list(given: Any) -> list[Any]:
    return list(given) if isinstance(given, (list, tuple)) else [given]


def _models(given: Any) -> list[tuple[str | None, torch.nn.Module]]:
    """Return each model with the prefix that the user chose for it."""
    models: list[tuple[str | None, Any]] = [(None, model) for model in _as_list(given)]
    if isinstance(given, dict):
        models = list(given.items())
    for _, model in models:
        if not isinstance(model, torch.nn.Module):
            raise EasyDebugError(f"watch() takes a torch.nn.Module, not a {type(model).__name__}")
    return models


def _optimizers(given: Any) -> list[Any]:
    optimizers = [] if given is None else [member for one in _as_list(given) for member in holdings.members(one)]
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise EasyDebugError(
                f"a {type(optimizer).__name__} is not a torch optimizer; leave it out and call set_step"
            )
    return optimizers


def watch(
    model: Any,
    optimizer: Any = None,
    *,
    level: str | None = None,
    phases: Any = None,
    steps: Any = None,
    ranks: Any = None,
    include: Any = None,
    exclude: Any = None,
    include_type: Any = None,
    exclude_type: Any = None,
    include_dtype: Any = None,
    exclude_dtype: Any = None,
    layouts: Mapping[str, Any] | None = None,
    on_nonfinite: str = "record",
) -> Watcher:
    """Record a model's parameters, activations and gradients, if ENABLE_EASY_DUMP is on.

    `model` may be a list of models, or a dict whose keys go before their names. `optimizer` may be a list.
    """
    models, optimizers, chosen = _models(model), _optimizers(optimizer), parse_phases(phases)
    declared = [(parse_pattern(name), parse_layout(layout)) for name, layout in (layouts or {}).items()]
    filters = Filters(
        level,
        steps,
        ranks,
        include,
        exclude,
        include_type,
        exclude_type,
        include_dtype,
        exclude_dtype,
        on_nonfinite,
    )
    if not config.enabled():
        return Watcher()
    watchers = []
    for prefix, module in models:
        try:
            watchers.append(ModelWatcher(module, filters, chosen, declared, prefix))
            watchers[-1].clock.optimizers.update(optimizers)
        except Exception as error:
            absorb(f"the model {type(module).__name__}", error, whole_run=True)
    return Watcher(watchers)


def watch_ops(
    *,
    level: str | None = "stats",
    keep_last: int | None = None,
    steps: Any = None,
    ranks: Any = None,
    include: Any = None,
    exclude: Any = None,
    include_type: Any = None,
    exclude_type: Any = None,
    include_dtype: Any = None,
    exclude_dtype: Any = None,
    on_nonfinite: str = "record",
) -> Watcher:
    """Record each operator of this thread and of its backward passes, if ENABLE_EASY_DUMP is on.

    With `keep_last`, only the last so many are written: on `flush()`, an exception or a non-finite value.
    """
    if keep_last is not None and (type(keep_last) is not int or keep_last < 1):
        raise EasyDebugError(f"keep_last={keep_last!r} is not a number of ops; give 1 or more")
    filters = Filters(
        level,
        steps,
        ranks,
        include,
        exclude,
        include_type,
        exclude_type,
        include_dtype,
        exclude_dtype,
        on_nonfinite,
    )
    return OpWatcher(filters, keep_last) if config.enabled() else Watcher()
