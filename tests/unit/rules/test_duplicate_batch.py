import numpy as np
from building import build, first, is_quiet, values

import easy_debug as ed
from easy_debug.schema.events import ModelFacts
from easy_debug.schema.layouts import Axis


def job(batch):
    def script(process):
        process.event(ModelFacts({Axis.DATA: "0-2"}))
        process.record("input", "", batch(process.rank), root="train")

    return script


def test_ranks_with_the_same_batch_are_named():
    faulty = build("faulty", job(lambda rank: values(4, 8, seed=min(rank, 1))), world=3)
    assert first(ed.check(faulty)) == ("duplicate-batch", "", 0, [1, 2])
    correct = build("correct", job(lambda rank: values(4, 8, seed=rank)), world=3)
    assert is_quiet(ed.check(correct))


def test_a_constant_input_may_be_equal_by_chance():
    assert is_quiet(ed.check(build("run", job(lambda rank: np.ones((4, 8))), world=3)))


def test_only_the_first_of_many_steps_is_listed():
    report = ed.check(build("run", job(lambda rank: values(4, 8)), world=3, steps=5))
    assert (len(report.findings), report.to_json()["differences"]) == (1, 5)
