"""At level auto, the step that goes wrong is written whole, and `verify` replays it."""

import math
import shlex
from pathlib import Path

import pytest
import torch
from launching import python, script, torchrun
from recording import recording
from torch import nn
from training import Loop

import easy_debug as ed
from easy_debug.capture.probes import held_step

pytestmark = pytest.mark.filterwarnings("ignore:easy_debug. step")
AT = 5


class Unit(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=-1, keepdim=True)


class Root(nn.Module):
    def forward(self, x):
        return x * (1 + x.square().sum(-1, keepdim=True).sqrt())


class Attends(nn.Module):
    def forward(self, x):
        return x.masked_fill(x <= 0, -math.inf).softmax(-1)


class Overflows(nn.Module):
    def forward(self, x):
        return (x + 300 * (x == 0)).half().square().float().sin()


class Job(Loop):
    """One row of one batch is zero."""

    level, steps, layer = "auto", AT + 3, Unit

    def build(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 64, bias=False), self.layer(), nn.BatchNorm1d(64), nn.Linear(64, 4))

    def batch(self, step, micro=0):
        batch = super().batch(step, micro)
        return batch.index_fill(0, torch.tensor(2), 0) if step == AT else batch

    def replayed(self, **flags):
        self.run = self.record()
        return ed.verify(self.run, self.build(), **{"steps": AT, **flags})


def origin(report):
    assert report.first is not None, str(report)
    return report.first.code, report.first.phase, report.first.name, report.first.step


@pytest.mark.parametrize(
    ("layer", "phase", "words"),
    [
        (Unit, "output", "aten.div"),
        (Root, "grad_output", "SqrtBackward"),
        (Attends, "output", "is a whole row masked?"),
        (Overflows, "output", "aten.pow"),
    ],
)
def test_the_module_and_the_op_are_found_from_the_kept_step(each_device, layer, phase, words):
    job = Job(layer=layer)
    report = job.replayed()
    assert origin(report) == ("non-finite", phase, "1", AT) and words in str(report)
    assert report.first.source == f"test_kept_step.py:{layer.forward.__code__.co_firstlineno + 1}"
    checked = ed.check(job.run)
    assert checked.first.step == AT and f"easy-debug verify --steps {AT} {job.run}" in str(checked)
    assert phase != "output" or checked.first.name == "1"
    assert [path.name[:11] for path in sorted(job.run.glob("step_*"))][2:] == [f"step_{AT:06d}"]


def test_the_jobs_generator_and_modes_are_followed():
    class Once(nn.Module):
        def forward(self, x):
            return x / (torch.randint(1 << 30, ()) != Once.fatal) if self.training else x

    class Seeded(Job):
        def before(self, step):
            torch.manual_seed(step)

        def build(self):
            return super().build().train(not hasattr(self, "run"))

    torch.manual_seed(AT)
    Once.fatal = torch.randint(1 << 30, ())
    assert origin(Seeded(layer=Once).replayed()) == ("non-finite", "output", "1", AT)


def test_buffers_are_those_that_the_step_began_with():
    class Averages(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(64))

        def forward(self, x):
            y = Unit.forward(self, x) - self.mean
            self.mean += y.detach().mean(0)
            return y

    assert origin(Job(layer=Averages).replayed())[1:3] == ("output", "1")


@pytest.mark.parametrize("limit", [0, 1 << 20])
def test_the_bad_batch_may_be_any_of_a_steps_and_of_any_size(each_device, monkeypatch, limit):
    monkeypatch.setattr(held_step, "_MOST_INPUTS", limit)
    monkeypatch.setattr(held_step, "_MOST_GRADIENTS", limit)

    class Accumulates(Job):
        def backward(self, step):
            for micro in (step + 100, step, step + 200):
                self.loss(micro).backward()

    assert origin(Accumulates(layer=Root).replayed())[1:3] == ("grad_output", "1")


