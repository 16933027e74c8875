"""Starts watching once the script has imported torch. Importing it first would defeat the script's own settings."""

from __future__ import annotations

import functools
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from easy_debug.capture.runtime.imports import when_imported
from easy_debug.capture.unchanged_script.repeatable import make_repeatable
from easy_debug.ranks import identity
from easy_debug.schema.roles import Phases

if TYPE_CHECKING:
    from easy_debug.capture.unchanged_script.discovery import Discovery

_discovery: Discovery | None = None
_cancel: list[Callable[[], object]] = []


@dataclass(frozen=True)
class Request:
    phases: Phases
    on_nonfinite: str
    ops: bool
    collectives: bool
    inside_compiled: bool = False
    repeatable: bool = False
    in_child: bool = False
    # In a subprocess, the variables that told the script's own rank.
    parents_rank: tuple[str, ...] | None = None


_requests: list[Request] = []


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
    # A child may be started both by our `sitecustomize` and by its own command. The later one knows more.
    while _cancel:
        _cancel.pop()()
    if request.repeatable and not any(earlier.repeatable for earlier in _requests):
        make_repeatable()
    if _discovery is None:
        _cancel.append(when_imported("torch", functools.partial(_watch_guarded, request)))
    _requests.append(request)
    return for_children


def _is_wanted() -> bool:
    """A subprocess is recorded only as a rank of its own. A helper that merely inherited the script's is not."""
    parents_rank = _requests[-1].parents_rank
    if parents_rank is None:
        return True
    me = identity.who()
    return me.world_size != 1 and (me.told_by == "group" or identity.rank_variables() != parents_rank)


def _is_rank() -> bool:
    return identity.who().world_size != 1 and _is_wanted()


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
    from easy_debug.capture.recording import lifetime
    from easy_debug.capture.unchanged_script.discovery import Discovery

    # The command speaks for the script's own process, and a helper's failure is the script's to judge.
    lifetime.was_meant_to_record = _is_rank
    _discovery = Discovery(request.phases, request.on_nonfinite, request.inside_compiled, _is_wanted)
    if request.collectives and torch.distributed.is_available():
        if request.in_child:  # It does not yet know whether it is a rank or a DataLoader's worker.
            collectives.start_watching()
        else:
            collectives.watch_collectives()
    if request.ops:
        watch_ops(on_nonfinite=request.on_nonfinite)
