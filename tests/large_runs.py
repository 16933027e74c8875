"""A run of each kind of size, with one fault. Each function returns its report. Tests and benchmarks share them."""

import torch
from building import build, values
from recording import mlp, numbers, record
from torch import nn

import easy_debug as ed


def many_ranks(world=1024):
    """Rank 777 scales one dump at step 2, and all later ones follow."""

    def job(faulty):
        def step(process):
            for layer in range(4):
                is_off = faulty and process.rank == 777 and (process.step, layer) >= (2, 1)
                value = values(4, 8, seed=layer) * (1.5 if is_off else 1)
                process.record("dump", f"layers.{layer}", value, level="fingerprint")

        return step

    return ed.compare_runs(build("ranks_a", job(True), world, 3), build("ranks_b", job(False), world, 3))


def many_steps(steps=10_000):
    """The batch of step 7,777 is a thousand times too large."""

    def job(rank):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        with ed.watch(model, optimizer, level="auto"):
            for step in range(steps):
                batch = numbers(16, 8, seed=step)
                (model(batch * (1000 if step == 7777 else 1)) - batch[:, :4]).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()

    return ed.check(record("steps", job))


class Experts(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(4, 4, bias=False) for _ in range(count))

    def forward(self, x):
        return x + torch.stack([expert(x) for expert in self.experts]).mean(0)


def _wide_model():
    torch.manual_seed(0)
    return nn.Sequential(*(Experts(199) for _ in range(100)))


def _wide_run(name, faulty, dtype=torch.float32, trains=False):
    def job(rank):
        model = _wide_model().to(dtype)
        model[77].experts[7].register_forward_hook(lambda *seen: seen[2] * (1.5 if faulty else 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with ed.watch(model, optimizer, phases=None if trains else "param,input,output"):
            output = model(numbers(2, 4).to(dtype))
            if trains:
                output.square().mean().backward()
                optimizer.step()

    return record(name, job)


def many_modules(trains=False):
    """Of 20,000 modules, 77.experts.7 is scaled. The baseline is in float64, so that few errors are 0."""
    return ed.compare_runs(
        _wide_run("modules_a", True, trains=trains), _wide_run("modules_b", False, torch.float64, trains)
    )


def many_modules_verified():
    return ed.verify(_wide_run("modules_c", True), _wide_model())
