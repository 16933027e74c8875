import pytest
from building import build, first, is_quiet

import easy_debug as ed


def job(length):
    return lambda process: process.call(shapes=((length(process.rank),),), dtypes=("float32",))


def test_the_rank_with_another_shape_is_named_once():
    report = ed.check(build("faulty", job(lambda rank: 5 if rank == 1 else 4), world=3, steps=3))
    assert first(report) == ("collective-mismatch", "all_reduce", 0, [1]) and len(report.findings) == 1
    assert report.first.details[0] == "rank 1: all_reduce float32[5] at a.py:1"
    assert is_quiet(ed.check(build("correct", job(lambda rank: 4), world=3)))


@pytest.mark.parametrize(
    ("shapes", "is_finding"), [([(), (1,)], False), ([(4, 1), (1, 4)], False), ([(2, 3), (3, 2)], True)]
)
def test_shapes_may_differ_only_in_dims_of_size_one(shapes, is_finding):
    def script(process):
        process.call(shapes=(shapes[process.rank],), dtypes=("float32",))

    assert (ed.check(build("run", script, world=2)).first is not None) == is_finding


def test_it_explains_the_hang_that_follows_unless_it_is_silenced():
    def script(process):
        process.call("broadcast" if process.rank else "all_reduce")
        if process.rank == 0:
            process.call(hangs=True)

    run = build("run", script, world=2)
    assert [finding.code for finding in ed.check(run).findings] == ["collective-mismatch"]
    assert [finding.code for finding in ed.check(run, ignore="collective-mismatch").findings] == ["hang"]


@pytest.mark.parametrize("flags", [{"steps": "1"}, {"exclude": "all_reduce"}])
def test_filters_apply_to_the_log_and_say_what_they_left_out(flags):
    def script(process):
        process.call("barrier")
        job(lambda rank: 5 if (rank, process.step) == (1, 0) else 4)(process)

    report = ed.check(build("run", script, world=3, steps=2), **flags)
    assert report.verdict == "close" and "the filters left out 1 finding of collective-mismatch" in str(report)


def test_selecting_any_member_of_the_call_shows_its_finding():
    report = ed.check(build("run", job(lambda rank: 5 if rank == 1 else 4), world=3), ranks="0,2")
    assert first(report) == ("collective-mismatch", "all_reduce", 0, [1])


@pytest.mark.parametrize("flags", [{"steps": "9"}, {"ranks": "7"}, {"include": "nothing"}])
def test_filters_that_admit_no_call_give_no_pass(flags):
    assert ed.check(build("run", job(lambda rank: 4), world=3), **flags).exit_status == 2


@pytest.mark.parametrize("ignore", [5, [None]])
def test_an_ignore_that_is_no_text_gets_one_line(ignore):
    with pytest.raises(ed.EasyDebugError, match="give CODE"):
        ed.check(build("run", job(lambda rank: 4), world=3), ignore=ignore)
