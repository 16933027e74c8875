"""A job in one process, and its verification against a model from another seed."""

import torch
from recording import numbers, record
from torch import nn

import easy_debug as ed

WIDTH = 16


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 32),
            nn.GELU(),
            nn.Linear(32, WIDTH),
        )
        self.keep = 1.0

    def forward(self, x):
        return self.keep * x + self.down(self.act(self.up(self.norm(x))))


def blocks(depth=3):
    return nn.Sequential(*(Block() for _ in range(depth)))


class Job:
    """A test overrides parts. `plant` gets only the job's model, and `between` and `after` only the job's step."""

    steps, dtype, settings, phases = 2, torch.float32, {}, None
    runs = 0

    def __init__(self, **fields):
        vars(self).update(fields)

    def build(self):
        return blocks()

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), 1e-2)

    def jobs_optimizer(self, model):
        return self.optimizer(model)

    def plant(self, model):
        pass

    def loss(self, model, x):
        return model(x).float().square().mean()

    def between(self, model, optimizer):
        pass

    def after(self, model, optimizer):
        pass

    def _train(self, rank):
        model = self.build().to(self.dtype)
        self.plant(model)
        optimizer = self.jobs_optimizer(model)
        with ed.watch(model, optimizer, phases=self.phases):
            for step in range(self.steps):
                self.loss(model, numbers(4, 8, WIDTH, seed=step).to(self.dtype)).backward()
                self.between(model, optimizer)
                if optimizer:
                    optimizer.step()
                with torch.no_grad():
                    self.after(model, optimizer)
                model.zero_grad()

    def record(self):
        Job.runs += 1
        return record(f"run{Job.runs}", self._train, strict=1, **self.settings)

    def reference(self):
        torch.manual_seed(1)
        model = self.build()
        return model, self.optimizer(model)

    def verify(self, **flags):
        return ed.verify(self.record(), *self.reference(), **flags)


def scaled(name, factor):
    return lambda model: model.get_submodule(name).register_forward_hook(lambda _, args, output: output * factor)


def found(report):
    return [(each.phase, each.name, each.step) for each in report.findings]


def assert_quiet(report):
    assert report.ok and report.compared > 10 and not (report.warnings or report.suspicions), report


def skipped(report):
    reasons = [
        each["reason"]
        for each in report.checks
        if each["code"] == "value-mismatch" and each["status"] == "skipped"
    ]
    return "\n".join(reasons)
