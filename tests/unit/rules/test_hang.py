import pytest
from building import build, first, is_quiet

import easy_debug as ed


def stops(how):
    def script(process):
        process.call()
        if process.rank == 1:
            how(process)
        else:
            process.call(line="a.py:2", hangs=True)

    return script


@pytest.mark.parametrize(
    ("how", "cause", "source"),
    [
        (lambda process: process.kill(), "absent", "a.py:2"),
        (lambda process: None, "absent", "a.py:2"),
        (lambda process: process.fail("KeyError", "a.py:9"), "exception", "a.py:9"),
    ],
)
def test_the_rank_that_never_came_is_named(how, cause, source):
    report = ed.check(build("run", stops(how), world=3))
    assert (*first(report), report.first.cause, report.first.source) == (
        "hang",
        "all_reduce",
        0,
        [1],
        cause,
        source,
    )
    assert len(report.findings) == 1


def test_calls_that_all_complete_are_quiet():
    assert is_quiet(ed.check(build("run", lambda process: process.call(), world=3, steps=3)))


def test_a_cycle_is_told_from_those_who_wait_for_it():
    def script(process):
        group, members = [("a", "0-1"), ("b", "0-1"), ("c", "0,2")][process.rank]
        process.call(group=group, members=members, hangs=True)

    report = ed.check(build("run", script, world=3))
    assert (report.first.cause, report.first.ranks) == ("cycle", [0, 1])


def test_where_all_came_nobody_is_blamed_and_nothing_passes():
    report = ed.check(build("run", lambda process: process.call(hangs=True), world=2))
    assert report.verdict == "inconclusive" and report.warnings[0].startswith("every member came to all_reduce")


def test_a_silenced_hang_is_still_no_pass():
    assert ed.check(build("run", stops(lambda process: process.kill()), world=3), ignore="hang").exit_status == 2


def test_a_thousand_ranks_fit_a_screen_and_the_log_is_bounded(monkeypatch, tmp_path):
    monkeypatch.setattr("easy_debug.store.runs.collective_log.SEGMENT_BYTES", 600)

    def script(process):
        if (process.rank, process.step) == (700, 20):
            process.kill()
        else:
            process.call("barrier", hangs=process.step == 20)

    report = ed.check(build("run", script, world=1024, steps=21))
    assert report.first.ranks == [700] and len(str(report).splitlines()) < 12
    assert len(list(tmp_path.glob("run/rank_00000/collectives-*"))) == 3
