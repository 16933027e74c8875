"""Starts us in the Python subprocesses of a script, which may be its other ranks."""

from __future__ import annotations

import dataclasses
import json
import os

from easy_debug.capture.unchanged_script import start
from easy_debug.ranks import identity
from easy_debug.schema.roles import Phases, Role

_REQUEST = "EASY_DEBUG_RUN_REQUEST"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def pass_on(request: start.Request) -> None:
    """Through the environment, which reaches them however they are started."""
    request = dataclasses.replace(request, in_child=True, parents_rank=identity.rank_variables())
    phases = [sorted(request.phases.roles), request.phases.are_named]
    os.environ[_REQUEST] = json.dumps(vars(request) | {"phases": phases, "ops": False})
    folders = [folder for folder in os.environ.get("PYTHONPATH", "").split(os.pathsep) if folder != _STARTUP]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *(folders if folders != [""] else [])])


def take_over() -> None:
    if text := os.environ.get(_REQUEST):
        fields = json.loads(text)
        roles, are_named = fields["phases"]
        fields |= {
            "phases": Phases(frozenset(map(Role, roles)), are_named),
            "parents_rank": tuple(fields["parents_rank"]),
        }
        start.start(start.Request(**fields))
