"""For each law of a training step, a job that breaks it. `faulty` is the switch, and the rule's code is the name."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from faults import Fault, LocalNormClipping
from jobs import BATCH, Ddp, Job, TiedSingle
from tiny_gpt import LENGTH, VOCABULARY, WIDTH
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class NeverCleared(Ddp):
    """zero_grad is never called."""

    single = None

    def clear(self) -> None:
        if not self.faulty:
            super().clear()


class ReducedByHand(Job):
    world = 2

    def spread(self, model: Any) -> Any:
        self.share, self.shares = self.rank, self.world
        return model


class Broadcast(ReducedByHand):
    """Gradients are broadcast and not summed, so the replicas agree and rank 1's data is never learned from."""

    def update(self, step: int) -> None:
        for weight in self.model.parameters():
            dist.broadcast(weight.grad, 0) if self.faulty else dist.all_reduce(weight.grad)
        super().update(step)


class MixedUpBuffer(ReducedByHand):
    """The flat buffer of gradients is unpacked in the other order."""

    def update(self, step: int) -> None:
        weights = list(self.model.parameters())
        flat = torch.cat([weight.grad.flatten() for weight in weights])
        dist.all_reduce(flat)
        weights = weights[::-1] if self.faulty else weights
        for weight, piece in zip(weights, flat.split([weight.numel() for weight in weights])):
            weight.grad.copy_(piece.view_as(weight))
        super().update(step)


class ClearedTooOften(Job):
    """zero_grad is called before each micro-batch."""

    def backward(self, step: int, tokens: Tensor, targets: Tensor) -> None:
        for x, y in zip(tokens.chunk(3), targets.chunk(3)):
            if self.faulty:
                self.clear()
            super().backward(step, x, y)


class ShardsClippedApart(LocalNormClipping):
    """Each rank clips by the norm of its own shards. Clipping starts at step 1."""

    single = None  # type: ignore[assignment]


