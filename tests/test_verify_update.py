"""What `verify` finds in the parameters' gradients and in the update."""

import pytest
import torch
from torch import nn, optim
from verifying import Job, assert_quiet, found, skipped

import easy_debug as ed
from easy_debug.schema.roles import WATCHED_ROLES


class Signed(optim.Optimizer):
    """Home-made, and not elementwise."""

    def __init__(self, parameters, decay=0.9):
        super().__init__(parameters, {"lr": 1e-2})
        self.decay = decay

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                mean.lerp_(weight.grad, 1 - self.decay)
                weight -= group["lr"] * mean / mean.norm()


def matrices(model):
    return [each for each in model.parameters() if each.dim() == 2]


OPTIMIZERS = {
    "SGD": lambda model: optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "NAdam": lambda model: optim.NAdam(model.parameters()),
    "Adagrad": lambda model: optim.Adagrad(model.parameters(), initial_accumulator_value=0.1),
    "RMSprop": lambda model: optim.RMSprop(model.parameters(), centered=True),
    "Adafactor": lambda model: optim.Adafactor(model.parameters()),
    "Muon": lambda model: optim.Muon(matrices(model), 0.02),
    "Signed": lambda model: Signed(model.parameters()),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimizer_is_stepped(name):
    if not (hasattr(optim, name) or name == "Signed"):
        pytest.skip(f"this torch has no {name}")

    def with_rate_doubled_unseen(model):
        optimizer = OPTIMIZERS[name](model)
        weight, kept = model[1].up.weight, []
        optimizer.register_step_pre_hook(lambda *_: kept.append(weight.detach().clone()))
        optimizer.register_step_post_hook(lambda *_: weight.data.lerp_(kept[-1], 0.5) is None or None)
        return optimizer

    job = Job(optimizer=OPTIMIZERS[name], steps=3)
    assert_quiet(job.verify())
    job.jobs_optimizer = with_rate_doubled_unseen
    report = job.verify()
    assert found(report) == [("update", "1.up.weight", 0)] and "made 50% of it" in report.first.message


def test_a_wrong_moment_shows_in_the_update_that_uses_it():
    job = Job(optimizer=OPTIMIZERS["Signed"], jobs_optimizer=lambda model: Signed(model.parameters(), 0.5))
    assert found(job.verify()) == [("update", "0.norm.weight", 1)]


def test_the_rate_and_a_scheduled_setting_are_the_jobs_and_another_setting_is_a_finding():
    def after(model, optimizer):
        optimizer.param_groups[0].update(lr=3e-3, betas=(0.8, 0.999))

    assert_quiet(Job(after=after, jobs_optimizer=lambda model: optim.AdamW(model.parameters(), 0.05)).verify())
    report = Job(jobs_optimizer=lambda model: optim.AdamW(model.parameters(), 1e-2, eps=1e-6)).verify()
    assert found(report) == [("optimizer", "optimizer", 0)] and "eps of 0.norm.weight 1e-06 against 1e-08" in str(
        report
    )


def test_another_class_of_optimizer_is_named():
    report = Job(jobs_optimizer=lambda model: optim.Adam(model.parameters(), 1e-2, weight_decay=0.01)).verify()
    assert report.first.phase == "update" and "Adam against AdamW" in report.first.message


def test_a_run_that_starts_late_is_judged_on_samples_or_on_whole_moments():
    late = {"steps": 5, "settings": {"steps": "3-4"}}
    assert_quiet(Job(**late).verify())
    other = Job(**late, jobs_optimizer=lambda model: optim.AdamW(model.parameters(), 1e-2, maximize=True))
    assert found(other.verify()) == [("update", "0.norm.weight", 3)]
    job = Job(**late, optimizer=OPTIMIZERS["Signed"])
    report = job.verify()
    assert (
        report.ok
        and "update of 0.up.weight" in skipped(report)
        and "name optimizer_state in --phases" in skipped(report)
    )
    job.phases = [role.phase for role in WATCHED_ROLES]
    assert_quiet(job.verify())


def test_a_change_to_one_weight_after_the_update_is_a_finding_and_a_clamp_is_none():
    assert_quiet(Job(after=lambda model, _: model[0].up.weight.clamp_(-0.2, 0.2)).verify())
    job = Job(dtype=torch.bfloat16, after=lambda model, _: model[0].up.weight.mul_(1.005))
    assert found(job.verify()) == [("update", "0.up.weight", 0)]


def test_one_element_that_changes_after_the_update_is_found():
    def after(model, optimizer):
        model[0].up.weight[3, 2] += 0.01

    assert found(Job(after=after).verify()) == [("update", "0.up.weight", 0)]


@pytest.mark.parametrize(
    "clip",
    [
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
        lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.003),
        lambda model: [nn.utils.clip_grad_norm_(block.parameters(), 0.01) for block in model],
    ],
    ids=["norm", "value", "layer"],
)
def test_clipping_is_no_fault_and_hides_none(clip):
    job = Job(between=lambda model, _: clip(model))
    assert_quiet(job.verify())
    job.between = lambda model, _: (model[1].up.weight.grad.add_(1e-3), clip(model))
    assert ("grad", 0) in [(phase, step) for phase, _, step in found(job.verify())]


