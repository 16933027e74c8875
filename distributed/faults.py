"""Kinds of bug from public reports. Each is a job with one switch, `faulty`, and gives `watch` no hint."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from jobs import BATCH, ByHand, Ddp, Dropout, Fsdp2, Job, Pipeline, TiedSingle
from tiny_gpt import LENGTH, VOCABULARY, split_by_hand, summed
from torch import Tensor
from torch.utils.data import DistributedSampler


class SkippedClipping(ByHand):
    """From step 1 on, only tensor-parallel rank 0 clips the gradients of the norms."""

    single = None

    def update(self, step: int) -> None:
        for name, parameter in self.model.named_parameters():
            if step and not (self.faulty and self.rank and "norm" in name):
                parameter.grad.clamp_(-1e-3, 1e-3)
        super().update(step)


class UnsummedNorms(ByHand):
    """Under sequence parallelism each rank's norms see a part of the sequence, and their gradients are not summed."""

    def spread(self, model: Any) -> Any:
        split_by_hand(model, sequence=True)
        return model

    def update(self, step: int) -> None:
        for name, parameter in self.model.named_parameters():
            if name.endswith(("out.bias", "down.bias")) or ("norm" in name and not self.faulty):
                dist.all_reduce(parameter.grad)
        super().update(step)


class LateSyncFlag(Ddp):
    """DDP reads its flag in the forward pass, and the job sets it after."""

    def backward(self, step: int, tokens: Tensor, targets: Tensor) -> None:
        for micro, (x, y) in enumerate(zip(tokens.chunk(2), targets.chunk(2))):
            if not self.faulty:
                self.model.require_backward_grad_sync = micro == 1
            loss = self.loss(self.model(x), y) / 2
            self.model.require_backward_grad_sync = micro == 1
            loss.backward()


class SwappedBuffers(Ddp):
    """Rank 2 registers two buffers in the other order, and DDP broadcasts them by position."""

    world, single = 3, None

    def build(self) -> Any:
        model = super().build()
        buffers = [("cos", torch.arange(8.0).cos()), ("sin", torch.arange(8.0).sin())]
        for name, buffer in buffers[::-1] if self.faulty and self.rank == 2 else buffers:
            model.register_buffer(name, buffer)
        return model


class EmptyBuffer(Fsdp2):
    """After to_empty(), the state dict does not fill a non-persistent buffer."""

    def build(self) -> Any:
        self.saved = super().build()
        model = super().build().to_empty(device="cpu")
        model.load_state_dict(self.saved.state_dict())
        # New memory may hold anything, even the right values, so the fault is made repeatable.
        model.positions.zero_()
        if not self.faulty:
            model.positions.copy_(self.saved.positions)
        return model


class ScrambledBroadcast(Job):
    """Rank 0 holds a weight transposed in memory, and gloo sends the memory."""

    world, single = 2, Job

    def spread(self, model: Any) -> Any:
        self.share, self.shares = self.rank, self.world
        weight = model.blocks["1"].mlp.up.weight
        if self.faulty and self.rank == 0:
            weight.data = weight.data.t().contiguous().t()
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)
        weight.data = weight.data.contiguous()
        return model

    def update(self, step: int) -> None:
        for parameter in self.model.parameters():
            parameter.grad = summed(parameter.grad) / self.world
        super().update(step)


class MixedMetrics(Ddp):
    """At step 1, rank 1 logs another metric than the others, and the two are averaged together."""

    world = 3

    def update(self, step: int) -> None:
        if self.faulty and (step, self.rank) == (1, 1):
            summed(torch.tensor(float(BATCH)))  # samples
        else:
            summed(self.model.module.head.weight.grad.norm())  # gradient norm
        super().update(step)


class LocalNormClipping(Fsdp2):
    """Each rank clips by the norm of its own shards. Clipping starts at step 1."""

    class single(Job):
        def update(self, step: int) -> None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 0.1 if step else 1e9)
            super().update(step)

    def update(self, step: int) -> None:
        shards = [parameter.grad.to_local() for parameter in self.model.parameters()]
        squares = sum(shard.float().square().sum() for shard in shards)
        norm = (squares if self.faulty else summed(squares)).sqrt()
        for shard in shards if step else ():
            shard.mul_((0.1 / (norm + 1e-6)).clamp(max=1))
        super().update(step)


class UntiedStages(TiedSingle, Pipeline):
    """The first and last stage each hold the tied embedding, and do not add up its gradients."""

    single = TiedSingle

    def update(self, step: int) -> None:
        if not self.faulty:
            dist.all_reduce((self.model.embed or self.model.head).weight.grad)
        super().update(step)


class SameDropout(Dropout):
    """All ranks keep the seed that made their weights equal."""

    def spread(self, model: Any) -> Any:
        return Ddp.spread(self, model) if self.faulty else super().spread(model)


class SameData(Ddp):
    """The dataset is not split among the ranks."""

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        self.share = 0 if self.faulty else self.rank
        return super().batch(step)


