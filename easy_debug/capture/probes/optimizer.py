"""What an optimizer is given and set to when it steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from easy_debug.adapters.interface import Held
from easy_debug.adapters.model import ModelTree
from easy_debug.base.text import count
from easy_debug.capture.probes.model_state import Named
from easy_debug.capture.probes.watched_models import WatchedModel, open_watchers
from easy_debug.capture.recording.recorder import Value
from easy_debug.capture.recording.session import Session
from easy_debug.capture.runtime.updates import held_parameters
from easy_debug.schema.events import Note
from easy_debug.schema.roles import Role
from easy_debug.tensors.torch_tensors import is_ordinary
from easy_debug.tensors.trees import walk


def unscaled(gradient: torch.Tensor, optimizer: Any) -> torch.Tensor:
    """A fused optimizer is handed gradients that still carry the loss scale."""
    scale = getattr(optimizer, "grad_scale", None)
    if scale is None:
        return gradient
    return gradient.detach() / (scale if is_ordinary(gradient) else float(scale))


def gradients(tree: ModelTree, optimizer: Any, one_of_several: bool) -> Iterator[Held]:
    """Yield the model's gradients. Where it has several optimizers, each gives those of its own parameters."""
    own = set(map(id, held_parameters(optimizer))) if one_of_several else None
    for held in tree.parameters(gradients=True):
        if own is None or held.parameter is None or id(held.parameter) in own:
            yield held._replace(tensor=unscaled(held.tensor, optimizer))


def settings(optimizer: Any) -> Iterator[Value]:
    groups = [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in optimizer.param_groups
    ]
    for path, value in walk(groups):
        name = ".".join(map(str, path))
        if isinstance(value, torch.Tensor):
            yield Value(name, value)
        # Flags such as `fused` choose a kernel, and may differ between correct runs.
        elif isinstance(value, (int, float)) and not isinstance(value, bool):
            yield Value(name, float(value))


def first_watcher(optimizer: Any) -> WatchedModel:
    return next(watcher for watcher, _ in open_watchers() if optimizer in watcher.clock.optimizers)


def outside_models(optimizer: Any, session: Session) -> Iterator[tuple[Role, Named]]:
    """Yield the few parameters that no watched model has, such as a temperature, and then their gradients."""
    known = {number for _, model in open_watchers() for number in ModelTree(model).parameter_ids()}
    strays = [parameter for parameter in held_parameters(optimizer) if id(parameter) not in known]
    if any(parameter.dim() > 1 for parameter in strays):
        text = f"the optimizer has {count(len(strays), 'parameter')} outside the watched models, not recorded"
        session.say_once(Note(text))
        return
    named = {f"optimizer.outside.{number}": stray for number, stray in enumerate(strays)}
    for name, stray in named.items():
        yield Role.PARAM, Named(name, [Value("", stray)])
    for name, stray in named.items():
        if stray.grad is not None:
            yield Role.GRAD, Named(name, [Value("", unscaled(stray.grad, optimizer))])
