import pytest
import torch
from recording import mlp
from training import Loop, assert_passes, said


class Uncleared(Loop):
    dtype, threshold, kept = torch.float32, 1e9, 1.0

    def build(self):
        return mlp().to(self.dtype)

    def between(self, step):
        torch.nn.utils.clip_grad_norm_(self.weights, self.threshold)

    def clear(self, step):
        for weight in self.weights:
            weight.grad.mul_(self.kept)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("threshold", [1e9, 0.5])
def test_a_gradient_that_is_never_cleared_is_found_at_the_second_step(dtype, threshold):
    report = Uncleared(dtype=dtype, threshold=threshold).check()
    assert said(report) == [("finding", "stale-gradient", "0.weight", 1)]
    assert str(report).startswith("FAULT  the gradient at step 1 still holds step 0's; was zero_grad called?")
    assert_passes(Uncleared(dtype=dtype, threshold=threshold, kept=0.0).check(), "stale-gradient")


def test_a_part_that_is_kept_may_be_meant():
    assert said(Uncleared(kept=0.3).check()) == [("suspicion", "stale-gradient", "0.weight", 1)]


def test_one_step_alone_does_not_pass():
    report = Uncleared().check(steps=2)
    assert {"code": "stale-gradient", "status": "skipped", "reason": "no two steps in a row"} in report.checks
    assert "it may hold the gradient of the step before" in str(report)
