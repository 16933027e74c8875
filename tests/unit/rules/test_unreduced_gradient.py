from training import Loop, assert_passes, said


class Reduced(Loop):
    world = 3

    def between(self, step):
        parts = [self.gradients_of(rank, step) for rank in range(self.world)]
        for weight, *terms in zip(self.weights, *parts):
            weight.grad = sum(share * term for share, term in zip(self.shares, terms))


def test_the_ranks_that_a_gradient_holds_are_named():
    report = Reduced(shares=(0.5, 0.5, 0)).check()
    assert said(report) == [("finding", "unreduced-gradient", "0.weight", 0)]
    assert "holds only what ranks 0-1 made" in str(report)


def test_the_factor_of_a_mean_is_told():
    report = Reduced(shares=(1 / 3,) * 3).check()
    assert_passes(report, "unreduced-gradient")
    assert "the sum of what backward made, divided by 3 (the mean over ranks)\n" in str(report)


def test_a_mean_may_weigh_the_ranks():
    assert_passes(Reduced(shares=(0.5, 0.3, 0.2)).check(), "unreduced-gradient")


def test_a_factor_that_holds_in_only_some_updates_says_so():
    class Weighed(Reduced):
        def before(self, step):
            self.shares = (0.5, 0.3, 0.2) if step else (1 / 3,) * 3

    assert "in 1 of 3 updates, the optimizer was given the sum" in str(Weighed().check())
