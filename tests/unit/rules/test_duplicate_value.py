from building import build, first, is_quiet, values

import easy_debug as ed
from easy_debug.schema.layouts import Distinct


def job(seed):
    return lambda process: process.record("dump", "noise", values(4, seed=seed(process.rank)), layout=Distinct())


def test_each_rank_that_shares_a_distinct_value_is_named():
    report = ed.compare_ranks(build("faulty", job(lambda rank: rank // 2), world=5))
    assert first(report) == ("duplicate-value", "noise", 0, [0, 1, 2, 3])
    assert report.first.headline == "ranks 0-1 hold the same value at step 0"
    assert is_quiet(ed.compare_ranks(build("correct", job(lambda rank: rank), world=5)))
