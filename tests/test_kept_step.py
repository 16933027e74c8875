"""At level auto, the step that goes wrong is written whole, and `verify` replays it."""

import functools
import math
import shlex
import shutil
import weakref
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from launching import python, script, torchrun
from recording import needs_torch, numbers, record, recording, train
from torch import nn
from training import Loop

import easy_debug as ed
from easy_debug.analysis.timeline.kept_step import why_not_replayable
from easy_debug.capture.probes import held_step
from easy_debug.capture.probes.turns import Turns
from easy_debug.capture.runtime import shared_patches
from easy_debug.schema.events import StepKept
from easy_debug.store.runs import budget
from easy_debug.store.runs.run import Run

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
    assert (phase != "output" or checked.first.name == "1") and not checked.suspicions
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


class Guarded(Job):
    """It goes on to the next batch if a loss is not finite."""

    def backward(self, step):
        if not (loss := self.loss(step)).isfinite():
            loss = self.loss(step + 100)
        loss.backward()


class Last(Job):
    def build(self):
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 4, bias=False), self.layer())


class Inverts(nn.Module):
    def forward(self, x):
        return x + (x.detach() != 0).float().reciprocal()


class Masks(nn.Module):
    def forward(self, x):
        return x.masked_fill((x < x.amax(-1, keepdim=True)) | (x == 0), -math.inf)


def test_a_batch_that_the_job_passes_over_is_kept_too(each_device):
    class Passes(Guarded, Last):
        pass

    for job, words in ((Passes(), "a NaN"), (Passes(layer=Inverts), "an infinity")):
        report = job.replayed()
        assert origin(report) == origin(ed.check(job.run)) == ("non-finite", "output", "1", AT)
        assert f"{words} begins" in str(report)


def test_masked_scores_are_no_overflow_unless_a_whole_row_is_masked(each_device):
    class Scores(Last):
        layer = Masks

        def loss(self, step, micro=0):
            return self.model(self.batch(step)).softmax(-1).square().mean()

    assert not Scores(steps=AT).check().findings
    assert origin(Scores().replayed())[1:] == ("output", "1", AT)


def test_an_infinity_in_the_batch_or_the_loss_is_called_so():
    class BadData(Job):
        def batch(self, step, micro=0):
            return Loop.batch(self, step).index_fill(0, torch.tensor(2), math.inf if step == AT else 0)

    class BadLoss(Job):
        def loss(self, step, micro=0):
            return super().loss(step) / (step != AT)

    for job, phase in ((BadData(layer=nn.Tanh), "input"), (BadLoss(layer=nn.Tanh), "loss")):
        for report in (job.replayed(), ed.check(job.run)):
            assert report.first.phase == phase and "an infinity begins" in str(report)


def test_an_output_that_feeds_another_is_not_taken_for_a_bad_loss():
    class Both(nn.Sequential):
        def forward(self, x):
            hidden = self[0](x)
            return self[1](hidden), hidden

    class Two(Job):
        def build(self):
            return Both(nn.Linear(8, 4, bias=False), Root())

        def loss(self, step, micro=0):
            return self.model(self.batch(step))[0].sum()

    assert origin(Two().replayed())[1:3] == ("grad_output", "1")


def test_random_gradients_are_owned_up_to_and_never_stand_in_for_bad_ones(monkeypatch):
    monkeypatch.setattr(held_step, "_MOST_GRADIENTS", 0)
    assert "started from random gradients" in str(Job(layer=Root).replayed())

    class BadLoss(Last):
        def loss(self, step, micro=0):
            return self.model(self.batch(step)).abs().sqrt().sum()

    assert origin(BadLoss(layer=Root).replayed())[1:3] == ("grad_output", "")


