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


def test_one_that_comes_back_or_never_varied_is_quiet():
    for shut in ((), (2, 3, 4), range(7)):
        assert_passes(Gated(shut=shut).check(ignore="no-gradient"), "dead-layer")
