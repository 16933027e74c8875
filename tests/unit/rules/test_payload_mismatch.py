import numpy as np
from building import build, first, is_quiet, values

import easy_debug as ed


def job(count=lambda rank: 10, factor=1.0, later=1.0):
    def script(process):
        process.record("output", "head", values(8, 8) * np.float32(factor))
        sums = np.array([3.5, count(process.rank)], np.float32)
        process.record("collective", "all_reduce", {"in.0": sums}, incidental=True, extra=True)
        process.record("grad", "weight", values(8, 8) * np.float32(later))

    return script


def compared(name, script, **flags):
    return ed.compare_runs(build(name, script, world=2), build(f"{name}-baseline", job(), world=2), **flags)


def test_a_metric_that_one_rank_counts_otherwise_is_named():
    assert first(compared("faulty", job(lambda rank: 10 + rank))) == ("payload-mismatch", "all_reduce", 0, [1])
    assert is_quiet(compared("correct", job()))


def test_it_does_not_stand_before_a_fault_in_training():
    report = compared("both", job(lambda rank: 11, later=2))
    assert (report.first.name, report.first.phase) == ("weight", "grad")


def test_after_rounding_a_count_may_tip_and_is_said_not_to_be_compared():
    report = compared("rounded", job(lambda rank: 11, factor=1 + 1e-6))
    assert report.verdict == "close" and "not compared: collective" in str(report)


def test_fractions_that_differ_on_all_ranks_may_be_timings_and_warn():
    report = compared("timed", job(lambda rank: 10.25 + rank))
    assert report.verdict == "close" and "as a timing would" in report.warnings[0]
    assert first(compared("one", job(lambda rank: 10 + rank / 4)))[3] == [1]


def test_calls_that_one_line_makes_for_different_callers_are_not_compared():
    def calling(callers, count):
        return lambda process: process.record(
            "collective", "all_reduce", {"in.0": np.array(count)}, incidental=True, callers=callers
        )

    baseline = build("baseline", calling("log", 6))
    assert ed.compare_runs(build("other", calling("setup", 0)), baseline).first is None
    assert ed.compare_runs(build("same", calling("log", 0)), baseline).first.code == "payload-mismatch"
