"""What recording costs the job."""

from __future__ import annotations

import gc
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch
from gpt import GPT2, SMALL, gpt, trainer
from timing import AUTO_ROUNDS, ratio, recording, show

import easy_debug as ed
from easy_debug import easy_dump

ACTIVATIONS = ["output", "grad_output"]


def dumps() -> None:
    x = torch.randn(256)
    for name, value in (("turned off", "0"), ("not set, so that `.env` is looked for", None)):
        os.environ.update(ENABLE_EASY_DUMP=value) if value else os.environ.pop("ENABLE_EASY_DUMP")
        ratio(
            f"`easy_dump` with recording {name}, against `os.environ.get`",
            3,
            lambda: easy_dump(x, "x"),
            lambda: os.environ.get("ENABLE_EASY_DUMP"),
            calls=20_000,
        )
    numbers = itertools.count()
    for name, elements, calls, target in (("1 KiB", 256, 300, 0.9), ("16 MiB", 4 << 20, 4, 1)):
        x = torch.randn(elements)
        with recording("dumps") as folder:
            ratio(
                f"`easy_dump` of {name}, against `torch.save`",
                target,
                lambda: easy_dump(x, "x"),
                lambda: torch.save(x, f"dumps/{next(numbers)}.pt"),
                15,
                calls,
            )
        shutil.rmtree(folder)

    def python(*arguments: str) -> Any:
        return lambda: subprocess.run([sys.executable, *arguments], capture_output=True, check=True)

    ratio(
        "`--help`, against `import torch`",
        0.25,
        python("-m", "easy_debug", "--help"),
        python("-c", "import torch"),
        3,
    )


def _watched(
    name: str,
    target: float | None,
    size: tuple[int, ...] = SMALL,
    device: str = "cpu",
    dtype: torch.dtype = torch.float32,
    **options: Any,
) -> None:
    plain, model = (gpt(size).to(device, dtype) for _ in range(2))
    optimizer, step = trainer(model, size, device)
    is_auto = options.get("level") == "auto"
    with (
        recording("watched", strict=1, **({} if is_auto else {"keep_steps": 2})) as folder,
        ed.watch(model, optimizer, **options),
    ):
        ratio(name, target, step, trainer(plain, size, device)[1], *(AUTO_ROUNDS if is_auto else (25, 1)))
    shutil.rmtree(folder, ignore_errors=True)


def watch() -> None:
    _watched("Step at `auto`, after the first two", 1.15, level="auto")
    _watched("The same in bfloat16", None, dtype=torch.bfloat16, level="auto")
    _watched("Step with all phases, the default, at `fingerprint`", 1.45, level="fingerprint")
    _watched("The same in bfloat16", 1.45, dtype=torch.bfloat16, level="fingerprint")
    for level, target in (("stats", None), ("tensor", 2.0)):
        _watched(f"Step with all phases at `{level}`", target, level=level)
    for level, target in (("fingerprint", 1.2), ("stats", 1.25), ("tensor", 1.8)):
        name = f"Step with every module's output and gradient, at `{level}`"
        _watched(name, target, level=level, phases=ACTIVATIONS)
    _watched("Step that the filters skip", 1.03, steps=10**6)


def ops() -> None:
    from torch.utils._debug_mode import DebugMode

    step = trainer(gpt(SMALL), SMALL)[1]

    def ours() -> None:
        with ed.watch_ops():
            step()

    def statistics(tensor: torch.Tensor) -> list[float]:
        values = tensor.detach().float()
        return (
            [x.item() for x in (values.min(), values.max(), values.mean(), values.norm())]
            if values.numel()
            else []
        )

    def theirs() -> None:
        with DebugMode(), DebugMode.log_tensor_hashes(statistics):
            step()

    with recording("ops"):
        ratio("`watch_ops`, against `DebugMode` with the same statistics", 1, ours, theirs, 7)


def memory() -> None:
    size = (2, 64, 64, 2, 8)
    model, held = gpt(size), []
    optimizer, step = trainer(model, size)
    with recording("memory", keep_steps=2) as folder, ed.watch(model, optimizer):
        for steps in (100, 1000):
            for _ in range(steps):
                step()
            gc.collect()
            held.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6)
    shutil.rmtree(folder)
    show("Memory gained over 1,000 watched steps", f"{held[1] - held[0]:.1f} MB", "flat")


def size() -> None:
    from easy_debug.store.runs.read_values import stored_size

    # Fingerprints do not grow with the batch, and activations do so in proportion: one sequence stands for 8.
    shape = (*GPT2[:3], 1, 1024)
    model = gpt(shape)
    optimizer, step = trainer(model, shape)
    with recording("size") as folder, ed.watch(model, optimizer, level="fingerprint"):
        step()
    stored = {}
    for record, _ in ed.open_run(folder).select().stored():
        for leaf in (leaf for leaf in record.leaves if leaf.sketch):
            stored[leaf.sketch] = stored_size(leaf) // 2 * (8 if record.role.traits.of_call else 1)
    written = sum(path.stat().st_size for path in Path(folder).iterdir())
    note = f"{written / 1e6:.2f} MB against {sum(stored.values()) / 1e9:.1f} GB of distinct bfloat16 tensors, by their shapes"
    show(
        "Size of a fingerprinted step, GPT-2 124M, 8 × 1024",
        f"1/{sum(stored.values()) // written:,}",
        "1/1,000",
        note,
    )


def growth() -> None:
    from easy_debug.store.runs.read_values import stored_size

    def written_beside_activations(batch: int) -> int:
        shape = (*SMALL[:3], batch, SMALL[4])
        model = gpt(shape)
        optimizer, step = trainer(model, shape)
        with recording("growth") as folder, ed.watch(model, optimizer):
            step()
            step()
        leaves = [(record, leaf) for record, _ in ed.open_run(folder).select().stored() for leaf in record.leaves]
        activations = {
            (leaf.file, leaf.offset): stored_size(leaf) for record, leaf in leaves if record.role.traits.of_call
        }
        total = sum(path.stat().st_size for path in Path(folder).iterdir())
        shutil.rmtree(folder)
        return total - sum(activations.values())

    small, large = map(written_beside_activations, (2, 16))
    note = f"{large / 1e6:.1f} MB against {small / 1e6:.1f} MB in two steps"
    show("All that is written but activations, at 8 times the batch", f"{large / small:.2f}×", "1×", note)


def collectives() -> None:
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run(
        [*launcher, Path(__file__).with_name("two_ranks.py")],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        check=True,
    )


def gpu() -> None:
    for what, target, options in (
        ("`auto`", 1.03, {"level": "auto"}),
        ("`fingerprint`", 1.15, {"level": "fingerprint"}),
        ("`fingerprint`, outputs and their gradients only", 1.15, {"level": "fingerprint", "phases": ACTIVATIONS}),
    ):
        name = f"GPU step, GPT-2 124M, bfloat16, 32 × 1024, at {what}"
        if torch.cuda.is_available():
            _watched(f"{name}, on {torch.cuda.get_device_name()}", target, GPT2, "cuda", torch.bfloat16, **options)
        else:
            show(name, "not measured", f"{target}×", "no GPU")
