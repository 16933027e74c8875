"""Starts watching once the script has imported torch. Importing it first would defeat the script's own settings."""

from __future__ import annotations

import functools
import multiprocessing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from easy_debug.capture.runtime.imports import when_imported
from easy_debug.schema.roles import Role

if TYPE_CHECKING:
    from easy_debug.capture.unchanged_script.discovery import Discovery

_discovery: Discovery | None = None


@dataclass(frozen=True)
class Request:
    roles: frozenset[Role]
    on_nonfinite: str
    ops: bool
    collectives: bool
    in_child: bool = False


class _InChildren:
    """Multiprocessing pickles its config for each child that it spawns, and unpickling this starts us there."""

    def __init__(self, request: Request):
        self._request = request

    def __reduce__(self) -> tuple[Any, ...]:
        # A DataLoader's worker would have too many ops.
        return start, (replace(self._request, ops=False, in_child=True),)


def start(request: Request) -> _InChildren:
    for_children = _InChildren(request)
    multiprocessing.current_process()._config["easy_debug_run"] = for_children  # type: ignore[attr-defined]
    when_imported("torch", functools.partial(_watch_guarded, request))
    return for_children


def has_found_model() -> bool:
    return _discovery is not None and _discovery.has_found_model


def _watch_guarded(request: Request) -> None:
    from easy_debug.capture.runtime.guard import absorb

    try:
        _watch(request)
    except Exception as error:
        absorb("the job", error, whole_run=True)


def _watch(request: Request) -> None:
    global _discovery
    import torch

    from easy_debug.capture.probes import collectives
    from easy_debug.capture.probes.watch import watch_ops
    from easy_debug.capture.unchanged_script.discovery import Discovery

    _discovery = Discovery(request.roles, request.on_nonfinite)
    if request.collectives and torch.distributed.is_available():
        if request.in_child:  # It does not yet know whether it is a rank or a DataLoader's worker.
            collectives.start_watching()
        else:
            collectives.watch_collectives()
    if request.ops:
        watch_ops(on_nonfinite=request.on_nonfinite)
