"""Says what torch.compile keeps a model's watcher from seeing."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from easy_debug.adapters.frameworks.compile import traced_classes
from easy_debug.adapters.frameworks.cuda_graphs import is_graphed
from easy_debug.base.text import some
from easy_debug.capture.probes.module_sites import ModuleSites
from easy_debug.capture.recording import lifetime
from easy_debug.capture.recording.failures import warn_once
from easy_debug.capture.recording.session import Session
from easy_debug.schema.events import Note
from easy_debug.schema.record import is_inside

_HIDES_MODULES = (
    "torch.compile hides {} from watch(), so the inputs, outputs and gradients of the modules in there are not "
    "recorded. To record them, use run --inside-compiled, or run once with TORCHDYNAMO_DISABLE=1."
)
_GRAPHED = (
    "a CUDA graph hides {} from watch(), so the inputs, outputs and gradients of the modules in there are not "
    "recorded. To record them, run once without make_graphed_callables."
)
_OUT_OF_REACH = (
    "modules that are both compiled and checkpointed are not recorded, even with --inside-compiled. "
    "To record them, run once without checkpointing, or with TORCHDYNAMO_DISABLE=1."
)


def was_traced(sites: ModuleSites) -> bool:
    return bool(traced_classes) and any(site.kind.__name__ in traced_classes for site in sites)


def _hides(hidden: list[str], sites: ModuleSites) -> str | None:
    if not hidden:
        return None
    graphed = {site.name for site in sites if (module := site.module()) is not None and is_graphed(module)}
    text = _GRAPHED if graphed.issuperset(hidden) else _HIDES_MODULES
    return text.format(some([name or "the model" for name in hidden]))


def _out_of_reach(sites: ModuleSites) -> str | None:
    from easy_debug.capture.probes.calls_in_graph import out_of_reach

    return _OUT_OF_REACH if any(site.kind.__name__ in out_of_reach for site in sites) else None


def note_hidden_modules(session: Session, sites: ModuleSites) -> tuple[list[str], list[str]]:
    """Return the facts `hidden` and `unseen`. The model's own state and gradients are recorded, so this only warns."""
    # Blocks of one class share a graph, so only the class tells which modules a compiled function may call.
    traced = [site.name for site in sites if site.kind.__name__ in traced_classes] if traced_classes else []
    unseen = [
        name for name in traced if not any(name == block or is_inside(name, block) for block in sites.hidden)
    ]
    hiding = sites.hidden or ([sites.prefix] if unseen else [])
    text = _out_of_reach(sites) if sites.looks_inside else _hides(hiding, sites)
    if text:
        warn_once(text, text)
        session.say_once(Note(text))
    return list(sites.hidden), unseen


def _mark(what: str, cause: str) -> None:
    warn_once((what, cause), f"cannot record {what}: {cause}.")
    lifetime.mark_unrecorded(what, cause)


def mark_model(class_name: str) -> None:
    _mark(f"the model {class_name}", "it only ran inside a compiled function; run once with TORCHDYNAMO_DISABLE=1")


def mark_compiled_optimizers(class_name: str, optimizers: Iterable[Any]) -> None:
    if any(type(optimizer).__name__ in traced_classes for optimizer in optimizers):
        cause = "optimizer.step runs inside torch.compile; run once with TORCHDYNAMO_DISABLE=1"
        _mark(f"the gradients and steps of {class_name}", cause)
