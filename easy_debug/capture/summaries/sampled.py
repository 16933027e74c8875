"""Takes only the sampled elements of tensors, which is cheap enough to do before and after each update."""

from __future__ import annotations

import numpy as np
import torch

from easy_debug.adapters.registry import local_part
from easy_debug.capture.summaries import kernels
from easy_debug.device import accelerator
from easy_debug.device.isolation import unobserved
from easy_debug.device.transfer import Pending
from easy_debug.schema.layouts import Layout
from easy_debug.schema.leaf import Leaf
from easy_debug.tensors import samples, torch_tensors


class _OnDevice(Pending):
    @unobserved
    def __init__(self, leaf: Leaf, tensor: torch.Tensor):
        super().__init__(tensor)
        self._leaf, self.results = leaf, [kernels.samples(tensor.detach(), leaf.layout)]

    def finish(self, arrays: list[np.ndarray]) -> None:
        self._leaf.samples = samples.encode(self._leaf, arrays[0])


class Sampled:
    """Leaves that have a type and samples, and nothing else. They are complete once `pending` has finished."""

    def __init__(self) -> None:
        self.leaves: dict[str, Leaf] = {}
        self.pending: list[Pending] = []

    def add(self, path: str, tensor: torch.Tensor, layout: Layout | None) -> None:
        tensor, own_layout = local_part(tensor)
        leaf = torch_tensors.type_leaf(path, tensor, own_layout or layout)
        if not (torch_tensors.is_ordinary(tensor) and tensor.element_size() > 1 and samples.can_sample(leaf)):
            return
        if accelerator.holds(tensor):
            torch_tensors.refuse_unless_readable(tensor)
            self.pending.append(_OnDevice(leaf, tensor))
        else:
            leaf.samples = samples.take(leaf, torch_tensors.from_torch(tensor))
        self.leaves[path] = leaf
