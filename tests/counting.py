"""Counts what recording asks of a GPU, on meta tensors, so that any size can be tried. Reading one of them raises."""

import contextlib
import weakref
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from fake_gpu import FakeGpu
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import easy_debug as ed
from easy_debug.tensors import torch_tensors


class MetaGpu(FakeGpu):
    def holds(self, tensor):
        return tensor.is_meta


class Counter(TorchDispatchMode):
    """Sees the product's own ops: the kernels that they launch, and the most memory that they hold at once."""

    def __init__(self):
        super().__init__()
        self.ops = self.bytes = self.peak = 0

    def _free(self, size):
        self.bytes -= size

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        made = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.is_meta]
        self.ops += bool(made) and not op.is_view
        # A reduction to another dtype casts all of its input first, unless it widens a half dtype to float32.
        is_cast = op.overloadpacket is torch.ops.aten.sum and not given[0].is_floating_point()
        cast = given[0].numel() * result.element_size() if is_cast and result.dtype != given[0].dtype else 0
        known = {each.untyped_storage()._cdata for each in given}
        for storage in (each.untyped_storage() for each in made):
            if storage._cdata not in known:
                size = -(-storage.nbytes() // 512) * 512  # As the allocator rounds.
                self.bytes += size
                weakref.finalize(storage, self._free, size)
        self.peak = max(self.peak, self.bytes + cast)
        return result


@contextlib.contextmanager
def counted():
    """Yield the GPU and the counter."""
    counter = Counter()

    @contextlib.contextmanager
    def ours():
        with contextlib.nullcontext() if torch._C._len_torch_dispatch_stack() else counter:
            yield

    with (
        MetaGpu().in_place() as gpu,
        mock.patch.object(torch._C, "_DisableTorchDispatch", ours),
        mock.patch.object(torch_tensors, "is_ordinary", lambda tensor: True),
        mock.patch("easy_debug.capture.probes.held_step.is_ordinary", lambda tensor: True),
    ):
        yield gpu, counter


class Layer(nn.Module):
    """The modules and shapes of one of Llama 7B's. Attention has no module, and is left out."""

    def __init__(self, width=4096, inner=11008):
        super().__init__()
        self.norm1, self.norm2, self.act = nn.RMSNorm(width), nn.RMSNorm(width), nn.SiLU()
        self.q, self.k, self.v, self.o = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.down = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        h = self.norm1(x)
        x = x + self.o(self.q(h) * self.k(h) * self.v(h))
        h = self.norm2(x)
        return x + self.down(self.act(self.gate(h)) * self.up(h))


class Cost(NamedTuple):
    ops: int
    waits: int
    peak_bytes: int
    written: int


def llama_steps(folder, layers, steps, level, tokens=4096):
    """Yield what each of these steps costs, with all weights on one rank. Recording must be on."""
    with torch.device("meta"):
        blocks = (Layer() for _ in range(layers))
        model = nn.Sequential(
            nn.Embedding(32000, 4096), *blocks, nn.RMSNorm(4096), nn.Linear(4096, 32000, bias=False)
        )
        batch = torch.zeros(1, tokens, dtype=torch.int64)
    optimizer = torch.optim.AdamW(model.bfloat16().parameters())

    def written():
        return sum(path.stat().st_size for path in Path(folder).glob("*"))

    with counted() as (gpu, counter), ed.watch(model, optimizer, level=level):
        for step in steps:
            ed.set_step(step)
            counter.ops, counter.peak, gpu.waits, before = 0, 0, 0, written()
            nn.functional.cross_entropy(model(batch)[0].float(), batch[0]).backward()
            optimizer.step()
            optimizer.zero_grad()
            waits = gpu.waits
            ed.flush()
            yield Cost(counter.ops, waits, counter.peak, written() - before)
