"""The model that the benchmarks train."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

# Layers, width, vocabulary, batch and length.
SMALL = (4, 256, 1024, 4, 128)
GPT2 = (12, 768, 50304, 32, 1024)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.act, self.down = (
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, 64)).transpose(1, 2) for part in self.qkv(self.norm1(x)).chunk(3, -1))
        x = x + self.out(
            nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.down(self.act(self.up(self.norm2(x))))


def gpt(size: tuple[int, ...]) -> nn.Module:
    layers, width, vocabulary = size[:3]
    blocks = [Block(width) for _ in range(layers)]
    model = nn.Sequential(
        nn.Embedding(vocabulary, width), *blocks, nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
    )
    if size[:3] == GPT2[:3]:
        model[0].weight = model[-1].weight
    return model


def trainer(model: Any, size: tuple[int, ...], device: str = "cpu") -> tuple[Any, Callable[[], None]]:
    """Return an optimizer, and a function that trains one step."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step() -> None:
        tokens = torch.randint(size[2], size[3:], device=device)
        nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1).flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        if device == "cuda":
            torch.cuda.synchronize()

    return optimizer, step