@pytest.mark.parametrize("factor", [0.0, -1.0])
def test_gradients_that_are_all_zero_or_reversed_are_found(factor):
    job = Job(between=lambda model, _: [each.grad.mul_(factor) for each in model.parameters()])
    assert found(job.verify()) == [("grad", "0.norm.weight", 0)]


def test_the_report_tells_a_wrong_backward_pass_from_what_is_done_after_it():
    early = Job(plant=lambda model: model[1].up.weight.register_hook(lambda gradient: 1.5 * gradient)).verify()
    late = Job(between=lambda model, _: model[1].up.weight.grad.mul_(1.5)).verify()
    assert found(early) == found(late) == [("grad", "1.up.weight", 0)]
    assert (early.first.cause, late.first.cause) == ("backward", "gradient")


def test_half_a_percent_in_a_norms_gradient_is_found_though_its_sum_rounds_by_more():
    class Long(Job):
        dtype, steps = torch.bfloat16, 1

        def loss(self, model, x):
            return super().loss(model, torch.cat([x, x.flip(-1), x.roll(1, -1), x.roll(5, -1)]))

    job = Long(between=lambda model, _: model[1].norm.weight.grad.mul_(1.005))
    assert found(job.verify()) == [("grad", "1.norm.weight", 0)]


def test_without_an_optimizer_the_terms_are_judged():
    job = Job(optimizer=lambda model: None)
    assert_quiet(job.verify())
    job.plant = lambda model: model[1].up.weight.register_hook(lambda gradient: 1.01 * gradient)
    assert found(job.verify()) == [("local_grad", "1.up.weight", 0)]


def test_without_the_references_optimizer_the_update_is_skipped():
    job = Job()
    report = ed.verify(job.record(), job.reference()[0])
    assert report.verdict == "close" and "no optimizer of the reference holds it" in skipped(report)


def test_a_weight_that_the_loss_uses_itself_is_skipped():
    job = Job(loss=lambda model, x: model(x).square().mean() + model[0].up.weight.abs().sum())
    report = job.verify()
    assert report.ok and skipped(report) == "grad of 0.up.weight: the loss uses this weight outside the model"


def test_moments_that_the_job_changes_and_weights_that_it_freezes_are_suspected():
    def after(model, optimizer):
        optimizer.state[model[0].up.weight]["exp_avg"].mul_(-5)

    for job, suspected in (
        (Job(after=after), ("optimizer_state", "0.up.weight", 1)),
        (Job(plant=lambda model: model[1].up.requires_grad_(False)), ("grad", "1.up.weight", 0)),
    ):
        report = job.verify()
        assert report.ok and [(each.phase, each.name, each.step) for each in report.suspicions] == [suspected]


def test_a_run_whose_every_step_overflowed_does_not_pass():
    class Scaled(Job):
        def _train(self, rank):
            model, scaler = self.build(), torch.amp.GradScaler("cpu", 2.0**40, backoff_factor=2.0**-30)
            with ed.watch(model, optimizer := self.optimizer(model)):
                for _ in range(2):
                    with torch.autocast("cpu", torch.float16):
                        scaler.scale(self.loss(model, torch.randn(8, 16))).backward()
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()

    assert_quiet(Scaled().verify())
    report = Scaled().verify(steps="0")
    assert report.verdict == "inconclusive" and "Record later steps" in str(report)


def test_a_backward_pass_that_was_not_recorded_is_skipped():
    assert skipped(Job(phases="param,input,output").verify()).startswith("the backward pass:")


def test_the_hooks_of_an_optimizer_that_is_handed_in_do_not_run():
    job, calls = Job(), []
    model, optimizer = job.reference()
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    assert ed.verify(job.record(), model, optimizer).ok and calls == []
