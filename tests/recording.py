"""Makes runs in the test's own process, through the real writer, and runs the command on them."""

import contextlib
import io
import json
import os
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch import nn

import easy_debug as ed
from easy_debug.cli.main import main


@contextlib.contextmanager
def recording(name, rank=0, world=1, root="logs", **settings):
    """Be one rank of the run `name` until the block ends. Yields the run's folder."""
    environment = {
        "ENABLE_EASY_DUMP": "1",
        "EASY_DUMP_ROOT": str(root),
        "EASY_DUMP_PATH": ".",
        "EASY_DUMP_RUN_ID": name,
    }
    environment |= {"RANK": str(rank), "WORLD_SIZE": str(world)} if world > 1 else {}
    environment |= {f"EASY_DUMP_{key.upper()}": str(value) for key, value in settings.items()}
    with mock.patch.dict(os.environ, environment):
        ed.set_step(0)
        try:
            yield Path(root, name)
        finally:
            ed.reset_run_id()


def record(name, script, world=1, ranks=None, **settings):
    """Run `script(rank)` as each rank in turn."""
    for rank in range(world) if ranks is None else ranks:
        with recording(name, rank, world, **settings) as folder:
            torch.manual_seed(0)
            script(rank)
    return folder


def needs_torch(version):
    if torch.__version__ < version:
        pytest.skip(f"needs torch {version}")


def numbers(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def train(model, optimizer, steps=2, batch=lambda step: numbers(6, 8, seed=step)):
    losses = []
    for step in range(steps):
        loss = model(batch(step)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


class Ran(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(word):
            raise AssertionError(f"{word} is not strict JSON")

        return json.loads(self.out, parse_constant=refuse)


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main(list(map(str, arguments)))
    assert "our bug" not in err.getvalue()
    return Ran(status, out.getvalue(), err.getvalue())


def where(report):
    first = report.first
    assert first is not None, str(report)
    return first.kind, first.name, first.leaf, first.step, first.ranks
