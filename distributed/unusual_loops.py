"""Correct loops that bend the usual order of forward pass, backward pass and update. None may give a finding."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from jobs import Ddp, Job
from laws import AverageLeftIn
from tiny_gpt import LENGTH, VOCABULARY, WIDTH, Mlp
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_


class Adversarial(Job):
    """Two optimizers take turns. The critic's gradients from the generator's turn are thrown away."""

    def build(self) -> Any:
        self.critic = nn.Sequential(nn.Linear(VOCABULARY, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))
        return super().build()

    def models(self) -> Any:
        return {"generator": self.model, "critic": self.critic}

    def optimizers(self) -> list[Any]:
        self.critics = torch.optim.Adam(self.critic.parameters(), 1e-3)
        return [*super().optimizers(), self.critics]

    def critic_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        return nn.functional.softplus(self.critic(fake)).mean() + nn.functional.softplus(-self.critic(real)).mean()

    def train(self, step: int) -> None:
        tokens, targets = self.batch(step)
        fake = self.model(tokens).softmax(-1)
        self.critics.zero_grad()
        self.critic_loss(nn.functional.one_hot(targets, VOCABULARY).float(), fake.detach()).backward()
        self.critics.step()
        self.optimizer.zero_grad()
        nn.functional.softplus(-self.critic(fake)).mean().backward()
        self.optimizer.step()


class InputPenalty(Adversarial):
    """The critic's loss has a penalty on its gradient at the input."""

    def critic_loss(self, real: Tensor, fake: Tensor) -> Tensor:
        between = ((real + fake) / 2).requires_grad_()
        (slope,) = torch.autograd.grad(self.critic(between).sum(), between, create_graph=True)
        return super().critic_loss(real, fake) + (slope.norm(dim=-1) - 1).square().mean()


class WeightPenalty(Job):
    """The loss has a penalty on its gradient at the weights."""

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        loss = super().loss(logits, targets)
        slopes = torch.autograd.grad(loss, list(self.model.parameters()), create_graph=True)
        return loss + 0.1 * sum(slope.square().sum() for slope in slopes)


class Closure(Ddp):
    """The optimizer calls the model."""

    single = None

    def train(self, step: int) -> None:
        def closure() -> Tensor:
            tokens, targets = self.batch(step)
            self.clear()
            loss = self.loss(self.model(tokens), targets)
            loss.backward()
            return loss

        self.optimizer.step(closure)


class Lbfgs(Closure):
    """The optimizer calls the model several times in a step."""

    world = 1

    def spread(self, model: Any) -> Any:
        return model

    def optimizers(self) -> list[Any]:
        return [torch.optim.LBFGS(self.model.parameters(), 0.1, max_iter=3)]


class SharpnessAware(Job):
    """A first pass moves the weights uphill, and the gradient from there updates the weights as they were."""

    def backward(self, step: int, tokens: Tensor, targets: Tensor) -> None:
        super().backward(step, tokens, targets)
        moves = [(weight.data, 0.05 * weight.grad) for weight in self.model.parameters()]
        for weight, move in moves:
            weight.add_(move)
        self.clear()
        super().backward(step, tokens, targets)
        for weight, move in moves:
            weight.sub_(move)


class ClippedByValue(Ddp):
    single = None

    def update(self, step: int) -> None:
        clip_grad_value_(self.model.parameters(), 1e-3)
        super().update(step)


class ClippedByLayer(Job):
    def update(self, step: int) -> None:
        for layer in (self.model.embed, *self.model.blocks.values(), self.model.norm, self.model.head):
            clip_grad_norm_(layer.parameters(), 0.1)
        super().update(step)


class HalfPrecisionReduction(Ddp):
    single = None

    def spread(self, model: Any) -> Any:
        model = super().spread(model)
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return model


