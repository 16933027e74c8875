"""Trains one of the architectures in some layout and precision, with a fault that a seed places or with none."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from architectures import ARCHITECTURES
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.pytorch_utils import Conv1D

import easy_debug as ed

STEPS = 3
# The first runs the batch whole, with other kernels than the baseline's. The last two need two ranks.
LAYOUTS = ("kernels", "micro-batches", "ddp", "fsdp2")
_SUMS = (nn.Linear, nn.Conv2d, Conv1D)


class Job(NamedTuple):
    architecture: str
    seed: int
    precision: str
    layout: str
    # Batch statistics cannot be split, so they are frozen wherever one of two runs splits the batch.
    is_split: bool
    fault: str = ""
    size: float = 0.0
    # Chooses the fault's place.
    draw: int = 0

    @property
    def folder(self) -> str:
        return "-".join(map(str, self))

    def baseline(self, precision: str) -> Job:
        return Job(self.architecture, self.seed, precision, "single", self.is_split)


class Place(NamedTuple):
    """Where the first finding should be."""

    phase: str
    name: str
    step: int

    def in_replay(self) -> Place:
        """`verify` names the update itself, where `compare` sees the weight that it left."""
        if self.phase in ("param", "result"):
            return Place("update", self.name, self.step - (self.phase == "param"))
        return self


def _swapped_rows(module: Any, x: Tensor, out: Tensor) -> Tensor:
    rows = out.reshape(-1, out.shape[-1]) if out.dim() < 4 else out.reshape(len(out), -1)
    order = [len(rows) - 1, *range(1, len(rows) - 1), 0]
    return (rows[order] - rows).view(out.shape)


def _dropped_term(module: Any, x: Tensor, out: Tensor) -> Tensor:
    """The sum over the input's channels lacks the largest."""
    dim = 1 if isinstance(module, nn.Conv2d) else x.dim() - 1
    largest = x.abs().movedim(dim, 0).flatten(1).sum(1).argmax()
    return module.forward(x.index_fill(dim, largest, 0)).float() - out


# The direction in which each fault moves a module's output. It moves by its size, relative to the output.
OUTPUT_FAULTS: dict[str, Callable[[Any, Tensor, Tensor], Tensor]] = {
    "scale": lambda module, x, out: out,
    "shift": lambda module, x, out: torch.ones_like(out),
    "swap of rows": _swapped_rows,
    "dropped term": _dropped_term,
}
# A scale in backward is there before anything is recorded, as a wrong kernel's is.
# The size of a skipped update is the share of it that is lost.
PARAMETER_FAULTS = ("scale in backward", "scaled gradient", "scaled weight", "skipped update")


def reference(job: Job) -> tuple[nn.Module, torch.optim.Optimizer]:
    """Return the job's model in float32 with other weights, and its optimizer."""
    trainer = Trainer(job.baseline("float32")._replace(seed=job.seed + 300))
    return trainer.model, trainer.optimizer()


