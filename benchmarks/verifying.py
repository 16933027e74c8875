"""What `verify` costs. As a script, it is the job and its reference."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

import torch
from gpt import SMALL, gpt, trainer
from timing import ratio, recording, show

import easy_debug as ed

# Layers, width, vocabulary, batch and length.
MEDIUM = (6, 768, 16384, 4, 256)
STEPS = 2


def _read_all(folder: str) -> None:
    for path in Path(folder).glob("*.bin"):
        with open(path, "rb", buffering=0) as file:
            while file.read(1 << 24):
                pass


def _speed(name: str, size: tuple[int, ...], dtype: torch.dtype, rounds: int) -> None:
    model = gpt(size)
    optimizer, step = trainer(model, size)
    with recording(f"{size[1]}_{dtype.itemsize}") as folder, ed.watch(model, optimizer):
        for _ in range(STEPS):
            step()
    reference, plain = gpt(size), trainer(gpt(size).to(dtype), size)[1]

    def allowed() -> None:
        for _ in range(3 * STEPS):
            plain()
        _read_all(folder)

    def verify() -> None:
        ed.verify(folder, reference, trainer(reference, size)[0], dtype=dtype).assert_ok()

    work = (
        f"`verify` of {name} in {str(dtype).removeprefix('torch.')}, against 3 plain steps and reading the bytes"
    )
    ratio(work, 1, verify, allowed, rounds)


def _peak_megabytes(*arguments: str) -> float:
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return usage.ru_maxrss / 1000


def verifying() -> None:
    _peak_megabytes("-m", "easy_debug", "run", "--no-check", __file__, "float32")
    gigabytes = sum(path.stat().st_size for path in Path("logs").rglob("*.bin")) / 1e9
    for dtype in ("float64", "float32"):
        ours = _peak_megabytes("-m", "easy_debug", "verify", "--dtype", dtype, "logs/default", __file__, "float32")
        own = _peak_megabytes(__file__, dtype)
        detail = f"{ours:,.0f} MB against {own:,.0f} MB, for a run of {gigabytes:.1f} GB"
        show(
            f"Peak memory of `verify` in {dtype}, above the reference's own",
            f"{ours - own:,.0f} MB",
            "500 MB",
            detail,
        )
    for dtype in (torch.float64, torch.float32):
        _speed("the small GPT", SMALL, dtype, 5)
        _speed("a GPT of 68M weights", MEDIUM, dtype, 1)


if __name__ == "__main__":
    train = trainer(gpt(MEDIUM).to(getattr(torch, sys.argv[1])), MEDIUM)[1]
    for _ in range(STEPS):
        train()