class ClippedBeforeUnscaling(Job):
    """The gradients are clipped while they still carry the loss scale."""

    def spread(self, model: Any) -> Any:
        self.scaler = torch.amp.GradScaler("cpu")
        return model

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self.scaler.scale(super().loss(logits, targets))

    def update(self, step: int) -> None:
        if not self.faulty:
            self.scaler.unscale_(self.optimizer)
        clip_grad_norm_(self.model.parameters(), 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()


class Checkpointed(nn.Module):
    def __init__(self, inner: nn.Module, reentrant: bool):
        super().__init__()
        self.inner, self.reentrant = inner, reentrant

    def forward(self, *inputs: Tensor) -> Tensor:
        return checkpoint(self.inner, *inputs, use_reentrant=self.reentrant)


class CutOffBlock(Job):
    """Behind a frozen embedding, reentrant checkpointing sees no input that needs a gradient."""

    def spread(self, model: Any) -> Any:
        model.embed.requires_grad_(False)
        model.blocks["0"] = Checkpointed(model.blocks["0"], reentrant=self.faulty)
        return model


class ReplacedWeights(Job):
    """load_state_dict(assign=True) replaces the weights after the optimizer was made."""

    def optimizers(self) -> list[Any]:
        early = super().optimizers()
        self.model.load_state_dict(copy.deepcopy(self.model.state_dict()), assign=True)
        return early if self.faulty else super().optimizers()


class ListedTwice(TiedSingle):
    """The optimizer is given the tied weight twice, and so steps it twice."""

    def optimizers(self) -> list[Any]:
        again = [self.model.head.weight] * self.faulty
        return [torch.optim.AdamW([*self.model.parameters(), *again], foreach=False)]


class CoarseWeights(Job):
    """The weights are in bfloat16, the rate is 1e-5, and there are no masters."""

    rate = 1e-5

    def spread(self, model: Any) -> Any:
        self.precision = "bfloat16" if self.faulty else "autocast"
        return model.bfloat16() if self.faulty else model


class EarlyMasters(Job):
    """The float32 masters are made before the pretrained weights are loaded."""

    def optimizers(self) -> list[Any]:
        weights = list(self.model.bfloat16().parameters())
        early = [weight.detach().float() for weight in weights]
        self.model.load_state_dict(self.build().state_dict())
        self.masters = early if self.faulty else [weight.detach().float() for weight in weights]
        return [torch.optim.AdamW(self.masters)]

    def update(self, step: int) -> None:
        for weight, master in zip(self.model.parameters(), self.masters):
            master.grad, weight.grad = weight.grad.float(), None
        super().update(step)
        for weight, master in zip(self.model.parameters(), self.masters):
            weight.data.copy_(master)


class OptimizerEachEpoch(Job):
    """Each epoch of two steps has an optimizer of its own."""

    steps = 4

    def optimizers(self) -> list[Any]:
        self.of_epoch = super().optimizers() + super().optimizers() * self.faulty
        return self.of_epoch

    def train(self, step: int) -> None:
        self.optimizer = self.of_epoch[step // 2 * self.faulty]
        super().train(step)


class Validating(Job):
    """A validation follows step 1."""

    steps = 4

    def validate(self) -> None:
        with torch.no_grad():
            self.model(self.batch(1000)[0])

    def train(self, step: int) -> None:
        super().train(step)
        if step == 1:
            self.validate()


class AverageLeftIn(Validating):
    """The average of the weights is loaded for a validation, and stays."""

    def spread(self, model: Any) -> Any:
        self.average = copy.deepcopy(model.state_dict())
        return model

    def update(self, step: int) -> None:
        super().update(step)
        for name, weight in self.model.named_parameters():
            self.average[name].lerp_(weight.detach(), 0.1)

    def validate(self) -> None:
        kept = copy.deepcopy(self.model.state_dict())
        self.model.load_state_dict(self.average)
        super().validate()
        if not self.faulty:
            self.model.load_state_dict(kept)


class LeftInEvalMode(Validating):
    """model.train() is not called after a validation."""

    def spread(self, model: Any) -> Any:
        model.norm = nn.Sequential(nn.LayerNorm(WIDTH), nn.Dropout(0.1))
        return model

    def validate(self) -> None:
        self.model.eval()
        super().validate()
        self.model.train(not self.faulty)


class RandomTexts(IterableDataset):
    def __init__(self, is_seeded_once: bool):
        self.is_seeded_once = is_seeded_once

    def __iter__(self) -> Iterator[np.ndarray]:
        random = np.random.default_rng(0 if self.is_seeded_once else get_worker_info().id)
        while True:
            yield random.integers(VOCABULARY, size=LENGTH + 1)


class WorkersShareASeed(Job):
    """The loader's two workers have one seed, so each batch comes twice."""

    steps = 4

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        if step == 0:
            self.loader = iter(DataLoader(RandomTexts(self.faulty), BATCH, num_workers=2))
        tokens = next(self.loader)
        return tokens[:, :-1], tokens[:, 1:]


class FactorForRate(Job):
    """After the warm-up, the schedule's factor is taken for the rate itself."""

    steps, warm_up = 16, 12

    def update(self, step: int) -> None:
        factor = min((step + 1) / self.warm_up, self.warm_up / max(step, 1))
        self.optimizer.param_groups[0]["lr"] = factor * (1 if self.faulty and step >= self.warm_up else self.rate)
        super().update(step)


class OverwrittenBias(Job):
    """At step 2 a fill that was meant for a copy goes into a bias, and the activation after it is zero for good."""

    steps = 6

    def train(self, step: int) -> None:
        if step == 2:
            bias = self.model.blocks["1"].mlp.up.bias.detach()
            (bias if self.faulty else bias.clone()).fill_(-1e4)
        super().train(step)


def _finding(job: type[Job], phase: str, name: str, step: int) -> Fault:
    return Fault(job, True, phase, name, step)


def _suspicion(job: type[Job], phase: str, name: str, step: int) -> Fault:
    return Fault(job, True, phase, name, step, is_suspicion=True)


BROKEN_LAWS = {
    "stale-gradient": _finding(NeverCleared, "grad", "embed.weight", 1),
    "unreduced-gradient": _finding(Broadcast, "grad", "embed.weight", 0),
    "lost-gradient": _suspicion(ClearedTooOften, "grad", "embed.weight", 0),
    "uneven-gradient-scale": _finding(ShardsClippedApart, "grad", "embed.weight", 1),
    "clipped-while-scaled": _finding(ClippedBeforeUnscaling, "grad", "embed.weight", 0),
    "unexplained-gradient": _suspicion(MixedUpBuffer, "grad", "embed.weight", 0),
    "no-gradient": _finding(CutOffBlock, "param", "blocks.0.inner.norm1.weight", 0),
    "not-optimized": _finding(ReplacedWeights, "param", "embed.weight", 0),
    "wrong-update": _finding(ListedTwice, "update", "embed.weight", 0),
    "update-rounded-away": _suspicion(CoarseWeights, "update", "blocks.0.mlp.down.weight", 0),
    "stale-master": _finding(EarlyMasters, "param", "embed.weight", 0),
    "optimizer-state-lost": _suspicion(OptimizerEachEpoch, "optimizer_state", "embed.weight", 2),
    "changed-outside-step": _suspicion(AverageLeftIn, "param", "embed.weight", 2),
    "trained-in-eval-mode": _suspicion(LeftInEvalMode, "output", "norm.1", 2),
    "repeated-batch": _suspicion(WorkersShareASeed, "input", "", 1),
    "spike": _suspicion(FactorForRate, "param", "embed.weight", 13),
    "dead-layer": _suspicion(OverwrittenBias, "output", "blocks.1.mlp.act", 2),
}
