"""What comparing and merging cost."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import torch
from timing import peak_megabytes, ratio, recording, show

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.capture.summaries.cpu import summarise
from easy_debug.schema.file_names import rank_folder
from easy_debug.schema.header import Header
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.writer import Writer
from easy_debug.store.transfer.merge import merge
from easy_debug.tensors.dense import Dense

MIB = 1 << 18


def _run(name: str, count: int, elements: int, scale: float = 1.0, world: int = 1, dim: int | None = None) -> str:
    for rank in range(world):
        with recording(name, rank, world):
            torch.manual_seed(0)
            for number in range(count):
                x = torch.randn(elements // 256, 256) * scale
                easy_dump(x if dim is None else x.chunk(world, dim)[rank], f"x{number % 50}", number // 50)
    return name


def _by_hand(source: str, baseline: str) -> None:
    paths = [
        sorted(Path(run).glob("*.pt"), key=lambda path: path.name.rpartition("_uuid")[0])
        for run in (source, baseline)
    ]
    for a, b in zip(*paths):
        torch.testing.assert_close(torch.load(a), torch.load(b))


def compare() -> None:
    baseline, loop = _run("baseline", 500, MIB), "against a `torch.load` and `assert_close` loop"
    for name, scale, target in (("all slightly different", 1 + 2e-7, 0.5), ("identical", 1.0, 0.1)):
        source = _run(name, 500, MIB, scale)
        ratio(
            f"Compare 500 × 1 MiB, {name}, {loop}",
            target,
            lambda: ed.compare_runs(source, baseline).assert_ok(),
            lambda: _by_hand(source, baseline),
            5,
        )
    sharded = _run("sharded", 500, MIB, 1 + 2e-7, world=2, dim=1)
    ratio(
        "Compare across layouts, against the same bytes in one layout",
        2,
        lambda: ed.compare_runs(sharded, baseline).assert_ok(),
        lambda: ed.compare_runs("all slightly different", baseline),
        5,
    )


def merges() -> None:
    def clear() -> None:
        for folder in ("merged", "copied"):
            shutil.rmtree(folder, ignore_errors=True)

    source = _run("host", 250, MIB, world=2)
    ratio(
        "Merge 500 × 1 MiB, against `cp -r`",
        1.5,
        lambda: merge([source], "merged"),
        lambda: subprocess.run(["cp", "-r", source, "copied"], check=True),
        7,
        between=clear,
    )
    ratio(
        "The same merge again, against the first",
        0.2,
        lambda: merge([source], "merged"),
        lambda: merge([source], "copied"),
        5,
        between=lambda: shutil.rmtree("copied"),
    )
    few, many = _run("few", 1000, 256), _run("many", 10_000, 256)
    ratio(
        "Merge ten times the records",
        12,
        lambda: merge([many], "merged"),
        lambda: merge([few], "copied"),
        3,
        between=clear,
    )


def big_files() -> None:
    from safetensors.torch import save_file

    x = torch.empty(1 << 29).normal_()
    for suffix, save in (
        (".pt", torch.save),
        (".npy", lambda x, path: np.save(path, x.numpy())),
        (".safetensors", lambda x, path: save_file({"x": x}, path)),
    ):
        for name in "ab":
            x[12345] += 1
            save(x, name + suffix)
        peaks = [peak_megabytes("view", f"a{suffix}"), peak_megabytes("compare", f"a{suffix}", f"b{suffix}")]
        show(
            f"Peak memory to view and to compare one tensor of 2 GiB, `{suffix}`",
            f"{peaks[0]:.0f} and {peaks[1]:.0f} MB",
            "300 MB",
        )
        for name in "ab":
            os.remove(name + suffix)
    x = x[: 1 << 28].view(-1, 4096)
    for name, world in (("whole", 1), ("halves", 2)):
        for rank in range(world):
            with recording(name, rank, world):
                easy_dump(x.chunk(world, 1)[rank], "x")
    show(
        "Peak memory to compare 1 GiB in two shards with the whole",
        f"{peak_megabytes('compare', 'halves', 'whole'):.0f} MB",
        "300 MB",
    )


def _ranks(name: str, world: int, steps: int) -> str:
    """Write 100 fingerprints a step on each rank, through the writer."""
    values = np.random.default_rng(0).standard_normal((steps, 100, 8, 8), np.float32)
    leaves = [
        [summarise("", Dense(value, is_tensor=True), Level.FINGERPRINT) for value in step] for step in values
    ]
    fields = {"role": Role.DUMP, "function": "train", "source": "train.py:88", "level": Level.FINGERPRINT}
    for rank in range(world):
        writer = Writer(f"{name}/{rank_folder(rank)}", Header(run_id=name, rank=rank, world_size=world))
        for step, of_step in enumerate(leaves):
            for number, leaf in enumerate(of_step):
                writer.record(Record(step=step, name=f"layers.{number}.weight", leaves=[leaf], **fields))
        writer.close()
    return name


def _sharded(name: str, modules: int) -> str:
    """Write one step of two ranks that each hold a shard of every module, with biases that start at zero."""
    for rank in range(2):
        writer = Writer(f"{name}/{rank_folder(rank)}", Header(run_id=name, rank=rank, world_size=2))
        draw = np.random.default_rng(rank).standard_normal
        for role in (Role.PARAM, Role.GRAD):
            for number in range(modules):
                bias = np.zeros(2) if role is Role.PARAM else draw(2)
                for key, value in (("weight", draw((2, 2))), ("bias", bias)):
                    leaves = [summarise("", Dense(value, is_tensor=True), Level.STATS)]
                    writer.record(
                        Record(step=0, role=role, name=f"{number}.{key}", level=Level.STATS, leaves=leaves)
                    )
        writer.close()
    return name


def sharded_modules() -> None:
    few, many = _sharded("few", 1000), _sharded("many", 10_000)
    ratio("`check` on ten times the sharded modules", 12, lambda: ed.check(many), lambda: ed.check(few), 5)


def scale() -> None:
    def parse() -> None:
        for path in Path("ranks").glob("*/index-*"):
            with open(path, "rb") as file:
                for line in file:
                    json.loads(line)

    def across(run: str) -> object:
        return lambda: ed.compare_ranks(run).assert_ok()

    run = _ranks("ranks", 1024, 10)
    ratio(
        "Across 1,024 ranks × 1,000 fingerprints, against `json.loads` of every line", 1.5, across(run), parse, 1
    )  # type: ignore[arg-type]
    show(
        "Its peak memory, with 256 open files allowed",
        f"{peak_megabytes('compare', '--across-ranks', run, open_files=256):.0f} MB",
        "500 MB",
    )
    ratio("Ten times the ranks", 12, across(run), across(_ranks("tenth", 102, 10)), 1)  # type: ignore[arg-type]
    short, long = _ranks("short", 16, 30), _ranks("long", 16, 300)
    ratio("Ten times the steps", 12, across(long), across(short), 3)  # type: ignore[arg-type]
    peaks = [peak_megabytes("compare", "--across-ranks", name) for name in (short, long)]
    show("Peak memory at 30 and at 300 steps", f"{peaks[0]:.0f} and {peaks[1]:.0f} MB", "flat")
