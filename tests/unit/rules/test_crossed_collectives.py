from building import build, first, is_quiet

import easy_debug as ed


def job(lines):
    def script(process):
        for line in lines(process.rank):
            process.call(line=f"a.py:{line}")

    return script


def test_ranks_that_use_each_others_lines_in_another_order_are_named():
    report = ed.check(build("faulty", job(lambda rank: (2, 1) if rank == 2 else (1, 2)), world=3))
    assert (*first(report), report.first.source) == ("crossed-collectives", "all_reduce", 0, [2], "a.py:2")
    assert is_quiet(ed.check(build("correct", job(lambda rank: (1, 2)), world=3)))


def test_a_branch_on_rank_is_one_warning():
    report = ed.check(build("run", job(lambda rank: [min(rank, 1)]), world=3, steps=3))
    assert report.ok and len(report.warnings) == 1 and "as with a branch on rank" in report.warnings[0]
