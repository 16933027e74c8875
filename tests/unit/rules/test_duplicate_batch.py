import numpy as np
from building import build, first, is_quiet, values

import easy_debug as ed
from easy_debug.schema.events import ModelFacts, OptimizerFacts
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


def sampling(seed, sampled=True, trains=False):
    def script(process):
        process.event(ModelFacts({Axis.DATA: "0-1"}))
        process.record("rng", "rng", {"cpu": values(8, seed=seed(process.rank))})
        process.record("tokens", "generate", values(2, 8).argsort(), sampled=sampled)
        if trains:
            process.event(OptimizerFacts(0, 0, "SGD", "", [], []))
            process.record("input", "", values(4, 8, seed=process.rank), root="train")

    return script


def test_ranks_that_draw_the_same_samples_are_named():
    report = ed.check(build("faulty", sampling(lambda rank: 0), world=2))
    assert first(report) == ("duplicate-batch", "generate", 0, [0, 1])
    assert report.first.headline == "ranks 0-1 draw the same samples in generate() at step 0"


def test_greedy_tokens_and_those_of_other_seeds_may_be_equal():
    assert is_quiet(ed.check(build("greedy", sampling(lambda rank: 0, sampled=False), world=2)))
    assert is_quiet(ed.check(build("sure", sampling(lambda rank: rank), world=2)))


def test_equal_samples_beside_training_on_other_data_are_one_suspicion():
    report = ed.check(build("logging", sampling(lambda rank: 0, trains=True), world=2, steps=2))
    assert report.ok and [each.code for each in report.suspicions] == ["duplicate-batch"]
