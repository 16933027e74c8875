import pytest
import torch
from recording import numbers
from training import Loop, assert_passes, said


class Edited(Loop):
    def between(self, step):
        self.weights[2].grad = self.edit(self.weights[2].grad)


@pytest.mark.parametrize("edit", [lambda x: x.flip(0), lambda x: x + 0.1 * numbers(4, 16)])
def test_an_edit_of_no_known_kind_is_suspected(edit):
    assert said(Edited(edit=edit).check()) == [("suspicion", "unexplained-gradient", "2.weight", 0)]


@pytest.mark.parametrize(
    "edit", [lambda x: x.clamp(-0.05, 0.05), lambda x: x * (numbers(4, 16) > 0), lambda x: x.bfloat16().float()]
)
def test_a_clamp_a_mask_and_rounding_are_known(edit):
    assert_passes(Edited(edit=edit).check(), "unexplained-gradient")


def test_a_gradient_through_an_inner_update_is_the_parameters_own():
    class MetaLearning(Loop):
        def backward(self, step):
            slopes = torch.autograd.grad(self.loss(step), self.weights, create_graph=True)
            fast = {
                name: weight - 0.4 * slope for (name, weight), slope in zip(self.model.named_parameters(), slopes)
            }
            torch.func.functional_call(self.model, fast, self.batch(step, 1)).square().mean().backward()

    assert_passes(MetaLearning().check(), "unexplained-gradient")
