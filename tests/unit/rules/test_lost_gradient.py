import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from recording import mlp, numbers, record
from training import Loop, assert_passes, said

import easy_debug as ed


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


def adversaries(clears_between_passes):
    """Each model has its own watcher, and the critic makes three steps for each of the generator's."""

    def train(rank):
        generator, critic = (
            mlp(),
            torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1)),
        )
        generators, critics = (torch.optim.Adam(model.parameters()) for model in (generator, critic))
        with ed.watch(generator, generators), ed.watch({"critic": critic}, critics):
            for step in range(9):
                critics.zero_grad()
                critic(numbers(6, 4, seed=step)).square().mean().backward()
                if clears_between_passes:
                    critics.zero_grad()
                critic(numbers(6, 4, seed=100 + step)).exp().mean().backward()
                critics.step()
                if step % 3 == 2:
                    generators.zero_grad()
                    critic(generator(numbers(6, 8, seed=step))).mean().backward()
                    generators.step()

    return ed.check(record(f"clears-{clears_between_passes}", train, level="fingerprint", strict=1))


def test_what_was_made_for_another_models_turn_may_be_thrown_away():
    assert_passes(adversaries(clears_between_passes=False), "lost-gradient")
    assert [each[:2] for each in said(adversaries(clears_between_passes=True))] == [("suspicion", "lost-gradient")]
