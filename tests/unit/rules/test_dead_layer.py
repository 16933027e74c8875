from recording import mlp
from torch import nn
from training import Loop, assert_passes, said


class Gated(Loop):
    steps = 7

    def build(self):
        model = mlp()
        model[1] = nn.ReLU()
        model[1].register_forward_pre_hook(lambda module, args: args[0] - 1e4 * (self.step in self.shut))
        return model

    def before(self, step):
        self.step = step


def test_an_output_that_becomes_constant_is_named():
    assert said(Gated(shut=range(3, 7)).check()) == [("suspicion", "dead-layer", "1", 3)]


def test_one_that_comes_back_is_quiet():
    for shut in ((), (2, 3, 4), range(5)):
        assert_passes(Gated(shut=shut).check(), "dead-layer")


def test_one_that_never_varied_is_named_if_it_starves_the_layer_before_it():
    assert said(Gated(shut=range(7)).check()) == [("suspicion", "dead-layer", "1", 0)]


def test_a_layer_that_starts_at_zero_and_waits_for_a_rate_is_quiet():
    class Waiting(Loop):
        steps = 7

        def build(self):
            model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4, bias=False), nn.Dropout())
            nn.init.zeros_(model[1].weight)
            return model

        def before(self, step):
            self.optimizer.param_groups[0]["lr"] = 0.0

    assert_passes(Waiting().check(), "dead-layer")
