from hypothesis import given, settings
from hypothesis import strategies as st
from training import Loop, assert_passes, said


class Accumulating(Loop):
    steps, passes, cleared_before = 2, 3, None

    def backward(self, step):
        for micro in range(self.passes):
            if micro == self.cleared_before:
                self.clear(step)
            (self.loss(step, micro) / self.passes).backward()


@settings(max_examples=10)
@given(st.integers(3, 6).flatmap(lambda passes: st.tuples(st.just(passes), st.integers(2, passes - 1))))
def test_the_passes_before_a_zero_grad_are_named(drawn):
    passes, cleared = drawn
    report = Accumulating(passes=passes, cleared_before=cleared).check()
    assert said(report) == [("suspicion", "lost-gradient", "0.weight", 0)]
    assert f"backward passes 0-{cleared - 1} of {passes} made" in report.suspicions[0].headline


def test_accumulation_is_quiet():
    assert_passes(Accumulating(cleared_before=0).check(), "lost-gradient")


def test_zero_grad_just_before_the_step_loses_all():
    class Emptied(Loop):
        between = Loop.clear

    assert said(Emptied().check()) == [("suspicion", "lost-gradient", "0.weight", 0)]
