import pytest
from training import Loop, assert_passes, said


def check(order):
    class Ordered(Loop):
        steps = len(order)

        def batch(self, step, micro=0):
            return super().batch(int(order[step]))

    return Ordered().check()


@pytest.mark.parametrize(("order", "step"), [("001122", 1), ("012013", 3), ("0000", 1)])
def test_a_batch_that_comes_again_too_early_is_named(order, step):
    assert said(check(order)) == [("suspicion", "repeated-batch", "", step)]


@pytest.mark.parametrize("order", ["012345", "012012", "012201"])
def test_epochs_are_quiet(order):
    assert_passes(check(order), "repeated-batch")