@pytest.mark.parametrize("optimizers", [1, 2])
def test_each_call_goes_to_its_own_model(optimizers):
    def build():
        torch.manual_seed(0)
        first = nn.Sequential(OrderedDict(wide=nn.Linear(8, 3, bias=False)))
        return first, nn.Sequential(OrderedDict(narrow=nn.Linear(3, 2, bias=False), unit=Unit()))

    (first, second), job = build(), Job(rank=0)
    groups = (
        [[*first.parameters(), *second.parameters()]]
        if optimizers == 1
        else [first.parameters(), second.parameters()]
    )
    stepping = [torch.optim.SGD(group, 0.01) for group in groups]
    with recording("run", level="auto") as run, ed.watch([first, second], stepping):
        for step in range(AT + 1):
            (second(first(job.batch(step + 100))) * second(first(job.batch(step)))).sum().backward()
            for optimizer in stepping:
                optimizer.step()
                optimizer.zero_grad()
    assert origin(ed.verify(run, list(build()), steps=AT)) == ("non-finite", "output", "unit", AT)


@pytest.mark.parametrize(("layer", "words"), [(Unit, "output of 1 "), (Root, "grad of 0.weight")])
def test_a_job_that_is_to_raise_does_so_in_a_light_step_and_keeps_it(monkeypatch, layer, words):
    monkeypatch.setattr(Turns, "visits", lambda *_: False)
    job = Job(rank=0, layer=layer)
    model = job.build()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with recording("run", level="auto") as run, pytest.raises(FloatingPointError, match=f"{words}.*step {AT}"):  # noqa: SIM117
        with ed.watch(model, optimizer, on_nonfinite="raise"):
            train(model, optimizer, AT + 2, job.batch)
    assert origin(ed.verify(run, job.build(), steps=AT))[2:] == ("1", AT)


@pytest.mark.parametrize("at", [1, AT])
def test_a_job_that_catches_the_error_goes_on_and_its_nan_is_found(at):
    model, caught = Job().build(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with recording("run", level="auto") as run, ed.watch(model, optimizer, on_nonfinite="raise"):
        for step in range(AT + 3):
            try:
                train(model, optimizer, 1, lambda _: numbers(6, 8, seed=step) * (step != at))  # noqa: B023
            except FloatingPointError:
                caught.append(step)
    assert caught == [at] and origin(ed.check(run)) == ("non-finite", "output", "1", at)


class Extras(nn.Sequential):
    """It has a masked weight, and returns a mask and a metric."""

    def __init__(self, *layers):
        super().__init__(*layers)
        self.prior = nn.Parameter(torch.tensor([0.0, 0.1, 0.2, -math.inf]))

    def forward(self, x):
        scores = (super().forward(x) + self.prior).softmax(-1)
        return scores, torch.tensor([0, 0, math.inf]), x.sum().detach() * self.factor


class WithExtras(Job):
    has_bad_metric = False

    def build(self):
        model = Extras(*Last.build(self))
        model.factor = 1.0
        return model

    def loss(self, step, micro=0):
        self.model.factor = math.nan if self.has_bad_metric and step == 3 else 1.0
        return self.model(self.batch(step))[0].square().mean()


def test_masks_in_a_weight_or_a_result_are_no_fault(each_device, monkeypatch):
    monkeypatch.setattr(Turns, "visits", lambda *_: False)
    monkeypatch.setattr(ed, "watch", functools.partial(ed.watch, on_nonfinite="raise"))
    assert WithExtras(steps=AT).check().ok


def test_the_kept_step_is_not_spent_on_a_metric():
    assert origin(WithExtras(has_bad_metric=True).replayed())[1:] == ("output", "1", AT)


def test_a_masked_row_that_the_job_leaves_out_is_not_blamed_for_its_loss():
    class Pads(Last):
        layer = Masks

        def loss(self, step, micro=0):
            scores = self.model(Loop.batch(self, step).index_fill(0, torch.tensor(0), 0))
            return scores[1:].softmax(-1).square().mean() * (math.nan if step == AT else 1)

    assert origin(Pads().replayed())[1] == "loss"


def test_a_step_for_which_there_is_no_room_is_not_said_to_be_kept():
    with pytest.warns(match="could not be kept"):
        run = record("run", Job()._train, level="auto", max_bytes="1kB")
    assert "verify" not in str(ed.check(run))


def test_the_jobs_checkpoints_do_not_use_up_the_room_for_the_kept_step(monkeypatch):
    class Saves(Job):
        def before(self, step):
            free = 1 << (40 if step < 3 else 38)
            monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=1 << 40, free=free))

    monkeypatch.setattr(budget, "_LOOK_EVERY_SECONDS", 0)
    assert origin(Saves().replayed())[1:3] == ("output", "1")


