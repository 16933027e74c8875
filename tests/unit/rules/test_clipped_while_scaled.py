import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from training import Loop, assert_passes, said


class Scaled(Loop):
    def make_optimizer(self):
        self.scaler = torch.amp.GradScaler("cpu")
        return torch.optim.AdamW(self.weights, 1e-2, fused=self.fused)

    def backward(self, step):
        self.scaler.scale(self.loss(step)).backward()

    def update(self, step):
        if self.unscales:
            self.scaler.unscale_(self.optimizer)
        self.clip(self.weights, 0.1)
        self.scaler.step(self.optimizer)
        self.scaler.update()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clip", [clip_grad_norm_, clip_grad_value_])
def test_clipping_must_follow_unscale(clip, fused):
    report = Scaled(clip=clip, fused=fused, unscales=False).check()
    assert said(report) == [("finding", "clipped-while-scaled", "0.weight", 0)]
    assert "which is 0.1 over the loss scale of 65,536" in str(report)
    assert_passes(Scaled(clip=clip, fused=fused, unscales=True).check(), "clipped-while-scaled")


def test_a_division_by_a_large_number_is_no_clipping():
    def divide(weights, threshold):
        for weight in weights:
            weight.grad /= 5000

    assert_passes(
        Scaled(clip=divide, fused=False, unscales=True, steps=80).check(ignore="spike"), "clipped-while-scaled"
    )
