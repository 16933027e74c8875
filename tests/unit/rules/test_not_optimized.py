import torch
from torch import nn
from training import Loop, assert_passes, said


class NewHead(Loop):
    def make_optimizer(self):
        early = super().make_optimizer()
        self.model[2] = nn.Linear(16, 4)
        return early if self.is_early else super().make_optimizer()


class LeftOut(Loop):
    by_hand = False

    def make_optimizer(self):
        return torch.optim.AdamW(self.weights[:2])

    def clear(self, step):
        for weight in self.weights[2:] if self.by_hand else ():
            weight.data -= 0.1 * weight.grad
        self.model.zero_grad()


def test_a_parameter_that_replaced_one_of_the_optimizers_is_a_finding():
    assert said(NewHead(is_early=True).check()) == [("finding", "not-optimized", "2.weight", 0)]
    assert_passes(NewHead(is_early=False).check(), "not-optimized")


def test_one_that_is_merely_left_out_is_a_suspicion_unless_the_job_updates_it():
    assert said(LeftOut().check()) == [("suspicion", "not-optimized", "2.weight", 0)]
    assert_passes(LeftOut(by_hand=True).check(), "not-optimized")
