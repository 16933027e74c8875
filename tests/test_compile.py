"""Compiled models in one process. `multirank/test_compiled.py` has them under DDP and FSDP2."""

import types

import pytest
import torch
from launching import python, script
from recording import needs_torch, numbers, recording, train
from torch import nn

import easy_debug as ed
from easy_debug.capture.runtime import patches

pytestmark = pytest.mark.filterwarnings("ignore:easy_debug. (torch.compile hides|cannot record)")


class Net(nn.Module):
    """Unlike a Sequential, it has no length."""

    def __init__(self):
        super().__init__()
        self.up, self.down = Block(), nn.Linear(8, 4)

    def forward(self, x):
        return self.down(self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x).tanh()


def whole(model, **options):
    return torch.compile(model, **options)


def in_place(model, **options):
    model.compile(**options)
    return model


def block(model, **options):
    model.up = torch.compile(model.up, **options)
    return model


def block_in_place(model, **options):
    model.up.compile(**options)
    return model


@pytest.mark.parametrize("watch_first", [False, True])
@pytest.mark.parametrize("compile_it", [whole, in_place, block, block_in_place])
def test_a_compiled_model_is_recorded_with_no_more_graphs_and_no_other_bits(compile_it, watch_first):
    needs_torch("2.8")

    def job():
        torch.compiler.reset()
        torch.manual_seed(0)
        model, graphs = Net(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        watcher = ed.watch(model, optimizer) if watch_first else None
        compiled = compile_it(model, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
        with watcher or ed.watch(compiled, optimizer):
            return train(compiled, optimizer, 3), len(graphs)

    expected = job()
    with recording("run", strict=1) as run:
        assert job() == expected
    recorded = {(record.phase, record.name) for record in ed.open_run(run).records(step=2)}
    assert {("param", "up.linear.weight"), ("input", ""), ("output", ""), ("grad", "up.linear.weight")} <= recorded
    assert (("output", "up") in recorded) == (compile_it in (block, block_in_place))
    report = ed.check(run)
    assert report.ok and "torch.compile hides" in report.warnings[0]


def test_a_model_that_only_a_compiled_function_calls_is_marked():
    torch.compiler.reset()
    model = Net()
    with recording("run") as run, ed.watch(model):
        ed.easy_dump(torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(numbers(1, 8)))
    report = ed.check(run)
    assert report.exit_status == 2 and "the model Net could not be recorded" in report.warnings[0]


def test_a_compiled_optimizer_step_is_recorded_or_marked():
    torch.compiler.reset()
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    with recording("run") as run, ed.watch(model, optimizer):
        for _ in range(2):
            model(numbers(1, 8)).sum().backward()
            step()
    report, steps = ed.check(run), {record.step for record in ed.open_run(run).records(phase="grad")}
    assert steps == {0, 1} if report.ok else "optimizer.step runs inside torch.compile" in report.warnings[0]


def test_a_patched_function_is_traced_as_it_is_and_observed_only_outside_graphs():
    torch.compiler.reset()
    library, calls = types.ModuleType("library"), []
    library.double = lambda x: x * 2
    patch = patches.observe(library, "double", before=lambda x: calls.append(x.item()))
    assert torch.compile(lambda x: library.double(x), backend="eager", fullgraph=True)(torch.ones(())) == 2
    assert library.double(torch.zeros(())) == 0 and calls == [0]
    patch.undo()


UNDER_RUN = """
    import sys, warnings, torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(2, 2)

        def forward(self, x):
            return self.linear(x).sum()

    class Teacher(Net):
        pass

    warnings.filterwarnings("error", category=UserWarning)
    model, teacher, x = Net(), Teacher(), torch.ones(1, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loss = {"module": model, "function": lambda x: model(x), "teacher": lambda x: model(x) * teacher(x).detach()}
    compiled = torch.compile(loss[sys.argv[1]], backend="aot_eager", fullgraph=True)
    for _ in range(2):
        compiled(x).backward()
        optimizer.step()
"""


@pytest.mark.parametrize(("what", "unrecorded"), [("module", None), ("function", None), ("teacher", "Teacher")])
def test_run_finds_a_compiled_model_or_says_that_it_could_not(what, unrecorded):
    if unrecorded:
        needs_torch("2.8")
    python("-m", "easy_debug", "run", script(UNDER_RUN), what)
    report = ed.check("logs")
    assert [record.step for record in ed.open_run("logs").records("linear.weight", phase="grad")] == [0, 1]
    assert report.ok == (unrecorded is None), report
    assert unrecorded is None or f"the model {unrecorded} could not be recorded" in report.warnings[0]


def test_run_marks_a_compiled_twin_of_a_model_that_runs_eagerly():
    needs_torch("2.8")
    job = """
        import copy, torch

        student, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
        teacher = copy.deepcopy(student)
        (student(x) * torch.compile(lambda x: teacher(x), backend="eager")(x)).sum().backward()
    """
    python("-m", "easy_debug", "run", script(job))
    report = ed.check("logs")
    assert report.exit_status == 2 and "the model Linear could not be recorded" in report.warnings[0]


def test_a_scaler_that_skips_the_first_step_of_a_compiled_function_raises_no_alarm():
    torch.compiler.reset()
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    optimizer, loss = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.compile(lambda x: model(x).sum(), backend="eager"),
    )
    with recording("run") as run, ed.watch(model, optimizer):
        for factor in (1e38, 1.0):
            scaler.scale(loss(numbers(1, 8)) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert ed.check(run).ok and "the loss scaler skipped step 0" in str(ed.check(run))
