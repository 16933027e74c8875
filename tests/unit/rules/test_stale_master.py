import torch
from recording import mlp
from training import Loop, assert_passes, said


class Masters(Loop):
    copies_back, loads_at, validates = True, None, False

    def build(self):
        return mlp().bfloat16()

    def make_optimizer(self):
        self.masters = [weight.detach().float() for weight in self.weights]
        return torch.optim.AdamW(self.masters, 1e-2)

    def before(self, step):
        if step == self.loads_at:
            self.weights[2].data *= 2
            if self.validates:
                with torch.no_grad():
                    self.loss(99)
                self.weights[2].data /= 2

    def between(self, step):
        for weight, master in zip(self.weights, self.masters):
            master.grad, weight.grad = weight.grad.float(), None

    def clear(self, step):
        for weight, master in zip(self.weights, self.masters) if self.copies_back else ():
            weight.data.copy_(master)


def test_a_weight_that_was_loaded_after_its_master_is_named():
    report = Masters(loads_at=1).check()
    assert said(report) == [("finding", "stale-master", "2.weight", 1)] and "overwrites the weight" in str(report)
    assert_passes(Masters().check(), "stale-master")


def test_masters_that_are_never_copied_back_are_found():
    report = Masters(copies_back=False).check()
    assert said(report) == [("finding", "stale-master", "0.weight", 1)] and "copied back" in str(report)


def test_weights_that_are_swapped_in_for_a_validation_are_quiet():
    assert_passes(Masters(loads_at=1, validates=True).check(), "stale-master")


def test_a_pass_without_gradients_in_each_step_hides_nothing():
    class WithReference(Masters):
        def backward(self, step):
            with torch.no_grad():
                self.loss(step)
            super().backward(step)

    assert said(WithReference(loads_at=1).check()) == [("finding", "stale-master", "2.weight", 1)]


def test_weights_may_be_their_masters_quantised():
    class Quantised(Masters):
        def clear(self, step):
            for weight, master in zip(self.weights, self.masters):
                weight.data.copy_((master * 64).round() / 64)

    assert_passes(Quantised(steps=5).check(), "stale-master")
