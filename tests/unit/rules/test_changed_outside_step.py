import pytest
import torch
from training import Loop, assert_passes, said


class Validating(Loop):
    def before(self, step):
        if step == 2:
            kept = self.weights[2].detach().clone()
            self.weights[2].data *= 0.99
            self.model.train(self.in_train_mode)
            with torch.no_grad():
                self.loss(99)
            self.model.train()
            if self.restores:
                self.weights[2].data.copy_(kept)


@pytest.mark.parametrize("in_train_mode", [False, True])
def test_weights_for_a_validation_must_be_put_back(in_train_mode):
    report = Validating(in_train_mode=in_train_mode, restores=False).check()
    assert said(report) == [("suspicion", "changed-outside-step", "2.weight", 2)]
    assert_passes(Validating(in_train_mode=in_train_mode, restores=True).check(), "changed-outside-step")


def test_a_clamp_is_quiet():
    class Clamped(Loop):
        def before(self, step):
            self.weights[0].data.clamp_(-0.2, 0.2)

    assert_passes(Clamped().check(), "changed-outside-step")
