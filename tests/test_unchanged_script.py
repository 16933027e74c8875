"""What `run` finds by itself: copies of models, modules inside compiled code, and frameworks that have changed."""

from pathlib import Path

import pytest
from launching import python, script
from recording import needs_torch, where

import easy_debug as ed

COPIES = """
    import copy, sys, torch
    from torch import nn

    def make():
        return nn.Sequential(nn.Linear(4, 4), nn.Tanh())

    torch.manual_seed(0)
    garbage = make()
    garbage.itself = [garbage]
    del garbage
    policy, sampler = make(), make().eval().requires_grad_(False)
    average = copy.deepcopy(policy)
    optimizer = torch.optim.SGD(policy.parameters(), 0.1)
    for step in range(3):
        with torch.no_grad():
            batch = sampler(sampler(torch.randn(2, 4)))
        policy(batch).sum().backward()
        optimizer.step()
        if "stale" not in sys.argv:
            average.load_state_dict(policy.state_dict())
"""
COMPILED = """
    import sys, torch
    from torch import nn
    from torch._dynamo.utils import counters
    from torch.utils.checkpoint import checkpoint

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.act = nn.Linear(8, 8), nn.Tanh()

        def forward(self, x):
            if "checkpoint" in sys.argv:
                return x + checkpoint(self.act, self.linear(x), use_reentrant=False)
            return x + self.act(self.linear(x))

    torch.manual_seed(0)
    model = nn.Sequential(*(Block() for _ in range(3)))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if "fault" in sys.argv:
        model[1].act = nn.Softsign()
    options = {"backend": "inductor" if "inductor" in sys.argv else "aot_eager", "fullgraph": True}
    loss_of = lambda x: model(x).square().mean()
    if "function" in sys.argv:
        loss_of = torch.compile(loss_of, **options)
    elif "blocks" in sys.argv:
        model = nn.Sequential(*(torch.compile(block, **options) for block in model))
    elif "eager" not in sys.argv:
        model = torch.compile(model, **options)
    for step in range(3):
        for micro in range(2):
            loss_of(torch.randn(2, 8, requires_grad=True)).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(counters["stats"]["unique_graphs"])
"""


def run(name, source, *words, flags=()):
    return python("-m", "easy_debug", "run", "--path", name, *flags, script(source), *words, ENABLE_EASY_DUMP=0)


def test_a_sampler_that_runs_first_counts_no_steps_and_a_copy_that_never_runs_is_recorded():
    run("good", COPIES)
    recorded = ed.open_run("logs/good")
    names = {(found.step, found.name) for found in recorded.records(phase="param") if found.name.endswith("bias")}
    assert names == {
        (step, f"{model}0.bias") for step in range(3) for model in ("", "model2.", "idle.Sequential.")
    }
    run("stale", COPIES, "stale")
    assert where(ed.compare_runs("logs/stale", recorded))[:4] == ("value", "idle.Sequential.0.weight", "", 1)


def test_a_compiled_run_compares_with_an_eager_one_and_its_inside_is_recorded_on_request():
    needs_torch("2.8")
    run("eager", COMPILED, "eager")
    everything = ed.compare_runs("logs/eager", "logs/eager").compared
    run("outside", COMPILED, "fault")
    assert ed.compare_runs("logs/outside", "logs/eager").first.name == ""
    run("outside", COMPILED)
    report = ed.compare_runs("logs/outside", "logs/eager")
    assert report.ok and 50 < report.compared < everything and "inside torch.compile on one side" in str(report)

    for how in ("inductor", "blocks", "function"):
        ran = run(how, COMPILED, how, flags=["--inside-compiled"])
        report = ed.compare_runs(f"logs/{how}", "logs/eager")
        assert (ran.stdout, report.ok, report.warnings, report.compared) == ("1\n", True, [], everything), report
    run("fault", COMPILED, "fault", flags=["--inside-compiled"])
    first = ed.compare_runs("logs/fault", "logs/eager").first
    assert (first.phase, first.name, first.source_text) == (
        "output",
        "1.act",
        "return x + self.act(self.linear(x))",
    )


def test_what_is_checkpointed_inside_compiled_code_is_said_to_be_out_of_reach():
    needs_torch("2.8")
    assert run("run", COMPILED, "checkpoint", flags=["--inside-compiled"]).stdout == "1\n"
    assert {found.name for found in ed.open_run("logs/run").records(phase="output")} >= {"1", "1.linear"}
    assert "both compiled and checkpointed" in ed.check("logs/run").warnings[0]


@pytest.mark.parametrize(
    "engine", ["", "class DeepSpeedEngine(torch.nn.Module):\n    pass"], ids=["no class", "no attributes"]
)
def test_a_version_that_an_adapter_does_not_understand_gives_one_warning_and_skipped_checks(engine):
    for folder in ("deepspeed", "deepspeed/runtime"):
        Path(folder).mkdir()
        script("", f"{folder}/__init__.py")
    script(f"import torch\n{engine}\n", "deepspeed/runtime/engine.py")
    job = """
        from deepspeed.runtime import engine
        import torch

        class Model(getattr(engine, "DeepSpeedEngine", torch.nn.Module)):
            def forward(self, x):
                return self.layer(x)

        model = Model()
        model.layer = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    """
    assert run("run", job).stderr.count("RuntimeWarning") == 1
    report = ed.compare_runs("logs/run", "logs/run")
    assert report.verdict == "inconclusive" and report.compared > 10 and "is not understood" in report.warnings[0]
    (missing,) = (check for check in report.checks if check["code"] == "missing-value")
    assert missing["status"] == "skipped" and "deepspeed" in missing["reason"]
