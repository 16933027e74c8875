from building import build, is_quiet

import easy_debug as ed


def job(last):
    return lambda process: process.call(waited=0.001 if process.rank == last(process.step) else 0.1)


def test_a_rank_that_is_always_last_is_a_warning_and_taking_turns_is_not():
    report = ed.check(build("slow", job(lambda step: 2), world=3, steps=12))
    assert report.ok and report.warnings[0].startswith("rank 2 is a straggler: it came last to 12 of the 12")
    assert is_quiet(ed.check(build("even", job(lambda step: step % 3), world=3, steps=12)))


def test_only_the_chosen_steps_count():
    assert is_quiet(ed.check(build("slow", job(lambda step: 2), world=3, steps=12), steps="0-2"))
