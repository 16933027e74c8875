"""Records what `backward()` was called on, and the targets of the loss functions that made it."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import torch
from msgspec import structs

from easy_debug.capture.probes.producers import new_descent, producers
from easy_debug.capture.probes.step_records import Named, StepRecords
from easy_debug.capture.recording.drafts import Value
from easy_debug.capture.runtime import autograd
from easy_debug.schema.roles import Role

# A loss function lies a few ops from the root of the graph. Behind so many nodes there is only the model.
_MOST_NODES = 200


def _targets(losses: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Torch's loss functions keep their target for the backward pass, so no function has to be patched."""
    waiting = collections.deque(loss.grad_fn for loss in losses)
    seen: set[Any] = {None}
    found = []
    while waiting and len(seen) < _MOST_NODES:
        node = waiting.popleft()
        if node in seen:
            continue
        seen.add(node)
        if autograd.has_target(node):
            found.append(node)
        else:
            waiting += (earlier for earlier, _ in node.next_functions)
    targets = map(autograd.saved_target, sorted(found, key=autograd.node_number))
    return [target for target in targets if target is not None]


def _path(number: int, of: Sequence[object]) -> str:
    return str(number) if len(of) > 1 else ""


def record_loss(records: StepRecords, roots: Sequence[Any], micro_batch: int) -> None:
    """A root with many elements is an activation, as in a pipeline's earlier stages."""
    losses = [root for root in roots if isinstance(root, torch.Tensor) and root.numel() == 1]
    if not losses:
        return
    template, found = structs.replace(records.new(Role.LOSS), micro=micro_batch), _targets(losses)
    targets = [Value(_path(number, found), target, None, new_descent()) for number, target in enumerate(found)]
    targets = records.admitted("target", targets)
    records.put(template, Named("target", targets))
    records.measure(
        Role.LOSS,
        [(("loss", _path(number, losses), False, None), loss, None) for number, loss in enumerate(losses)],
    )
    ids = [target.descent.id for target in targets if target.descent]
    values = records.admitted("loss", (Value(_path(number, losses), loss) for number, loss in enumerate(losses)))
    if not records.is_light:
        values = [value._replace(descent=producers.loss(value.content, ids)) for value in values]
    records.put(template, Named("loss", values))
