import pytest
from building import build, first, is_quiet, values

import easy_debug as ed


def all_reduce(terms_on):
    def script(process):
        call = {"group": "0", "members": "0-2", "number": 0, "reduce": "sum"}
        process.record("collective", "all_reduce", {"in.0": values(8, seed=process.rank)}, **call)
        total = sum(values(8, seed=rank) for rank in range(terms_on(process.rank)))
        process.record("collective", "all_reduce", {"out.0": total}, **call)

    return script


def test_the_rank_whose_sum_lacks_a_term_is_named():
    report = ed.check(build("faulty", all_reduce(lambda rank: 2 if rank == 1 else 3), world=3))
    assert first(report) == ("wrong-collective-result", "all_reduce", 0, [1])
    assert "the output is not the sum of the inputs" in report.first.message
    correct = ed.check(build("correct", all_reduce(lambda rank: 3), world=3))
    assert is_quiet(correct) and correct.compared == 3


@pytest.mark.parametrize("received", [0, 1])
def test_what_is_received_must_be_what_was_sent(received):
    def script(process):
        call = {"group": "0", "members": "0-1", "number": 0, "tag": 0, "peer": 1 - process.rank}
        if process.rank == 0:
            process.record("collective", "send", {"in.0": values(8)}, **call)
        else:
            process.record("collective", "recv", {"out.0": values(8, seed=received)}, **call)

    assert ed.check(build("run", script, world=2)).ok == (received == 0)
