"""Takes only the sampled elements of tensors, which is cheap enough to do before and after each update."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from easy_debug.adapters.registry import local_part
from easy_debug.capture.summaries import kernels
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.schema.layouts import Layout
from easy_debug.schema.leaf import Leaf
from easy_debug.tensors import samples, torch_tensors


@unobserved
def _on_device(tensor: torch.Tensor, layout: Layout | None) -> torch.Tensor:
    return kernels.samples(tensor.detach(), layout)


@unobserved
def _to_host(parts: list[torch.Tensor]) -> list[np.ndarray]:
    joined = torch.cat(parts).cpu().double().numpy()
    return np.split(joined, np.cumsum([len(part) for part in parts[:-1]], dtype=np.int64))


class Sampled:
    """Leaves that have a type and samples, and nothing else."""

    def __init__(self) -> None:
        self._leaves: dict[str, Leaf] = {}
        # By device and dtype, so that each kind takes one copy to the host.
        self._waiting: dict[Any, list[tuple[Leaf, torch.Tensor]]] = {}

    def add(self, path: str, tensor: torch.Tensor, layout: Layout | None) -> None:
        tensor, own_layout = local_part(tensor)
        leaf = torch_tensors.type_leaf(path, tensor, own_layout or layout)
        if not (torch_tensors.is_ordinary(tensor) and tensor.element_size() > 1 and samples.can_sample(leaf)):
            return
        if accelerator.holds(tensor):
            accelerator.refuse_during_capture(tensor)
            kind = tensor.device, tensor.dtype
            self._waiting.setdefault(kind, []).append((leaf, _on_device(tensor, leaf.layout)))
        else:
            leaf.samples = samples.take(leaf, torch_tensors.from_torch(tensor))
        self._leaves[path] = leaf

    def leaves(self) -> dict[str, Leaf]:
        """This waits for an accelerator."""
        while self._waiting:
            _, waiting = self._waiting.popitem()
            for (leaf, _), values in zip(waiting, _to_host([part for _, part in waiting])):
                leaf.samples = samples.encode(leaf, values)
        return self._leaves