class Epochs(Dropout):
    """Two steps an epoch, in the order of a DistributedSampler."""

    steps = 6

    def epoch(self, step: int) -> int:
        return step // 2

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        data = torch.randint(VOCABULARY, (2 * BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(0))
        sampler: Any = DistributedSampler(data)  # type: ignore[arg-type]
        sampler.set_epoch(self.epoch(step))
        mine = data[list(sampler)].chunk(2)[step % 2]
        return mine[:, :-1], mine[:, 1:]


class NoSetEpoch(Epochs):
    """set_epoch is never called."""

    single = Epochs

    def epoch(self, step: int) -> int:
        return 0 if self.faulty else super().epoch(step)


class PaddedSingle(Job):
    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        tokens, targets = super().batch(step)
        padded = torch.arange(BATCH)[self.share :: self.shares, None] % 2 * torch.arange(LENGTH) > 3
        return tokens, targets.masked_fill(padded, -100)


class MeanOfMeans(PaddedSingle, Ddp):
    """Each rank averages over its own tokens, and one has three times as many."""

    single = PaddedSingle

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        tokens = (targets != -100).sum()
        return super().loss(logits, targets) * (1 if self.faulty else self.world * tokens / summed(tokens))


class BiasAddedTwice(ByHand):
    """A row-parallel layer adds its bias before the all-reduce."""

    def spread(self, model: Any) -> Any:
        super().spread(model).blocks["1"].mlp.down.bias_first = self.faulty
        return model


class Resumed(Epochs):
    """At step 2 the job goes on from a checkpoint."""

    single = Epochs

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        if step == 2:
            states: list[Any] = [None] * self.world
            dist.all_gather_object(states, torch.get_rng_state())
            self.resume({"generators": states, "epoch": 1})
        return super().batch(step)

    def resume(self, checkpoint: dict[str, Any]) -> None:
        torch.set_rng_state(checkpoint["generators"][self.rank])
        self.first_epoch = checkpoint["epoch"]

    def epoch(self, step: int) -> int:
        return 0 if step < 2 else self.first_epoch + (step - 2) // 2


class OneGenerator(Resumed):
    """Every rank restores rank 0's generator."""

    def resume(self, checkpoint: dict[str, Any]) -> None:
        super().resume(
            checkpoint | ({"generators": checkpoint["generators"][:1] * self.world} if self.faulty else {})
        )


class EpochReset(Resumed):
    """The sampler starts again from epoch 0."""

    def resume(self, checkpoint: dict[str, Any]) -> None:
        super().resume(checkpoint | ({"epoch": 0} if self.faulty else {}))


class EpochSkipped(Resumed):
    """The job takes the checkpoint's epoch for finished, and it has not begun."""

    def resume(self, checkpoint: dict[str, Any]) -> None:
        super().resume(checkpoint | {"epoch": checkpoint["epoch"] + self.faulty})


class Fault(NamedTuple):
    """`phase`, `name` and `step` are what the first finding must say. With the phase "warning", a warning must."""

    job: type[Job]
    alone: bool
    phase: str
    name: str
    step: int
    precision: str = "float32"
    # Whether they are those of a suspicion instead.
    is_suspicion: bool = False


FAULTS = {
    "skipped-clipping": Fault(SkippedClipping, True, "grad", "blocks.0.norm1.weight", 1),
    "unsummed-norms": Fault(UnsummedNorms, True, "grad", "blocks.0.norm1.weight", 0),
    "late-sync-flag": Fault(LateSyncFlag, True, "grad", "embed.weight", 0),
    "swapped-buffers": Fault(SwappedBuffers, True, "buffer", "cos", 0),
    "empty-buffer": Fault(EmptyBuffer, False, "buffer", "positions", 0),
    "scrambled-broadcast": Fault(ScrambledBroadcast, True, "param", "blocks.1.mlp.up.weight", 0),
    "mixed-metrics": Fault(MixedMetrics, True, "collective", "all_reduce", 1),
    "local-norm-clipping": Fault(LocalNormClipping, False, "grad", "embed.weight", 1),
    "untied-stages": Fault(UntiedStages, False, "grad", "embed.weight", 0),
    "same-dropout": Fault(SameDropout, True, "warning", "generator state", 0),
    "same-data": Fault(SameData, True, "input", "", 0),
    "no-set-epoch": Fault(NoSetEpoch, False, "input", "", 2),
    "mean-of-means": Fault(MeanOfMeans, False, "loss", "loss", 0),
    "bias-added-twice": Fault(BiasAddedTwice, False, "output", "blocks.1.mlp.down", 0, "bfloat16"),
    "one-generator": Fault(OneGenerator, False, "rng", "rng", 2),
    "epoch-reset": Fault(EpochReset, False, "input", "", 2),
    "epoch-skipped": Fault(EpochSkipped, False, "input", "", 2),
}
