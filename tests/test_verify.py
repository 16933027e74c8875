"""What `verify` finds in modules, and where it stays quiet."""

import copy
import dataclasses
import random
import runpy
from pathlib import Path

import pytest
import torch
from recording import needs_torch, numbers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from verifying import WIDTH, Block, Job, assert_quiet, blocks, found, scaled, skipped

import easy_debug as ed
from easy_debug.analysis.judging.budget import Allowance


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, gradient: 2 * gradient)


def wrong_backward(name):
    return lambda model: model.get_submodule(name).register_forward_pre_hook(lambda _, args: Doubled.apply(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("wide", [None, "float64", "same"])
def test_a_correct_job_is_quiet_in_any_dtype(dtype, wide):
    job = Job(dtype=dtype, optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.5, momentum=0.9))
    assert_quiet(job.verify(dtype=wide, ignore="update-rounded-away"))


@pytest.mark.parametrize("name", ["0.down", "11.down", "23.act"])
def test_half_a_percent_is_found_in_bfloat16_at_any_depth(name):
    report = Job(dtype=torch.bfloat16, steps=1, build=lambda: blocks(24), plant=scaled(name, 1.005)).verify()
    assert found(report) == [("output", name, 0)] and report.first.source.startswith("verifying.py:")


def test_each_independent_fault_is_reported_once_and_all_fit_one_screen():
    def plant(model):
        scaled("0.up", 1.01)(model)
        model[1].keep = 0.9
        wrong_backward("3.act")(model)

    def between(model, optimizer):
        model[4].up.weight.grad.mul_(3)

    report = Job(build=lambda: blocks(5), plant=plant, between=between, steps=3).verify()
    assert found(report) == [
        ("output", "0.up", 0),
        ("output", "1", 0),
        ("grad_output", "3.up", 0),
        ("grad", "4.up.weight", 0),
    ]
    text = str(report)
    assert "and 3 other faults" in text and "again at 2 later steps" in text and len(text.splitlines()) < 35
    assert report.to_json()["differences"] == 4 and report.exit_status == 1


def test_one_line_that_is_wrong_in_every_layer_is_shown_once():
    def plant(model):
        for block in model:
            block.keep = 0.9

    report = Job(plant=plant).verify()
    assert [each.name for each in report.findings] == [
        "0",
        "1",
        "2",
    ] and "the same line is at fault in 1, 2" in str(report)


def test_code_between_modules_is_judged_at_the_next_input_and_the_residual_is_no_second_fault():
    class Two(Block):
        def forward(self, x):
            x = self.keep * x + self.norm(x)
            return x + self.down(self.up(x))

    report = Job(
        build=lambda: nn.Sequential(Block(), Two()), plant=lambda model: setattr(model[1], "keep", 1.1)
    ).verify()
    assert found(report) == [("input", "1.up", 0)] and report.first.cause == "between_modules"


def test_a_wrong_backward_that_feeds_two_branches_is_one_fault():
    assert found(Job(plant=wrong_backward("2")).verify()) == [("grad_output", "1", 0)]


def test_a_nan_is_found_where_it_begins():
    assert found(Job(plant=scaled("1.up", torch.inf), steps=1).verify()) == [("output", "1.up", 0)]


def test_an_output_of_another_shape_is_a_finding():
    report = Job(plant=lambda model: model.register_forward_hook(lambda _, args, output: output[:, 1:])).verify()
    assert [(each.code, each.name) for each in report.findings] == [("shape-mismatch", "")]


def test_modules_that_work_in_place_and_keep_statistics():
    def build():
        return nn.Sequential(
            nn.Conv1d(8, 8, 3), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Linear(14, 9), nn.ReLU(inplace=True)
        )

    assert_quiet(Job(build=build, steps=3).verify())
    assert found(Job(build=build, plant=lambda model: setattr(model[1], "eps", 0.01)).verify()) == [
        ("output", "1", 0)
    ]


def test_the_recorded_mode_is_taken():
    job = Job(build=lambda: nn.Sequential(Block(), nn.BatchNorm1d(8)), plant=lambda model: model[1].eval())
    assert_quiet(job.verify())


class WithTable(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.arange(WIDTH).sin(), persistent=False)
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.register_buffer("drawn", torch.randn(WIDTH))

    def forward(self, x):
        self.calls += 1
        return super().forward(x * self.table + self.drawn) * self.calls.item()


def test_a_persistent_buffer_is_the_jobs_a_counter_is_followed_and_a_table_is_compared():
    job = Job(build=WithTable, steps=3)
    assert_quiet(job.verify())
    assert_quiet(job.verify(steps="2"))
    assert found(Job(build=WithTable, plant=lambda model: model.table.mul_(2)).verify()) == [
        ("buffer", "table", 0)
    ]


@dataclasses.dataclass
class Batch:
    values: torch.Tensor
    times: float


class Structured(Block):
    def forward(self, batch, *, cache=None):
        hidden = super().forward(batch.values * batch.times)
        self.penalty = self.norm(hidden).abs().mean()
        return {"loss": hidden.square().mean(), "hidden": hidden}


@pytest.mark.parametrize(
    ("loss", "shared_with_outside"),
    [
        (lambda model, output: output["loss"], ""),
        (lambda model, output: output["loss"] + output["hidden"].sum(), "grad_output of the model > hidden"),
        (lambda model, output: output["loss"] + model.penalty, ""),
    ],
    ids=["inside", "also from an output", "also from an attribute"],
)
def test_arguments_are_made_again_and_a_loss_outside_the_model_is_the_jobs(loss, shared_with_outside):
    job = Job(build=Structured, loss=lambda model, x: loss(model, model(Batch(x, 0.5))))
    report = job.verify()
    assert report.ok and skipped(report).partition(":")[0] == shared_with_outside
    assert "not verified: the data, a loss that is computed outside the model" in str(report)


def test_a_call_with_an_argument_that_the_run_lacks_is_replayed_by_its_parts():
    job = Job(build=Structured, loss=lambda model, x: model(Batch(x, 1.0), cache=object())["loss"])
    report = job.verify()
    assert (
        report.verdict == "close"
        and "the model: its own code, as it is given an instance of object" in skipped(report)
    )
    job.plant = scaled("act", 1.01)
    assert found(job.verify()) == [("output", "act", 0)]


def test_parts_that_the_job_calls_by_themselves():
    job = Job(loss=lambda model, x: model[2](model[1](model[0](x).tanh())).square().mean())
    report = job.verify()
    assert report.ok and report.compared > 100 and skipped(report).startswith("the model: its own code, since")
    job.plant = scaled("1.up", 1.01)
    assert found(job.verify()) == [("output", "1.up", 0)]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_reference_that_checkpoints_and_autocasts_runs_plainly(reentrant):
    class Checkpointed(Block):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return checkpoint(super().forward, x, use_reentrant=reentrant)

    job = Job(build=lambda: nn.Sequential(Block(), Checkpointed()), plant=scaled("1.up", 1.01))
    assert found(job.verify()) == [("output", "1.up", 0)]


def test_code_that_asks_for_float32_runs_in_float64():
    class Narrow(Block):
        def forward(self, x):
            return self.down(self.up(x.float()).float())

    assert_quiet(Job(build=Narrow).verify())


class Attention(nn.Module):
    """Its scores are large, and are rounded before the softmax."""

    def __init__(self):
        super().__init__()
        self.qk, self.out = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k = (self.qk(x) + 1.5).chunk(2, -1)
        return self.out((q @ k.mT).softmax(-1) @ x)


def test_rounding_that_the_code_magnifies_is_measured_and_a_fault_beside_it_is_found(monkeypatch):
    job = Job(build=Attention, dtype=torch.bfloat16, steps=1)
    run, report = job.record(), job.verify()
    assert_quiet(report)
    assert "the job's dtype itself rounds badly in" in str(report)
    assert found(Job(**vars(job), plant=scaled("out", 1.01)).verify()) == [("output", "out", 0)]
    monkeypatch.setattr(Allowance.OWN_ROUNDING, "ceiling", 0.0)
    assert "input of out" in skipped(ed.verify(run, *job.reference()))


class Dropping(Block):
    rate = 0.5

    def __init__(self):
        super().__init__()
        self.act = nn.Dropout(0.25, inplace=True)

    def forward(self, x):
        return functional.dropout(super().forward(x), self.rate)


def test_dropout_follows_the_generator():
    job = Job(build=lambda: nn.Sequential(Dropping(), Dropping()))
    assert_quiet(job.verify())
    job.plant = lambda model: setattr(model[0], "rate", 0.4)
    assert found(job.verify()) == [("output", "0", 0)]


def draws_more(model):
    model[0].norm.register_forward_hook(lambda *_: torch.rand(3) is None or None)


def test_dropout_follows_the_masks_and_what_has_none_is_skipped_by_name():
    job = Job(build=lambda: nn.Sequential(Dropping(), Block()), plant=draws_more)
    report = job.verify()
    assert report.verdict == "close" and "skipped" in str(report).splitlines()[0]
    assert skipped(report).startswith("output of 0, ") and "0.act" not in skipped(report)
    for plant in (scaled("0.act", 1.01), scaled("0.act", 0.0), lambda model: setattr(model[0].act, "p", 0.3)):
        job.plant = lambda model, plant=plant: (draws_more(model), plant(model))
        assert found(job.verify())[0] == ("output", "0.act", 0)


class Router(nn.Module):
    """Its experts' scores are nearly equal, so that rounding decides between them."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH) + 0.01 * torch.randn(4, WIDTH))

    def forward(self, x):
        return functional.linear(x, self.weight).sigmoid().topk(2)


class Experts(nn.Module):
    order = staticmethod(lambda rows: rows)

    def __init__(self, is_router_hidden=False):
        super().__init__()
        self.router, self.experts = Router(), nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.is_router_hidden = is_router_hidden

    def forward(self, x):
        x = x.flatten(0, 1)
        scores, chosen = (self.router.forward if self.is_router_hidden else self.router)(x)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = map(self.order, torch.where(chosen == number))
            mixed = mixed.index_add(0, rows, expert(x[rows]) * scores[rows, slots, None])
        return mixed


@pytest.mark.parametrize("is_router_hidden", [False, True])
def test_a_near_tie_goes_the_jobs_way(is_router_hidden):
    assert_quiet(
        Job(build=lambda: Experts(is_router_hidden), dtype=torch.bfloat16).verify(ignore="update-rounded-away")
    )


def test_a_router_that_chooses_otherwise_is_found():
    def plant(model):
        model.router.register_forward_hook(lambda _, args, output: (output[0], (output[1] + 1) % 4))

    assert found(Job(build=Experts, plant=plant).verify()) == [("output", "router", 0)]


def test_rows_in_another_order_are_judged_at_the_enclosing_module():
    def flipped(model):
        model.order = lambda rows: rows.flip(0)

    report = Job(build=Experts, plant=flipped).verify()
    assert_quiet(report)
    assert "judged at the enclosing module: experts.0" in str(report)
    faulty = Job(build=Experts, plant=lambda model: (flipped(model), scaled("experts.1", 1.01)(model)))
    assert found(faulty.verify()) == [("output", "", 0)]


def test_a_second_model_like_the_first_is_verified_too_and_one_without_a_reference_is_skipped():
    class Distilling(Job):
        def _train(self, rank):
            models = {"student": blocks(), "teacher": blocks(), "probe": nn.Linear(WIDTH, 1)}
            scaled("2.up", 1.01)(models["teacher"])
            with ed.watch(models), torch.no_grad():
                for model in models.values():
                    model(numbers(4, WIDTH))

    report = Distilling().verify()
    assert found(report) == [("output", "teacher.2.up", 0)] and skipped(report).startswith("probe:")


def test_the_model_the_optimizer_the_generator_and_the_run_are_left_as_they_were():
    job = Job(build=lambda: nn.Sequential(WithTable(), Dropping(), nn.BatchNorm1d(8)))
    run, (model, optimizer) = job.record(), job.reference()
    job.loss(model, numbers(4, 8, WIDTH)).backward()
    optimizer.step()
    model.eval()

    def state():
        files = {path: path.read_bytes() for path in run.rglob("*")}
        tensors = [*model.parameters(), *model.buffers(), *(each.grad for each in model.parameters())]
        attributes = [
            (each.training, getattr(each, "inplace", None), len(each._forward_hooks)) for each in model.modules()
        ]
        return (files, list(map(id, tensors)), attributes), copy.deepcopy(
            (tensors, optimizer.state_dict()["state"], torch.get_rng_state())
        )

    before = state()
    ed.verify(run, model, optimizer, steps="0").assert_ok()
    after = state()
    assert before[0] == after[0]
    torch.testing.assert_close(before[1], after[1], rtol=0, atol=0)


def test_a_saved_fault_loads_without_our_code_and_reproduces(capsys):
    job = Job(plant=scaled("1.up", 1.01))
    report = job.verify(save="cases", html="page.html")
    (script,) = Path("cases").glob("*.py")
    assert str(script.resolve()) in report.first.message and "output of 1.up" in Path("page.html").read_text()
    case = runpy.run_path(str(script))["case"]
    assert "relative error 0.0099" in capsys.readouterr().out.replace("0.0100", "0.0099")
    module = job.reference()[0].get_submodule(case["module"]).to(case["reference"].dtype)
    module.load_state_dict(case["weights"])
    torch.testing.assert_close(module(*case["args"], **case["kwargs"]), case["reference"])
    torch.testing.assert_close(case["job"], 1.01 * case["reference"].float())


def test_flags_silence_loosen_and_rename():
    job = Job(plant=lambda model: (scaled("0.up", 1.01)(model), scaled("2.up", 1.01)(model)))
    run = job.record()
    for flags in ({"ignore": "value-mismatch=^0"}, {"exclude": "^0"}):
        assert found(ed.verify(run, *job.reference(), **flags)) == [("output", "2.up", 0)]
    assert found(ed.verify(run, *job.reference(), steps="1"))[0] == ("output", "0.up", 1)
    assert ed.verify(run, *job.reference(), tolerance={".": 0.05}).verdict == "close"
    renamed = nn.Sequential()
    for name, block in zip("012", job.reference()[0]):
        renamed.add_module(f"layer{name}", block)
    assert len(ed.verify(run, renamed, rename={r"^(\d)": r"layer\1"}).findings) == 2


@pytest.mark.parametrize(
    ("job", "reference", "flags", "says"),
    [
        (
            Job(settings={"level": "fingerprint"}),
            blocks,
            {},
            "Record them with: easy-debug run --level tensor --steps 0-1",
        ),
        (Job(phases="output,grad"), blocks, {}, "has no whole weights and inputs"),
        (Job(), lambda: blocks(2), {}, r"2.norm.weight \[16\] is only in the run"),
        (
            Job(build=lambda: nn.Linear(WIDTH, 3)),
            lambda: nn.Linear(WIDTH, 4),
            {},
            r"weight is \[3, 16\] in the run and \[4, 16\]",
        ),
        (Job(), lambda: "model.pt", {}, "takes a torch.nn.Module"),
        (Job(), blocks, {"steps": "7"}, "--steps 7 matches nothing"),
        (Job(), blocks, {"dtype": "int8"}, "use float32, float64, same"),
        (Job(), blocks, {"step": "0"}, "Did you mean 'steps'"),
    ],
)
def test_bad_input_gets_one_line(job, reference, flags, says):
    with pytest.raises(ed.EasyDebugError, match=says):
        ed.verify(job.record(), reference(), **flags)


def test_nothing_is_written_into_the_run():
    run = Job().record()
    with pytest.raises(ed.EasyDebugError, match="lies in the run"):
        ed.verify(run, blocks(), save=run / "cases")


def test_damage_never_passes():
    job = Job()
    run = job.record()
    last = sorted(run.glob("*.bin"))[-1]
    data = bytearray(last.read_bytes())
    data[len(data) // 3] ^= 1
    last.write_bytes(data)
    report = ed.verify(run, *job.reference())
    assert report.verdict == "inconclusive" and "is damaged" in str(report)


@pytest.mark.cuda
def test_a_reference_on_a_gpu_verifies_a_job_on_a_cpu():
    job = Job(plant=scaled("1.up", 1.01))
    model = job.reference()[0].cuda()
    assert found(ed.verify(job.record(), model, job.optimizer(model))) == [("output", "1.up", 0)]


def test_a_reference_that_fails_rules_out_a_pass():
    class Failing(Block):
        def forward(self, x):
            raise KeyError("table")

    report = ed.verify(Job(build=Block).record(), Failing())
    assert report.verdict == "inconclusive" and "KeyError: 'table'" in str(report)


def test_a_fault_that_the_flags_silence_hides_no_other_in_the_same_code():
    def plant(model):
        for name in ("up", "down"):
            model.get_submodule(name).register_forward_pre_hook(lambda _, args: args[0] * 1.1)

    job = Job(build=Block, plant=plant)
    assert found(job.verify()) == [("input", "up", 0)]
    for flags in ({"exclude": "^up"}, {"ignore": "value-mismatch=^up"}):
        assert found(job.verify(**flags)) == [("input", "down", 0)]


def test_an_output_that_the_reference_lacks_is_skipped():
    def plant(model):
        model.register_forward_hook(lambda _, args, output: output | {"more": 2 * output["hidden"]})

    job = Job(build=Structured, plant=plant, loss=lambda model, x: model(Batch(x, 1.0))["loss"])
    assert skipped(job.verify()).startswith("output of the model > more: the reference does not return it")


def test_buffers_that_the_job_changes_otherwise_are_suspected():
    def suspected(**fields):
        return [(each.phase, each.name, each.step) for each in Job(**fields).verify().suspicions]

    slower = {"build": lambda: nn.BatchNorm1d(8), "plant": lambda model: setattr(model, "momentum", 0.01)}
    assert suspected(**slower) == [("buffer", "running_mean", 1)]
    assert suspected(build=WithTable, after=lambda model, _: model.table.mul_(3)) == [("buffer", "table", 1)]


def test_what_draws_from_pythons_generator_is_skipped_and_that_generator_is_left_alone():
    class Jittered(Block):
        def forward(self, x):
            return super().forward(x) * random.random()

    job = Job(build=lambda: nn.Sequential(Block(), Jittered()))
    run, before = job.record(), random.getstate()
    report = ed.verify(run, *job.reference())
    assert report.ok and skipped(report).startswith("output of 1, ") and random.getstate() == before


def test_a_teacher_keeps_its_weights_and_models_of_one_shape_pair_by_name():
    def build():
        return {"student": nn.Sequential(Block(), nn.GELU()), "teacher": nn.Sequential(Block(), nn.Tanh())}

    class Distilling(Job):
        def _train(self, rank):
            models = self.build()
            optimizer = self.optimizer(models["student"])
            with ed.watch(models, optimizer):
                for x in numbers(3, 4, WIDTH):
                    with torch.no_grad():
                        target = models["teacher"](x)
                    functional.mse_loss(models["student"](x), target).backward()
                    optimizer.step()
                    optimizer.zero_grad()

    job, models = Distilling(build=build), build()
    assert_quiet(ed.verify(job.record(), dict(reversed(models.items())), job.optimizer(models["student"])))
    job.build = lambda: {"student": Block(), "teacher": Block()}
    assert_quiet(ed.verify(job.record(), model := Block(), job.optimizer(model)))


class Noisy(Block):
    def forward(self, x):
        x = self.norm(x)
        noise = torch.randn_like(x) + torch.distributions.Normal(x, 1.0).rsample() + torch.rand(WIDTH)
        return self.up(x + self.keep * noise)


def test_noise_is_drawn_in_the_jobs_dtype():
    assert_quiet(Job(build=Noisy).verify())
    assert found(Job(build=Noisy, plant=lambda model: setattr(model, "keep", 1.01)).verify()) == [
        ("input", "up", 0)
    ]


def test_a_run_in_which_no_output_could_be_verified_does_not_pass():
    class Jittered(nn.Linear):
        def forward(self, x):
            return super().forward(x) * random.random()

    assert Job(build=lambda: Jittered(WIDTH, 4)).verify().verdict == "inconclusive"


def test_a_kernel_without_float64_computes_in_float32():
    needs_torch("2.13")

    class Grouped(nn.Linear):
        def forward(self, x):
            return functional.grouped_mm(x, self.weight.expand(len(x), -1, -1).mT) + self.bias

    assert_quiet(Job(build=lambda: Grouped(WIDTH, 8), steps=3).verify())


def test_a_tie_that_the_job_has_lost_is_the_one_finding():
    def build():
        model = blocks(2)
        model[1].up.weight = model[0].up.weight
        return model

    def untie(model):
        model[1].up.weight = nn.Parameter(model[0].up.weight.detach().clone())

    assert_quiet(Job(build=build).verify())
    report = Job(build=build, plant=untie).verify()
    assert found(report) == [("param", "1.up.weight", 0)] and "is tied to 0.up.weight" in str(report)


def test_a_wrong_backward_after_a_wrong_forward_in_one_module_is_a_second_fault():
    def plant(model):
        model.up.register_forward_pre_hook(lambda _, args: args[0] * 1.1)
        wrong_backward("down")(model)

    assert found(Job(build=Block, plant=plant).verify()) == [("input", "up", 0), ("grad_output", "act", 0)]


def test_a_frozen_model_that_fits_does_not_stand_for_a_trained_one_that_does_not():
    class Encoded(Job):
        def _train(self, rank):
            models = {"encoder": Block().requires_grad_(False), "head": nn.Linear(WIDTH, 4)}
            with ed.watch(models):
                models["head"](models["encoder"](numbers(4, WIDTH))).sum().backward()

    with pytest.raises(ed.EasyDebugError, match=r"weight is \[4, 16\] in the run"):
        ed.verify(Encoded().record(), [Block(), nn.Linear(WIDTH, 5)])