class Trainer:
    def __init__(self, job: Job):
        self.job, self.step = job, 0
        self.architecture = ARCHITECTURES[job.architecture]
        self.dtype = torch.bfloat16 if job.precision == "bfloat16" else torch.float32
        torch.manual_seed(job.seed)
        self.model = self.architecture.build().train()
        if job.layout == "kernels":
            self.model.to(memory_format=torch.channels_last)
        for parameter in self.model.parameters():  # Buffers stay as they are, as careful jobs leave them.
            parameter.data = parameter.data.to(self.dtype)
        for module in self.model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.to(self.dtype).train(not job.is_split)
        self._random = random.Random(job.folder)
        self._fault_step = self._random.randrange(STEPS)
        self._victim: Any = None
        self.place = self._plant() if job.fault else None

    def _batch(self, part: int = 0, parts: int = 1) -> dict[str, Tensor]:
        batch = self.architecture.batch(torch.Generator().manual_seed(1000 * self.job.seed + self.step))
        return {
            name: (value.to(self.dtype) if value.is_floating_point() else value).chunk(parts)[part]
            for name, value in batch.items()
        }

    def _candidates(self) -> list[str]:
        """Return the innermost modules that a pass calls once, and whose output this fault can change."""
        calls: dict[str, list[bool]] = {}

        def note(name: str, module: Any, args: Any, out: Any) -> None:
            is_fit = isinstance(out, Tensor) and out.is_floating_point() and bool(args)
            is_fit = is_fit and (self.job.fault != "dropped term" or isinstance(module, _SUMS))
            calls.setdefault(name, []).append(
                is_fit and bool(OUTPUT_FAULTS[self.job.fault](module, args[0], out.float()).any())
            )

        model = Trainer(self.job._replace(fault="")).model
        for name, module in model.named_modules():
            if not list(module.children()):
                module.register_forward_hook(lambda *seen, name=name: note(name, *seen))
        model(**self._batch())
        return [name for name, fits in calls.items() if fits == [True]]

    def _change_output(self, module: Any, args: Any, out: Tensor) -> Tensor:
        if self.step != self._fault_step:
            return out
        wide = out.float()
        direction = OUTPUT_FAULTS[self.job.fault](module, args[0], wide)
        return (wide + direction * (self.job.size * wide.norm() / direction.norm()).item()).to(out.dtype)

    def _change_term(self, term: Tensor) -> Tensor:
        return (term.float() * (1 + self.job.size)).to(term.dtype) if self.step == self._fault_step else term

    def _plant(self) -> Place:
        if self.job.fault in OUTPUT_FAULTS:
            name = self._random.choice(self._candidates())
            self.model.get_submodule(name).register_forward_hook(self._change_output)
            return Place("output", name, self._fault_step)
        # A softmax ignores the bias of its keys, whose gradient and update are nothing but rounding.
        named = [
            (name, p)
            for name, p in self.model.named_parameters()
            if not name.endswith(("key.bias", "k_proj.bias"))
        ]
        name, self._victim = self._random.choice(named)
        if self.job.fault == "scale in backward":
            self._victim.register_hook(self._change_term)
        if self.job.fault in ("scale in backward", "scaled gradient"):
            return Place("grad", name, self._fault_step)
        is_last = self._fault_step == STEPS - 1
        return Place("result", name, self._fault_step) if is_last else Place("param", name, self._fault_step + 1)

    @torch.no_grad()
    def _update(self, optimizer: torch.optim.Optimizer) -> None:
        victim, size = self._victim, self.job.size
        fault = self.job.fault if self.step == self._fault_step else ""
        before = victim.float().clone() if fault == "skipped update" else None
        if fault == "scaled gradient":
            victim.grad.copy_(victim.grad.float() * (1 + size))
        optimizer.step()
        if fault == "scaled weight":
            victim.copy_(victim.float() * (1 + size))
        if before is not None:
            # The dtype may have swallowed the update already, and then there is no fault.
            self.place = self.place if (victim != before).any() else None
            victim.copy_(victim.float().lerp(before, size))
        optimizer.zero_grad()

    def _spread(self) -> Any:
        if self.job.layout == "ddp":
            return nn.parallel.DistributedDataParallel(self.model)
        if self.job.layout == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            return fully_shard(self.model, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        return self.model

    def optimizer(self) -> torch.optim.Optimizer:
        if self.job.seed % 3 == 2:
            return torch.optim.SGD(self.model.parameters(), 0.02, momentum=0.9)
        return torch.optim.AdamW(self.model.parameters(), 3e-4)

    def train(self, level: str) -> None:
        job, model = self.job, self._spread()
        optimizer = self.optimizer()
        parts = [(0, 2), (1, 2)] if job.layout == "micro-batches" else [(0, 1)]
        if job.layout in LAYOUTS[2:]:
            parts = [(dist.get_rank(), dist.get_world_size())]
        attention = SDPBackend.MATH if job.layout == "kernels" else SDPBackend.FLASH_ATTENTION
        with ed.watch(model, optimizer, level=level), sdpa_kernel(attention):
            for self.step in range(STEPS):
                for part in parts:
                    with torch.autocast("cpu", torch.bfloat16, enabled=job.precision == "autocast"):
                        loss = model(**self._batch(*part)).loss
                    (loss / len(parts)).backward()
                self._update(optimizer)
