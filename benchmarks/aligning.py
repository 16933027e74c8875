"""What pairing tokens, and pairing weights by their values, cost."""

from __future__ import annotations

import contextlib
import io
from unittest import mock

import torch
from safetensors.torch import save_file
from timing import ratio, recording, show
from torch import nn

import easy_debug as ed
from easy_debug.cli.main import main
from easy_debug.tensors.dense import Dense

WIDTH, LENGTH = 512, 256


class Layers(nn.Module):
    """Each token is computed by itself, so any arrangement gives the same values."""

    def __init__(self, scale: float):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.scale = nn.Embedding(1000, WIDTH), scale
        self.norms = nn.Sequential(*(nn.LayerNorm(WIDTH) for _ in range(8)))

    def forward(self, ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.norms(self.embed(ids) * self.scale)


def _run(name: str, texts: torch.Tensor, rows: int, scale: float = 1.0) -> str:
    """With fewer rows than texts, these are packed."""
    model, positions = Layers(scale), torch.arange(LENGTH).repeat(len(texts))
    with recording(name), ed.watch(model), torch.no_grad():
        model(texts.reshape(rows, -1), positions.view(rows, -1))
    return name


def _runs(count: int) -> tuple[str, str, str]:
    texts, off = torch.randint(1000, (count, LENGTH)), 1 + 2e-7
    shuffled = texts[torch.randperm(count)]
    return (
        _run(f"packed{count}", shuffled, 1, off),
        _run(f"rows{count}", texts, count, off),
        _run(f"baseline{count}", texts, count),
    )


def tokens() -> None:
    (packed, rows, baseline), (more, _, its_baseline) = _runs(16), _runs(160)

    def by_token() -> None:
        ed.compare_runs(packed, baseline).assert_ok()

    ratio(
        "Compare 4,096 tokens, packed and shuffled, against the same bytes in one layout",
        2,
        by_token,
        lambda: ed.compare_runs(rows, baseline).assert_ok(),
    )
    ratio("Ten times the tokens", 12, lambda: ed.compare_runs(more, its_baseline).assert_ok(), by_token, 3)


def _compare(*arguments: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(["compare", *arguments]) == 0


def _files(count: int) -> tuple[str, str, str]:
    """The port splits each matrix in two, and transposes the halves."""
    whole = {f"h.{number}.weight": torch.randn(256, 256) for number in range(count // 2)}
    halves = {
        f"{key}.{at}": half.T.contiguous()
        for key, value in whole.items()
        for at, half in enumerate(value.chunk(2))
    }
    names = [f"{kind}{count}.safetensors" for kind in ("port", "original", "copy")]
    for name, tensors in zip(names, (halves, whole, whole)):
        save_file(tensors, name)
    return names[0], names[1], names[2]


def by_value() -> None:
    (few, their_original, _), (port, original, copy) = _files(100), _files(1000)
    read, elements = Dense.read, []
    with mock.patch.object(
        Dense, "read", lambda dense, box: elements.append((block := read(dense, box)).size) or block
    ):
        _compare(port, original, "--by-value")
    show(
        "`--by-value` on 1,000 tensors: passes over each side",
        f"{sum(elements) / (2 * 500 * 256**2):.2f}",
        "bounded",
    )
    ratio(
        "The same, against a comparison by names",
        None,
        lambda: _compare(port, original, "--by-value"),
        lambda: _compare(copy, original),
        3,
    )
    ratio(
        "Ten times the tensors",
        12,
        lambda: _compare(port, original, "--by-value"),
        lambda: _compare(few, their_original, "--by-value"),
        3,
    )
