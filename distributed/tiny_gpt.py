"""A GPT small enough to train in milliseconds, and tensor parallelism for it on plain tensors."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HEAD, LENGTH = 67, 48, 8, 12


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        weights = (q @ k.transpose(-1, -2) / HEAD**0.5 + mask).softmax(-1)
        return self.out((weights.to(v.dtype) @ v).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.act, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.act(self.up(x)))


class Block(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.norm1, self.attention, self.norm2, self.mlp = (
            nn.LayerNorm(WIDTH),
            Attention(),
            nn.LayerNorm(WIDTH),
            Mlp(),
        )
        self.dropout = dropout

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x), mask)
        return x + functional.dropout(self.mlp(self.norm2(x)), self.dropout)


class TinyGpt(nn.Module):
    """A pipeline stage is this model with the other stages' parts taken out."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.embed: Any = nn.Embedding(VOCABULARY, WIDTH)
        nn.init.normal_(self.embed.weight, std=0.2)
        self.blocks = nn.ModuleDict({str(number): Block(dropout) for number in range(2)})
        self.norm: Any = nn.LayerNorm(WIDTH)
        self.head: Any = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.register_buffer("mask", torch.full((LENGTH, LENGTH), -torch.inf).triu(1))
        self.register_buffer(
            "positions", 0.2 * torch.arange(LENGTH * WIDTH).view(LENGTH, WIDTH).sin(), persistent=False
        )
        self.reentrant: bool | None = None
        # Sequence parallelism cuts the sequence after the embedding.
        self.cut = lambda x: x

    def forward(self, x: Tensor) -> Tensor:
        if self.embed is not None:
            x = self.cut(self.embed(x) + self.positions)
        for block in self.blocks.values():
            x = (
                block(x, self.mask)
                if self.reentrant is None
                else checkpoint(block, x, self.mask, use_reentrant=self.reentrant)
            )
        return x if self.head is None else self.head(self.norm(x))


def summed(x: Tensor) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x)
    return x


def own_part(x: Tensor, dim: int = 1) -> Tensor:
    return x.chunk(dist.get_world_size(), dim)[dist.get_rank()].contiguous()


def gathered(x: Tensor) -> Tensor:
    parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, x.contiguous())
    return torch.cat(parts, 1)


class Exchange(torch.autograd.Function):
    """One collective on the way forward, and its counterpart on the way back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.going_back = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
        return ctx.going_back(gradient), None, None


def scattered_sum(x: Tensor) -> Tensor:
    return own_part(summed(x))


class ColumnParallel(nn.Module):
    def __init__(self, whole: nn.Linear, sequence: bool) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(own_part(p.detach(), 0).clone()) for p in (whole.weight, whole.bias)
        )
        self.ways = (gathered, scattered_sum) if sequence else (torch.clone, summed)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(Exchange.apply(x, *self.ways), self.weight, self.bias)


class RowParallel(nn.Module):
    def __init__(self, whole: nn.Linear, sequence: bool) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(own_part(whole.weight.detach()).clone()), whole.bias
        self.ways = (scattered_sum, gathered) if sequence else (summed, torch.clone)
        self.bias_first = False

    def forward(self, x: Tensor) -> Tensor:
        if self.bias_first:
            return Exchange.apply(functional.linear(x, self.weight, self.bias), *self.ways)
        return Exchange.apply(functional.linear(x, self.weight), *self.ways) + self.bias.to(x.dtype)


def split_by_hand(model: TinyGpt, sequence: bool = False) -> None:
    for block in model.blocks.values():
        for owner, columns, row in ((block.attention, ("q", "k", "v"), "out"), (block.mlp, ("up",), "down")):
            for name in columns:
                setattr(owner, name, ColumnParallel(getattr(owner, name), sequence))
            setattr(owner, row, RowParallel(getattr(owner, row), sequence))
    if sequence:
        model.cut = lambda x: Exchange.apply(x, own_part, gathered)
        model.head.register_forward_pre_hook(lambda _, args: Exchange.apply(args[0], gathered, own_part))
