"""The lines at which a job's forward pass takes in values from other shares of the batch."""

from __future__ import annotations

import inspect
import os
from collections.abc import Mapping
from typing import Any

from easy_debug.base.selection import unpack_numbers
from easy_debug.schema.collectives import Call
from easy_debug.store.runs import collective_log
from easy_debug.store.runs.run import Run

# Tokens that are sent to their experts come back, and no other token has touched them.
_ROUTING, _NO_VALUES = "all_to_all", ("barrier", "monitored_barrier")


class Mixing:
    def __init__(self, run: Run):
        # The user's innermost lines at the collectives, by whether they only route rows, and by their members.
        self._lines: dict[tuple[bool, str], set[str]] = {}
        for index in run.indexes:
            for call in (line for line in collective_log.read_log(index) if isinstance(line, Call)):
                routes = call.op.startswith(_ROUTING)
                # A wrapper's own collectives gather weights and reduce gradients.
                if routes or (call.by is None and call.op not in _NO_VALUES):
                    self._lines.setdefault((routes, call.members), set()).update(call.stack)

    def lines(self, shares: Mapping[int, int], routes: bool) -> set[str]:
        return {
            line
            for (kind, members), lines in self._lines.items()
            if kind == routes and len({shares[rank] for rank in unpack_numbers(members) if rank in shares}) > 1
            for line in lines
        }


def lines_of(function: Any) -> set[str]:
    """Return a function's lines, as a run names them."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {f"{os.path.basename(code.co_filename)}:{line}" for *_, line in code.co_lines()} if code else set()
