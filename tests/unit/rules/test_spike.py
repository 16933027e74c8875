import pytest
from building import build, values
from training import Loop, assert_passes, said

import easy_debug as ed


class Disturbed(Loop):
    steps, rate, data, weight = 18, 1e-2, 1, 1

    def before(self, step):
        self.optimizer.param_groups[0]["lr"] = self.rate if step == 14 else 1e-2
        self.weights[2].data *= self.weight if step == 14 else 1

    def batch(self, step, micro=0):
        return super().batch(step) * (self.data if step == 14 else 1)


@pytest.mark.parametrize(
    ("disturbance", "name", "step", "cause"),
    [
        ({"rate": 3.0}, "0.weight", 15, "at step 14, the rate went from 0.01 to 3"),
        ({"data": 100}, "", 14, "which leaves the batch"),
        ({"weight": 30}, "2.weight", 14, "the weight 2.weight was changed outside the optimizer"),
    ],
)
def test_the_first_tensor_is_named_with_what_changed(disturbance, name, step, cause):
    report = Disturbed(**disturbance).check(detailed=True, ignore="changed-outside-step")
    assert said(report) == [("suspicion", "spike", name, step)] and cause in str(report)


def test_a_steady_run_is_quiet():
    assert_passes(Disturbed(steps=60).check(), "spike")


@pytest.mark.parametrize("ranks", [[1], [0, 2], [0, 1, 2]])
def test_each_rank_that_leaps_is_named_and_no_other(ranks):
    class OnSomeRanks(Loop):
        steps, world = 15, 3

        def batch(self, step, micro=0):
            return super().batch(step) * (100 if step == 14 and self.rank in ranks else 1)

    (spike,) = (each for each in OnSomeRanks().check().suspicions if each.code == "spike")
    assert (spike.step, list(spike.ranks)) == (14, ranks)


def test_a_weight_is_not_said_to_leap_on_the_ranks_where_only_its_gradient_does():
    def step(process):
        leap = 30 if process.step == 14 else 1
        process.record("param", "w", values(4) * (leap if process.rank == 2 else 1))
        process.record("grad", "w", values(4) * leap, optimizer=0)

    (spike,) = (
        each for each in ed.check(build("run", step, world=4, steps=15)).suspicions if each.code == "spike"
    )
    assert (spike.phase, list(spike.ranks)) == ("param", [2])
