"""A new rule and a new framework are each one file, put into a copy of the package."""

import json
import shutil

import pytest
from launching import PROJECT, python, script

RULE = """
    from easy_debug.analysis.engine.check_rule import CheckRule
    from easy_debug.analysis.findings.finding import Kind
    from easy_debug.schema.roles import Role
    from easy_debug.store.runs.stored_record import StoredRecord

    class ZeroGradient(CheckRule):
        code = "zero-gradient"
        kind = Kind.VALUE
        roles = frozenset({Role.GRAD})
        summary, causes, ignore_if = "A gradient is all zeros.", "A dead layer.", "It is meant to be."
        headline = "{place} is all zeros{where}"
        zeros = ()

        def take(self, index, records):
            self.zeros += tuple(StoredRecord(r, index) for r in records if r.leaves[0].stats.norm == 0)

        def visit(self, step):
            for stored in self.zeros:
                self.report(self.finding_in(step, stored, stored.leaves[0], [stored.rank]))
            self.zeros = ()
"""
# It calls the model through a method of its own, keeps all weights in one buffer, and has no torch optimizer.
FRAMEWORK = """
    import torch

    class Engine(torch.nn.Module):
        def __init__(self, model):
            super().__init__()
            self.users_model, self.flat = model, torch.nn.utils.parameters_to_vector(model.parameters()).detach()
            self.param_groups = [{"params": list(model.parameters()), "lr": 0.5}]

        def training_step(self, batch):
            return self.users_model[1](self.users_model[0](batch)).sum()

        def update(self):
            self.flat -= 0.5 * torch.cat([parameter.grad.flatten() for parameter in self.parameters()])
"""
ADAPTER = """
    from easy_debug.adapters.interface import Adapter, Held, Substitutes
    from easy_debug.schema.layouts import Axis, FlatShard

    class Toy(Adapter):
        framework = "toy"
        inner_attribute = "users_model"

        def groups(self, module):
            return {Axis.EXPERT: [0]} if hasattr(module, "flat") else {}

        def substitutes(self, module, gradients):
            if gradients or not hasattr(module, "flat"):
                return None
            named = dict(module.users_model.named_parameters())
            pieces = module.flat.split([parameter.numel() for parameter in named.values()])
            held = [Held(name, piece, FlatShard(tuple(named[name].shape), 0)) for name, piece in zip(named, pieces)]
            return Substitutes(held, list(named.values()))

        def optimizers(self, module):
            return [module] if hasattr(module, "flat") else []

        def attach(self, job):
            from toy import Engine

            job.observe(
                Engine,
                "training_step",
                before=lambda engine, batch: job.model_called(engine, (batch,), {}),
                after=lambda loss, engine, batch: job.model_returned(engine, loss),
            )
            job.observe(Engine, "update", before=job.before_update, after=lambda _, engine: job.after_update(engine))
"""
JOB = """
    import torch, toy

    engine = toy.Engine(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)))
    for step in range(2):
        for micro_batch in range(2):
            engine.training_step(torch.ones(1, 2) * step).backward()
        engine.update()
"""
READ = """
import json, easy_debug as ed
run = ed.open_run("logs")
print(json.dumps([[(r.step, r.phase, r.name) for r in run.records()], run.indexes[0].facts.groups]))
"""


@pytest.fixture
def package():
    """The copy is in the working directory, which `python -m` searches first."""
    shutil.copytree(PROJECT / "easy_debug", "easy_debug", ignore=shutil.ignore_patterns("__pycache__"))


def test_one_file_adds_a_framework_and_one_a_rule(package):
    script(RULE, "easy_debug/analysis/rules/zero_gradient.py")
    script(ADAPTER, "easy_debug/adapters/frameworks/toy.py")
    script(FRAMEWORK, "toy.py")
    python("-m", "easy_debug", "run", script(JOB), EASY_DUMP_STRICT=1)

    records, groups = json.loads(python("-c", READ).stdout)
    assert groups == {"expert": "0"}
    for step in (0, 1):
        counts = [
            records.count([step, *what])
            for what in (("param", "0.weight"), ("input", ""), ("output", ""), ("grad", "0.weight"))
        ]
        assert counts == [1, 2, 2, 1]

    def command(*words):
        return python("-m", "easy_debug", *words, check=False).stdout

    assert command("check", "logs").startswith("FAULT  grad of 0.weight is all zeros at step 0")
    assert command("check", "logs", "--ignore", "zero-gradient=weight").startswith("OK")
    assert command("check", "logs", "--exclude", "0.weight").startswith("OK")
    assert "A dead layer." in command("explain", "zero-gradient")