def test_a_nan_in_the_batch_or_in_the_loss_is_not_put_down_to_the_model():
    class BadData(Job):
        def batch(self, step, micro=0):
            return Loop.batch(self, step) * (math.nan if step == AT else 1)

    class BadLoss(Job):
        def loss(self, step, micro=0):
            return super().loss(step) / (step != AT)

    for job, phase in ((BadData(layer=nn.Tanh), "input"), (BadLoss(layer=nn.Tanh), "loss")):
        assert origin(job.replayed())[1] == ed.check(job.run).first.phase == phase


def test_a_nan_that_does_not_come_again_is_no_pass():
    class Flaky(Job):
        def between(self, step):
            if step == AT:
                self.weights[1].grad[0] = math.nan

    report = Flaky(layer=nn.Tanh).replayed()
    assert report.verdict == "inconclusive" and "did not come again" in str(report)


def test_a_step_that_a_scaler_skips_is_not_kept():
    class Scaled(Job):
        def make_optimizer(self):
            self.scaler = torch.amp.GradScaler("cpu")
            return super().make_optimizer()

        def backward(self, step):
            self.scaler.scale(self.loss(step)).backward()

        def update(self, step):
            self.scaler.step(self.optimizer)
            self.scaler.update()

    run = Scaled(layer=Root).record()
    assert ed.check(run).ok and len(list(run.glob("step_*"))) == 2


def test_a_job_that_gives_up_at_its_loss_keeps_the_step_too():
    job = Job(rank=0)
    model = job.build()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with recording("run", level="auto", keep_steps=1) as run, pytest.raises(AssertionError):  # noqa: SIM117
        with ed.watch(model, optimizer):
            for step in range(AT + 1):
                loss = model(job.batch(step)).square().mean()
                assert loss.isfinite()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    assert origin(ed.verify(run, job.build())) == ("non-finite", "output", "1", AT)


def test_a_job_that_calls_only_the_parts_of_its_model():
    class InParts(Job):
        def loss(self, step, micro=0):
            return self.model.forward(self.batch(step)).square().mean()

    assert origin(InParts().replayed()) == ("non-finite", "output", "1", AT)


@pytest.mark.cuda
def test_on_a_gpu_a_step_at_auto_does_not_synchronise_and_a_nan_is_traced():
    class OnGpu(Job):
        def build(self):
            return super().build().cuda()

        def backward(self, step):
            batch = self.batch(step).cuda()
            torch.cuda.set_sync_debug_mode("error")
            try:
                self.model(batch).square().mean().backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")

    assert origin(OnGpu().replayed()) == ("non-finite", "output", "1", AT)


JOB = """
    import torch, torch.distributed as dist
    from torch import nn

    class Unit(nn.Module):
        def forward(self, x):
            return x / x.norm(dim=-1, keepdim=True)

    dist.init_process_group("gloo")
    model = nn.Sequential(nn.Linear(8, 8, bias=False), Unit(), nn.Dropout(0.1), nn.Linear(8, 2))
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    torch.manual_seed(dist.get_rank())
    for step in range(500):
        batch = torch.randn(16, 8)
        if step == 400 and dist.get_rank() == 1:
            batch[3] = 0
        (model(batch) - 1).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
"""


def test_a_nan_at_step_400_of_500_is_traced_by_the_command_that_check_prints():
    words = ["run", "--level", "auto", "--no-check", "--run-id", "run", script(JOB)]
    assert "step 400 is not finite" in python(*torchrun(2), "-m", "easy_debug", *words).stderr
    report = ed.check("logs/default/run")
    assert (report.first.step, report.first.ranks) == (400, [1])
    for values in Path("logs").rglob("step_00000[01]_*"):
        values.unlink()
    launcher, *command = shlex.split(str(report).partition("to find the op: ")[2].splitlines()[0])
    assert launcher == "torchrun"
    ran = python("-m", "torch.distributed.run", "--standalone", *command, check=False)
    assert "a NaN begins on rank 1 at step 400" in ran.stdout and "output of 1 " in ran.stdout
    assert "job.py:7" in ran.stdout and "aten.div" in ran.stdout
