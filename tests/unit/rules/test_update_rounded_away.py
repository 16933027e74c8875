import torch
from recording import mlp
from training import Loop, assert_passes, said


class Coarse(Loop):
    def build(self):
        return mlp().to(self.dtype)

    def make_optimizer(self):
        return torch.optim.AdamW(self.weights, self.rate)


def test_bfloat16_swallows_a_small_rate():
    assert said(Coarse(dtype=torch.bfloat16, rate=1e-5).check()) == [
        ("suspicion", "update-rounded-away", "0.weight", 0)
    ]
    assert_passes(Coarse(dtype=torch.float32, rate=1e-5).check(), "update-rounded-away")
    assert_passes(Coarse(dtype=torch.bfloat16, rate=1e-2).check(), "update-rounded-away")


def test_a_rate_that_is_always_zero_is_no_pass():
    report = Coarse(dtype=torch.float32, rate=0.0).check()
    assert said(report) == []
    for code in ("update-rounded-away", "wrong-update"):
        assert {"code": code, "status": "skipped", "reason": "the rate was 0 at every step"} in report.checks
