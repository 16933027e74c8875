"""A small language model that takes its texts padded, packed or from a cache, and ways to batch them."""

import torch
import torch.nn.functional as F
from recording import needs_torch, recording
from torch import nn

import easy_debug as ed

VOCABULARY, WIDTH, IGNORED = 40, 16, -100


def some_texts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


def padded(texts, left=False, spare=0):
    length = max(map(len, texts)) + spare

    def rows(values, filler):
        return torch.tensor(
            [[filler] * (length - len(v)) + v if left else v + [filler] * (length - len(v)) for v in values]
        )

    positions = rows([list(range(len(text))) for text in texts], 0)
    return {"ids": rows(texts, 0), "mask": rows([[1] * len(text) for text in texts], 0), "positions": positions}


def packed(texts):
    positions = torch.cat([torch.arange(len(text)) for text in texts])
    return {"ids": torch.tensor([[token for text in texts for token in text]]), "positions": positions[None]}


def labelled(batch):
    is_first = batch["positions"] == 0
    return batch | {"labels": batch["ids"].masked_fill(is_first, IGNORED)}


class Rotary(nn.Module):
    def forward(self, positions):
        return (
            torch.polar(torch.ones(()), positions[..., None] * torch.linspace(0.1, 1, WIDTH // 2))
            .contiguous()
            .view(torch.float32)
        )


def _turned(x, table):
    cos, sin, a, b = table[..., ::2], table[..., 1::2], x[..., ::2], x[..., 1::2]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.kept = 1.0

    def forward(self, x, table, allowed, cache):
        q, k, v = self.qkv(x).chunk(3, -1)
        q, k = _turned(q, table), _turned(k, table)
        if cache is not None:
            if self in cache.held:
                k, v = (torch.cat([self.kept * old, new], 1) for old, new in zip(cache.held[self], (k, v)))
            cache.held[self] = k, v
        allowed = allowed if allowed.dtype == torch.bool else allowed.to(x.dtype)
        return self.out(F.scaled_dot_product_attention(q[:, None], k[:, None], v[:, None], allowed)[:, 0])


class Cache:
    def __init__(self):
        self.held = {}


class Block(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.norm, self.attention, self.mlp = nn.LayerNorm(WIDTH), Attention(), mlp()

    def forward(self, x, *rest):
        x = x + self.attention(self.norm(x), *rest)
        return x + self.mlp(x)


def dense():
    return nn.Sequential(nn.Linear(WIDTH, 24), nn.Tanh(), nn.Linear(24, WIDTH))


class Model(nn.Module):
    def __init__(self, mlp=dense, layers=2, additive=False, leaks=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.rotary = nn.Embedding(VOCABULARY, WIDTH), Rotary()
        self.blocks = nn.ModuleList(Block(mlp) for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.additive, self.leaks = additive, leaks

    def _allowed(self, ids, mask, positions, cache):
        past = next(iter(cache.held.values()))[0].shape[1] if cache and cache.held else 0
        columns = torch.arange(past + ids.shape[1])
        allowed = (columns[past:, None] >= columns).expand(len(ids), -1, -1)
        if mask is not None:
            allowed = allowed & mask.bool()[:, None]
        elif cache is None and not self.leaks:
            documents = (positions == 0).cumsum(1)
            allowed = allowed & (documents[:, :, None] == documents[:, None])
        if not (self.additive or allowed.any(-1).all()):
            needs_torch("2.5")  # Before it, attention gives NaN for a row that may look at nothing.
        return torch.where(allowed, 0.0, -1e9)[:, None] if self.additive else allowed[:, None]

    def forward(self, ids, mask=None, positions=None, labels=None, cache=None):
        positions = torch.arange(ids.shape[1])[None] if positions is None else positions
        x, table, allowed = self.embed(ids), self.rotary(positions), self._allowed(ids, mask, positions, cache)
        for block in self.blocks:
            x = block(x, table, allowed, cache)
        logits = self.head(x)
        if labels is None:
            return {"logits": logits}
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten(), reduction="sum")
        return {"logits": logits, "loss": loss / 10}


def trained(name, batches, model=None, steps=1, **settings):
    """Each batch is a micro-batch of each step."""
    model = model or Model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recording(name, **settings) as folder, ed.watch(model, optimizer):
        for _ in range(steps):
            for batch in batches:
                model(**batch)["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    return folder


def inferred(name, use, model=None, **settings):
    """`use` is a list of batches, or a function that calls the model."""
    model = model or Model()
    with recording(name, **settings) as folder, ed.watch(model), torch.no_grad():
        use(model) if callable(use) else [model(**batch) for batch in use]
    return folder


def token(report):
    assert report.first is not None, str(report)
    return report.first.sequence, report.first.position


def named(report):
    assert report.first is not None, str(report)
    return report.first.phase, report.first.name, report.first.leaf
