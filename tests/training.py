"""A small real training loop, with a place for each thing that a job may do wrong."""

import copy

import torch
from recording import mlp, numbers, record

import easy_debug as ed


class Loop:
    """A test overrides parts. With `world`, ranks run in turn, and `gradients_of` stands in for a collective."""

    steps, world, level = 3, 1, "fingerprint"

    def __init__(self, **fields):
        vars(self).update(fields)

    def build(self):
        return mlp()

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), 1e-2)

    def batch(self, step, micro=0):
        return numbers(6, 8, seed=1000 * self.rank + 10 * step + micro)

    def loss(self, step, micro=0):
        return (self.model(self.batch(step, micro).to(self.weights[0].dtype)).float() - 1).square().mean()

    def before(self, step):
        pass

    def backward(self, step):
        self.loss(step).backward()

    def between(self, step):
        pass

    def update(self, step):
        self.optimizer.step()

    def clear(self, step):
        self.optimizer.zero_grad()

    @property
    def weights(self):
        return list(self.model.parameters())

    def gradients_of(self, rank, step):
        other = copy.copy(self)
        other.rank, other.model = rank, copy.deepcopy(self.model)
        self.watcher.pause()
        gradients = torch.autograd.grad(other.loss(step), other.weights)
        self.watcher.resume()
        return gradients

    def _train(self, rank):
        self.rank, self.model = rank, self.build()
        self.optimizer = self.make_optimizer()
        with ed.watch(self.model, self.optimizer) as self.watcher:
            for step in range(self.steps):
                for part in (self.before, self.backward, self.between, self.update, self.clear):
                    part(step)

    def record(self):
        Loop.runs = getattr(Loop, "runs", 0) + 1
        return record(f"run{Loop.runs}", self._train, self.world, level=self.level, strict=1)

    def check(self, **flags):
        return ed.check(self.record(), **flags)


def said(report):
    """Return the class, code, name and step of each finding and suspicion."""
    classes = {"finding": report.findings, "suspicion": report.suspicions}
    return [(kind, each.code, each.name, each.step) for kind, found in classes.items() for each in found]


def assert_passes(report, code):
    """The rule had something to go by, and no rule spoke."""
    assert report.ok and said(report) == [], report
    assert {"code": code, "status": "passed", "reason": None} in report.checks
