"""Correct ways to train the tiny GPT. Each computes what `Job` does in one process."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from tiny_gpt import LENGTH, VOCABULARY, WIDTH, TinyGpt, split_by_hand
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel

import easy_debug as ed

BATCH = 12


class Job:
    """One process. A subclass changes the layout, and `single` names the job that it must equal."""

    world = 1
    steps = 3
    single: type[Job] | None = None
    dropout = 0.0
    # That of AdamW.
    rate = 1e-3
    # False if it does on purpose what `check` suspects.
    is_plain = True

    def __init__(self, precision: str = "float32", optimizer: str = "AdamW", faulty: bool = False):
        self.precision, self.optimizer_name, self.faulty = precision, optimizer, faulty
        self.rank = dist.get_rank() if self.world > 1 and dist.is_initialized() else 0
        # Which share of the batch is this rank's, and of how many.
        self.share, self.shares = 0, 1

    def build(self) -> Any:
        return TinyGpt(self.dropout)

    def spread(self, model: Any) -> Any:
        return model

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        tokens = torch.randint(VOCABULARY, (BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(step))
        mine = tokens[self.share :: self.shares]
        return mine[:, :-1], mine[:, 1:]

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(logits.float().flatten(0, 1), targets.flatten())

    def autocast(self) -> Any:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "autocast")

    def backward(self, step: int, tokens: Tensor, targets: Tensor) -> None:
        with self.autocast():
            logits = self.model(tokens)
        self.loss(logits, targets).backward()

    def update(self, step: int) -> None:
        self.optimizer.step()

    def clear(self) -> None:
        self.optimizer.zero_grad()

    def train(self, step: int) -> None:
        self.backward(step, *self.batch(step))
        self.update(step)
        self.clear()

    def models(self) -> Any:
        return self.model

    def optimizers(self) -> list[Any]:
        rate = self.rate if self.optimizer_name == "AdamW" else 0.1
        return [getattr(torch.optim, self.optimizer_name)(self.model.parameters(), lr=rate)]

    def reference(self) -> tuple[Any, list[Any]]:
        """Return the models and optimizers of one process, with other weights than the job drew."""
        torch.manual_seed(1)
        self.model = self.build() if self.world > 1 else self.spread(self.build())
        return self.models(), self.optimizers()

    def run(self) -> None:
        torch.manual_seed(0)
        self.model = self.spread(
            self.build().to(torch.bfloat16 if self.precision == "bfloat16" else torch.float32)
        )
        optimizers = self.optimizers()
        self.optimizer = optimizers[0]
        with ed.watch(self.models(), optimizers), ed.watch_collectives():
            for step in range(self.steps):
                self.train(step)


class Ddp(Job):
    world, single = 2, Job

    def spread(self, model: Any) -> Any:
        self.share, self.shares = self.rank, self.world
        return DistributedDataParallel(model)


class Accumulation(Ddp):
    no_sync = False

    def backward(self, step: int, tokens: Tensor, targets: Tensor) -> None:
        for micro, (x, y) in enumerate(zip(tokens.chunk(3), targets.chunk(3))):
            with self.model.no_sync() if self.no_sync and micro < 2 else contextlib.nullcontext():
                with self.autocast():
                    logits = self.model(x)
                (self.loss(logits, y) / 3).backward()


class NoSync(Accumulation):
    no_sync = True


class Checkpointing(Ddp):
    reentrant = False

    def spread(self, model: Any) -> Any:
        model.reentrant = self.reentrant
        return super().spread(model)


class ReentrantCheckpointing(Checkpointing):
    reentrant = True


def shard_fully(model: Any, mesh: Any) -> Any:
    from torch.distributed.fsdp import fully_shard

    for part in (*model.blocks.values(), model):
        fully_shard(part, mesh=mesh)
    return model


class Fsdp2(Job):
    world, single = 2, Job

    def spread(self, model: Any) -> Any:
        self.share, self.shares = self.rank, self.world
        return shard_fully(model, init_device_mesh("cpu", (self.world,)))


class UnevenFsdp2(Fsdp2):
    """Neither the 67 rows of the embedding nor the 11 of the batch divide by 3."""

    world = 3

    class single(Job):
        def batch(self, step: int) -> tuple[Tensor, Tensor]:
            tokens, targets = super().batch(step)
            return tokens[:-1], targets[:-1]

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        tokens, targets = self.single().batch(step)
        return tokens[self.rank :: self.world], targets[self.rank :: self.world]

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return super().loss(logits, targets) * len(targets) * self.world / (BATCH - 1)


def split_as_dtensors(model: Any, mesh: Any, sequence: bool = False) -> Any:
    between = Shard(1) if sequence else Replicate()
    plan: dict[str, Any] = {}
    for name in (f"blocks.{number}" for number in model.blocks):
        plan |= {
            f"{name}.{part}": tp.ColwiseParallel()
            for part in ("attention.q", "attention.k", "attention.v", "mlp.up")
        }
        plan |= {
            f"{name}.{part}": tp.RowwiseParallel(output_layouts=between) for part in ("attention.out", "mlp.down")
        }
        plan |= {f"{name}.{part}": tp.SequenceParallel() for part in ("norm1", "norm2") if sequence}
    if sequence:
        plan |= {"norm": tp.SequenceParallel(), "head": tp.ColwiseParallel(output_layouts=Replicate())}
        model.cut = lambda x: DTensor.from_local(x, mesh, [Replicate()]).redistribute(mesh, [between]).to_local()
    return tp.parallelize_module(model, mesh, plan)


class TensorParallel(Job):
    world, single = 2, Job
    sequence = False

    def spread(self, model: Any) -> Any:
        return split_as_dtensors(model, init_device_mesh("cpu", (self.world,)), self.sequence)


class SequenceParallel(TensorParallel):
    sequence = True


class Fsdp2AndTensorParallel(Job):
    world, single = 4, Job

    def spread(self, model: Any) -> Any:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
        self.share, self.shares = self.rank // 2, 2
        return shard_fully(split_as_dtensors(model, mesh["tensor"]), mesh["data"])


class ByHand(Job):
    """Tensor parallelism on plain tensors, in the style of Megatron-LM."""

    world, single = 2, Job

    def spread(self, model: Any) -> Any:
        split_by_hand(model)
        return model


class Pipeline(Job):
    world, single = 2, Job

    def spread(self, model: Any) -> Any:
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B

        del model.blocks[str(1 - self.rank)]
        if self.rank == 0:
            model.norm = model.head = None
        else:
            model.embed = None
        stage = PipelineStage(model, self.rank, self.world, torch.device("cpu"))
        self.schedule = Schedule1F1B(stage, 4, self.loss)
        # Only the forward pass runs under autocast.
        model.forward = self.autocast()(model.forward)
        return model

    def backward(self, step: int, tokens: Tensor, targets: Tensor) -> None:
        self.schedule.step(tokens) if self.rank == 0 else self.schedule.step(target=targets)


class TiedSingle(Job):
    def build(self) -> Any:
        model = super().build()
        model.head.weight = model.embed.weight
        return model


class Tied(TiedSingle, Ddp):
    single = TiedSingle


class FrozenSingle(Job):
    def build(self) -> Any:
        model = super().build()
        model.blocks["0"].mlp.requires_grad_(False)
        model.unused = nn.Linear(WIDTH, WIDTH)
        return model


class FrozenAndUnused(FrozenSingle):
    world, single = 2, FrozenSingle

    def spread(self, model: Any) -> Any:
        self.share, self.shares = self.rank, self.world
        return DistributedDataParallel(model, find_unused_parameters=True)


class BatchNorm(Ddp):
    single = None

    def build(self) -> Any:
        model = super().build()
        model.norm = nn.BatchNorm1d(LENGTH)
        return model


class Dropout(Ddp):
    single, dropout = None, 0.1

    def spread(self, model: Any) -> Any:
        torch.manual_seed(100 + self.rank)
        return super().spread(model)


class SkippedStep(Ddp):
    """The first loss scale is too large for float16, so the scaler skips that step."""

    single = None

    def spread(self, model: Any) -> Any:
        self.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-20)
        return super().spread(model.float())

    def backward(self, step: int, tokens: Tensor, targets: Tensor) -> None:
        with torch.autocast("cpu", torch.float16):
            logits = self.model(tokens)
        self.scaler.scale(self.loss(logits, targets)).backward()

    def update(self, step: int) -> None:
        self.scaler.step(self.optimizer)
        self.scaler.update()


CORRECT: dict[str, type[Job]] = {
    "ddp": Ddp,
    "accumulation": Accumulation,
    "no-sync": NoSync,
    "checkpointing": Checkpointing,
    "reentrant-checkpointing": ReentrantCheckpointing,
    "fsdp2": Fsdp2,
    "uneven-fsdp2": UnevenFsdp2,
    "tensor-parallel": TensorParallel,
    "sequence-parallel": SequenceParallel,
    "fsdp2-and-tensor-parallel": Fsdp2AndTensorParallel,
    "tensor-parallel-by-hand": ByHand,
    "pipeline": Pipeline,
    "tied-weights": Tied,
    "frozen-and-unused": FrozenAndUnused,
    "batch-norm": BatchNorm,
    "dropout": Dropout,
    "skipped-step": SkippedStep,
}
