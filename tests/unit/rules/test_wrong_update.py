import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from recording import mlp
from torch.optim.optimizer import register_optimizer_step_pre_hook
from training import Loop, assert_passes, said

COMMON = {
    "lr": st.sampled_from([1e-2, 0.1]),
    "weight_decay": st.sampled_from([0, 0.1]),
    "maximize": st.booleans(),
}
ADAM = {
    "betas": st.sampled_from([(0.9, 0.999), (0.0, 0.9), (0.5, 0.95)]),
    "eps": st.sampled_from([1e-8, 1e-2]),
    "amsgrad": st.booleans(),
}
MOMENTA = [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}, {"momentum": 0.5, "dampening": 0.3}]
OPTIMIZERS = st.one_of(
    st.tuples(st.sampled_from([torch.optim.Adam, torch.optim.AdamW]), st.fixed_dictionaries(COMMON | ADAM)),
    st.tuples(
        st.just(torch.optim.SGD), st.builds(dict.__or__, st.fixed_dictionaries(COMMON), st.sampled_from(MOMENTA))
    ),
)


class Stepping(Loop):
    dtype, twice = torch.float32, False

    def build(self):
        return mlp().to(self.dtype)

    def make_optimizer(self):
        return self.kind(self.weights + self.weights[2:3] * self.twice, **self.settings)


def moves_at_all(kind, kernel, dtype):
    """On a CPU, the fused SGD of torch 2.13 leaves most of a 16-bit weight as it is."""
    weight = torch.ones(128, dtype=dtype, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    kind([weight], 0.5, **kernel).step()
    return bool((weight < 1).all())


def test_a_kernel_is_found_out_just_if_it_is_broken():
    report = Stepping(kind=torch.optim.SGD, settings={"lr": 0.1, "fused": True}, dtype=torch.bfloat16).check()
    assert report.ok == moves_at_all(torch.optim.SGD, {"fused": True}, torch.bfloat16)


@given(
    OPTIMIZERS,
    st.sampled_from([{"foreach": False}, {"foreach": True}, {"fused": True}]),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
)
def test_torchs_optimizers_follow_their_formulas_with_any_options(optimizer, kernel, dtype):
    kind, settings = optimizer
    assume(moves_at_all(kind, kernel, dtype))
    report = Stepping(kind=kind, settings=settings | kernel, dtype=dtype).check(ignore="update-rounded-away")
    assert_passes(report, "wrong-update")


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW])
def test_a_parameter_that_is_stepped_twice_is_named(kind, dtype):
    report = Stepping(kind=kind, settings={"lr": 0.1}, dtype=dtype, twice=True).check()
    assert said(report)[0] == ("finding", "wrong-update", "2.weight", 0)


def test_a_subclass_may_mean_to_differ():
    class Shrinking(torch.optim.SGD):
        def step(self):
            super().step()
            self.param_groups[0]["params"][0].data *= 0.9

    report = Stepping(kind=Shrinking, settings={"lr": 0.1}).check()
    assert said(report) == [("suspicion", "wrong-update", "0.weight", 0)]


def test_another_optimizer_is_skipped_by_name_and_gets_the_other_rules():
    report = Stepping(kind=torch.optim.RMSprop, settings={}).check()
    assert {"code": "wrong-update", "status": "skipped", "reason": "no formula for RMSprop"} in report.checks
    assert_passes(report, "stale-gradient")


def test_settings_may_be_numpys_and_flags_may_go_back_and_forth():
    class Ascending(Stepping):
        def before(self, step):
            self.optimizer.param_groups[0]["maximize"] = step == 1

    assert_passes(
        Ascending(kind=torch.optim.SGD, settings={"lr": 0.1, "weight_decay": np.float32(0.1)}).check(),
        "wrong-update",
    )


def test_a_hook_on_all_optimizers_may_mean_to_change_the_update():
    def shrink(optimizer, args, kwargs):
        optimizer.param_groups[0]["params"][0].grad /= 2

    class Hooked(Stepping):
        def update(self, step):
            with register_optimizer_step_pre_hook(shrink):
                self.optimizer.step()

    assert Hooked(kind=torch.optim.SGD, settings={"lr": 0.1}).check().ok