def test_a_step_that_only_one_shard_saw_go_wrong_says_what_to_do():
    run = Job(steps=AT + 1, world=1).record()
    with mock.patch.object(Run, "attempt_at", lambda self, step: SimpleNamespace(world_size=2)):
        opened = ed.open_run(run)
        assert why_not_replayable(opened, AT) is None
        opened.indexes[0].events(StepKept)[0].is_part = True
        assert f"--level tensor --steps {AT}" in why_not_replayable(opened, AT)


def test_a_large_input_that_the_job_frees_is_never_read(each_device, monkeypatch):
    monkeypatch.setattr(held_step, "_MOST_INPUTS", 0)

    class Frees(Job):
        def backward(self, step):
            for micro in (step, step + 100):
                batch = self.batch(micro)
                self.model(batch).sum().backward()
                batch.untyped_storage().resize_(0)

    report = Frees().replayed()
    assert report.verdict == "inconclusive" and "changed or freed it" in str(report)


def test_the_inputs_of_earlier_calls_are_let_go_past_a_size(monkeypatch):
    monkeypatch.setattr(held_step, "_MOST_INPUTS", 0)
    monkeypatch.setattr(held_step, "_MOST_EARLIER", 3 * 6 * 8 * 4)

    class Many(Job):
        def backward(self, step):
            memories = []
            for _ in range(10):
                batch = self.batch(step)
                self.model(batch).sum().backward()
                memories.append(weakref.ref(batch.untyped_storage()))
            assert step < 2 or sum(memory() is not None for memory in memories) == 4

    Many(steps=3).record()


def test_a_jagged_batch_is_held():
    needs_torch("2.6")

    class Jagged(Loop):
        level, steps = "auto", 4

        def loss(self, step, micro=0):
            rows = torch.nested.nested_tensor([numbers(2, 8, seed=step), numbers(3, 8)], layout=torch.jagged)
            return self.model(rows).values().square().mean()

    assert Jagged().check().ok


def test_autocast_that_a_framework_enters_inside_its_call_is_replayed():
    class Framework(Job):
        def build(self):
            return nn.Sequential(nn.Linear(8, 8, bias=False), Overflows(), nn.Linear(8, 4))

        def loss(self, step, micro=0):
            batch = self.batch(step)
            shared_patches.model_called.call(self.model, (batch,), {})
            with torch.autocast("cpu", torch.bfloat16):
                output = self.model.forward(batch)
            shared_patches.model_returned.call(self.model, output)
            return output.float().square().mean()

    assert origin(Framework().replayed()) == ("non-finite", "output", "1", AT)


def test_a_rank_is_not_blamed_for_a_gradient_that_unrecorded_ranks_added_to():
    class Reduced(Job):
        def between(self, step):
            self.weights[0].grad.mul_(math.nan if step == AT else 1)

    run = record("run", Reduced(layer=nn.Tanh)._train, world=2, ranks=[0], level="auto")
    assert "a NaN arrives on rank 0" in (text := str(ed.check(run))) and "brought it from rank 1" in text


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


PIPELINE = """
    import torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    class Root(nn.Module):
        def forward(self, x):
            return x * (1 + x.square().sum(-1, keepdim=True).sqrt())

    dist.init_process_group("gloo")
    is_last = dist.get_rank() == 1
    model = nn.Sequential(nn.Linear(4, 4, bias=False), *[Root()] * is_last)
    schedule = ScheduleGPipe(PipelineStage(model, dist.get_rank(), 2, torch.device("cpu")), 2, nn.functional.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(5):
        batch = torch.randn(4, 4) * (step != 4)
        schedule.step(target=batch) if is_last else schedule.step(batch)
        optimizer.step()
        optimizer.zero_grad()
    dist.destroy_process_group()
"""


def test_a_stage_is_not_blamed_for_the_gradient_that_the_next_one_sent():
    needs_torch("2.6")
    python(*torchrun(2), "-m", "easy_debug", "run", "--level", "auto", "--no-check", script(PIPELINE))
    report = ed.check("logs/default")
    assert (report.first.step, report.first.ranks, report.suspicions) == (4, [1], [])