class LowRankReduction(Ddp):
    """PowerSGD sends an approximation of each gradient."""

    single, steps, is_plain = None, 4, False

    def spread(self, model: Any) -> Any:
        model = super().spread(model)
        state = powerSGD_hook.PowerSGDState(dist.group.WORLD, 2, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return model


class ClampedWeights(Job):
    def update(self, step: int) -> None:
        super().update(step)
        for weight in self.model.blocks.parameters():
            weight.data.clamp_(-0.1, 0.1)


class Lookahead(Job):
    """Every second step, the weights go halfway back to where they were."""

    steps, is_plain = 5, False

    def update(self, step: int) -> None:
        if step % 2 == 0:
            self.slow = [weight.detach().clone() for weight in self.model.parameters()]
        super().update(step)
        for weight, slow in zip(self.model.parameters(), self.slow) if step % 2 else ():
            weight.data.lerp_(slow, 0.5)


class UnfrozenLater(Job):
    """At step 2 the blocks begin to train. One was in the optimizer all along, and one is added."""

    steps = 4

    def optimizers(self) -> list[Any]:
        self.model.blocks.requires_grad_(False)
        early = [weight for name, weight in self.model.named_parameters() if not name.startswith("blocks.0")]
        return [torch.optim.AdamW(early)]

    def train(self, step: int) -> None:
        if step == 2:
            self.model.blocks.requires_grad_(True)
            self.optimizer.add_param_group({"params": list(self.model.blocks["0"].parameters())})
        super().train(step)


class ZeroRateAtFirst(Job):
    def update(self, step: int) -> None:
        self.optimizer.param_groups[0]["lr"] = self.rate * step / 10
        super().update(step)


class LayersStartAtZero(ZeroRateAtFirst):
    """Until they have moved, all that lies before them gets gradients of zero."""

    steps = 5

    def spread(self, model: Any) -> Any:
        for layer in (model.head, *(block.mlp.down for block in model.blocks.values())):
            for weight in layer.parameters():
                nn.init.zeros_(weight)
        return model


class FrozenStatistics(Job):
    """The batch norm is in eval mode from the start."""

    def spread(self, model: Any) -> Any:
        model.norm = nn.BatchNorm1d(LENGTH).eval()
        return model


class SparseGradients(Job):
    def optimizers(self) -> list[Any]:
        self.model.embed.sparse = True
        table, *others = self.model.parameters()
        self.both = [torch.optim.AdamW(others), torch.optim.SparseAdam([table])]
        return self.both

    def train(self, step: int) -> None:
        self.backward(step, *self.batch(step))
        for optimizer in self.both:
            optimizer.step()
            optimizer.zero_grad()


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 4), nn.ModuleList(Mlp() for _ in range(4))
        # The last two are never chosen. One of them is still called, on no tokens.
        self.router.bias.data[2:] = -100

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.router(x).softmax(-1).max(-1)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts[:3]):
            mixed[chosen == number] = expert(x[chosen == number])
        return mixed * weights[..., None]


class IdleExperts(Ddp):
    single = None

    def build(self) -> Any:
        model = super().build()
        model.blocks["1"].mlp = Experts()
        return model

    def spread(self, model: Any) -> Any:
        self.share, self.shares = self.rank, self.world
        return DistributedDataParallel(model, find_unused_parameters=True)


UNUSUAL: dict[str, type[Job]] = {
    "alternating-optimizers": Adversarial,
    "input-penalty": InputPenalty,
    "weight-penalty": WeightPenalty,
    "closure": Closure,
    "lbfgs": Lbfgs,
    "sharpness-aware": SharpnessAware,
    "clipped-by-value": ClippedByValue,
    "clipped-by-layer": ClippedByLayer,
    "float16-reduction": HalfPrecisionReduction,
    "low-rank-reduction": LowRankReduction,
    "clamped-weights": ClampedWeights,
    "averaged-weights": AverageLeftIn,
    "lookahead": Lookahead,
    "unfrozen-later": UnfrozenLater,
    "zero-rate-at-first": ZeroRateAtFirst,
    "layers-start-at-zero": LayersStartAtZero,
    "frozen-statistics": FrozenStatistics,
    "sparse-gradients": SparseGradients,
    "idle-experts": IdleExperts,
}
