from recording import mlp
from torch import nn
from training import Loop, assert_passes, said


class Detached(Loop):
    frozen, until = False, 99

    def build(self):
        model = mlp()
        model[0].requires_grad_(not self.frozen)
        model[1].register_forward_hook(lambda module, args, x: x.detach() if self.step < self.until else x)
        return model

    def before(self, step):
        self.step = step


def test_parameters_behind_a_detach_share_one_finding():
    report = Detached().check()
    assert said(report) == [("finding", "no-gradient", "0.weight", 0)]
    assert "also 1 other parameter: 0.bias" in str(report)


def test_frozen_parameters_and_a_late_gradient_are_quiet():
    assert_passes(Detached(frozen=True).check(), "no-gradient")
    assert_passes(Detached(until=2).check(), "no-gradient")


def test_a_module_that_is_never_called_is_quiet():
    class Spare(Loop):
        def build(self):
            model = mlp()
            model[1].spare = nn.Linear(2, 2)
            return model

    assert_passes(Spare().check(), "no-gradient")


def test_ignoring_one_name_leaves_the_others():
    assert said(Detached().check(ignore="no-gradient=weight")) == [("finding", "no-gradient", "0.bias", 0)]


def test_some_of_the_steps_do_not_show_that_it_never_comes():
    assert said(Detached(until=2).check(steps="0-1")) == [("suspicion", "no-gradient", "0.weight", 0)]
