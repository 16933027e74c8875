import pytest
from recording import numbers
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


def test_in_a_new_epoch_a_rank_gets_its_own_samples_and_the_others():
    class Sampled(Loop):
        world, steps = 2, 4

        def batch(self, step, micro=0):
            return numbers(6, 8, seed=[[0, 1, 1, 2], [2, 3, 3, 0]][self.rank][step])

    assert_passes(Sampled().check(ignore="replica-mismatch"), "repeated-batch")
