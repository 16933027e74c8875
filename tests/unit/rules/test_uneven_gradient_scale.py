"""Shards need real ranks, and are in the gallery."""

from torch.nn.utils import clip_grad_norm_
from training import Loop, assert_passes, said


class Clipping(Loop):
    def backward(self, step):
        for micro in range(3):
            self.loss(step, micro).backward()
            if self.each_pass or micro == 2:
                clip_grad_norm_(self.weights, 0.1)


def test_clipping_after_each_pass_weighs_the_passes_unevenly():
    report = Clipping(each_pass=True).check()
    assert said(report) == [("suspicion", "uneven-gradient-scale", "0.weight", 0)]
    assert "micro-batches of step 0 count unlike each other" in str(report)
    assert_passes(Clipping(each_pass=False).check(), "uneven-gradient-scale")


def test_one_parameter_that_is_not_divided_is_named():
    class Divided(Loop):
        def between(self, step):
            for weight in self.weights[:-1]:
                weight.grad /= 4

    report = Divided().check()
    assert said(report) == [("suspicion", "uneven-gradient-scale", "2.bias", 0)]
    assert "scaled by 4 times as much" in str(report)


def test_in_bfloat16_not_every_norm_passes_for_a_threshold():
    class Scaled(Loop):
        def build(self):
            return super().build().bfloat16()

        def between(self, step):
            self.weights[2].grad *= 0.13

    assert said(Scaled().check()) == [("suspicion", "uneven-gradient-scale", "2.weight", 0)]
