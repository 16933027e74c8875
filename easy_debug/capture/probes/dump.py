"""Records one value that the user handed us."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from easy_debug import config
from easy_debug.base.selection import Selection, pack_numbers, selects
from easy_debug.capture.recording import environment, session
from easy_debug.capture.recording.dump_files import encode
from easy_debug.ranks.identity import process_group_module
from easy_debug.ranks.job import job
from easy_debug.store.runs.writer import NoRoomError
from easy_debug.tensors import torch_tensors as bridge
from easy_debug.tensors.leaves import Entry, describe_leaf
from easy_debug.tensors.shards import Layout, parse_layout
from easy_debug.tensors.trees import flatten, normalise


class Caller(NamedTuple):
    function: str
    path: str
    line: int


def _layout(layout: Any, group: Any) -> Layout | None:
    parsed = None if layout is None else parse_layout(layout)
    if group is None:
        return parsed
    dist = process_group_module()
    if isinstance(group, (list, tuple, range)):
        ranks = list(group)
    elif dist is None or type(group) is int:  # Torch hands a number to ranks outside a new group.
        return {"kind": "local"}
    else:
        ranks = dist.get_process_group_ranks(group.get_group() if hasattr(group, "get_group") else group)
    return (parsed or {"kind": "replicated", "assumed": True}) | {"group": pack_numbers(ranks)}


def _without_values(value: Any, level: str) -> list[Entry]:
    def on_tensor(tensor: Any) -> Any:
        local, layout = bridge.unwrap(tensor)
        if level == "fingerprint" and not local.is_cpu and bridge.is_ordinary(local):
            from easy_debug.capture.summaries import device

            if device.can_measure(local):
                return _Described(device.fingerprint_now(local, layout))
        return bridge.from_torch(tensor)

    leaves = flatten(normalise(value, on_tensor))
    return [
        leaf.entry | {"path": path} if isinstance(leaf, _Described) else describe_leaf(path, leaf, level)
        for path, leaf in leaves.items()
    ]


class _Described:
    def __init__(self, entry: Entry):
        self.entry = entry


def dump(
    value: Any,
    keys: Any,
    training_step: Any,
    value_formatter: Callable[[Any], Any] | None,
    ranks: Any,
    layout: Any,
    group: Any,
    level: str | None,
    caller: Caller,
) -> str | None:
    settings, me = config.settings(), job.who()
    step = job.step if training_step is None else session.as_step(training_step)
    words = [] if keys is None else [str(key) for key in (keys if isinstance(keys, (list, tuple)) else [keys])]
    name = "/".join(words) or caller.function
    only = Selection.of(ranks)
    if not (selects(only, me.rank) and session.wants(settings, me, step) and settings.wants_name(name)):
        return None
    level = level or settings.level
    fields: dict[str, Any] = {"function": caller.function}
    if declared := _layout(layout, group):
        fields["layout"] = declared
    if only is not None:
        fields["ranks"] = only.text
    if arithmetic := environment.coarse_arithmetic():
        fields["arithmetic"] = arithmetic

    path = now = None
    try:
        now = session.current(settings, me)
        now.flush()
        fields["source"] = now.source_at(caller.path, caller.line)
        value = value if value_formatter is None else value_formatter(value)
        if level != "tensor":
            fields |= {"level": level, "leaves": _without_values(value, level)}
        else:
            encoded = encode(value)
            fields["leaves"] = encoded.leaves
            label = "_".join([caller.function.strip("<>"), *words])
            try:
                file, size = now.writer.write_value(step, label, encoded.suffix, encoded.parts)
                fields |= {"file": file, "size": size, "frame": encoded.frame}
                path = f"{now.writer.folder}/{file}"
            except (NoRoomError, OSError) as error:
                if isinstance(error, FileNotFoundError):
                    session.close()  # The folder was deleted under us; the next dump makes a new one.
                    raise
                fields["dropped"] = session.failed(settings, repr(name), error)
        now.writer.record(step, "dump", name, fields)
    except Exception as error:
        cause = session.failed(settings, repr(name[:80]), error)
        if now is not None and not isinstance(error, OSError):
            with contextlib.suppress(OSError):
                now.writer.record(step, "dump", name, fields | {"leaves": [], "gap": cause})
        return None
    return path
