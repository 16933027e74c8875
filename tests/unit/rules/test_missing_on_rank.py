from building import build, first, is_quiet

import easy_debug as ed


def job(skips):
    def script(process):
        process.record("dump", "always", 1)
        if not skips(process):
            process.record("dump", "loss", 1)

    return script


def test_a_record_that_a_rank_makes_at_other_times_is_missing():
    faulty = build("faulty", job(lambda process: (process.rank, process.step) == (1, 1)), world=3, steps=3)
    assert first(ed.check(faulty)) == ("missing-on-rank", "loss", 1, [1])
    assert is_quiet(ed.check(build("correct", job(lambda process: False), world=3, steps=3)))


def test_one_that_it_never_makes_is_a_warning():
    report = ed.check(build("run", job(lambda process: process.rank > 0), world=3, steps=3))
    assert report.ok and report.warnings == ["ranks 1-2 never recorded loss"]


def test_a_filter_on_a_leaf_still_sees_that_its_record_is_missing():
    def script(process):
        if (process.rank, process.step) != (1, 1):
            process.record("dump", "weights", {"up": 1, "down": 2})

    assert first(ed.check(build("run", script, world=2, steps=2), include="up"))[0] == "missing-on-rank"


def test_the_collective_that_an_early_rank_left_behind_comes_first():
    def script(process):
        if process.step == 0 or process.rank == 0:
            process.record("dump", "loss", 1)
            process.call(hangs=process.step == 1)

    report = ed.check(build("run", script, world=2, steps=2))
    assert [finding.code for finding in report.findings] == ["hang", "missing-on-rank"]
