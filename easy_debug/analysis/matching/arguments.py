"""How two calls of a module differ in what is no tensor."""

from __future__ import annotations

from typing import Any

from easy_debug.analysis.matching.pair import Pair
from easy_debug.schema.record import Record


def _plain(record: Record) -> dict[str, Any]:
    arguments = record.arguments or {}
    positional = {f"argument {number}": value for number, value in enumerate(arguments.get("args", ()))}
    given = positional | arguments.get("kwargs", {})
    plain = {name: value for name, value in given.items() if not isinstance(value, (dict, list))}
    return plain | {"mode": "eval" if record.eval_mode else "train"}


def call_differences(pair: Pair) -> dict[str, tuple[object, object]]:
    """Take a pair of inputs. Runs of version 1 recorded neither arguments nor the mode."""
    if pair.stored is None or pair.counterpart is None:
        return {}
    a, b = pair.stored.record, pair.counterpart.record
    is_known = min(stored.origin.header.version for stored in (pair.stored, pair.counterpart)) > 1
    if not is_known or (a.arguments, a.eval_mode) == (b.arguments, b.eval_mode):
        return {}
    source, baseline = _plain(a), _plain(b)
    # Other code has other arguments, and inference another mode. Where nothing is drawn, those say little.
    if any(side.translation or side.only_infers for side in pair.sides or ()):
        may_matter = a.modal or any(side.facts.draws for side in pair.sides or ())
        source = {"mode": source["mode"]} if may_matter else {}
    return {name: (value, baseline[name]) for name, value in source.items() if baseline.get(name, value) != value}
