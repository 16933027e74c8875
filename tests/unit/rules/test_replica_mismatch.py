import numpy as np
import pytest
from building import build, first, is_quiet, values

import easy_debug as ed
from easy_debug.schema.events import ModelFacts
from easy_debug.schema.layouts import Local, Replicated


def training(is_faulty):
    def script(process):
        is_apart = is_faulty and process.rank == 2
        process.record("param", "w", values(4, 4) + (is_apart and process.step > 1), layout=Replicated())
        process.record(
            "grad", "w", values(4, 4, seed=1) * (2 if is_apart and process.step else 1), layout=Replicated()
        )

    return script


def test_the_gradient_that_comes_apart_is_the_cause_and_the_weights_follow():
    report = ed.check(build("faulty", training(True), world=3, steps=3))
    assert first(report) == ("replica-mismatch", "w", 1, [2])
    assert (report.first.phase, report.first.cause, report.first.last_equal) == ("grad", "gradient", 0)
    assert "rank 2's value is scaled: exactly 2× rank 0's" in report.first.message
    assert (len(report.findings), report.to_json()["differences"]) == (1, 3)
    assert is_quiet(ed.check(build("correct", training(False), world=3, steps=3)))


def test_after_a_silenced_finding_nothing_is_said_to_have_come_apart_first():
    def script(process):
        for name in "ab":
            process.record("param", name, values(4) + (process.rank == 2), layout=Replicated())

    report = ed.check(build("run", script, world=3), ignore="replica-mismatch=^a")
    assert (report.first.name, report.first.cause) == ("b", None)


def test_local_values_are_not_compared_and_groups_only_within_themselves():
    def script(process):
        process.record("dump", "own", values(4, seed=process.rank), layout=Local())
        pair = process.rank // 2
        process.record("dump", "shared", values(4, seed=pair), layout=Replicated(group=("0-1", "2-3")[pair]))

    report = ed.check(build("run", script, world=4))
    assert is_quiet(report) and report.compared == 2


@pytest.mark.parametrize(("weight_seed", "is_sharded"), [(lambda rank: rank, True), (lambda rank: 0, False)])
def test_a_zero_bias_is_a_shard_only_if_its_weight_is(weight_seed, is_sharded):
    def script(process):
        process.record("param", "up.weight", values(4, 4, seed=weight_seed(process.rank)))
        process.record("param", "up.bias", np.zeros(4, np.float32))
        process.record("grad", "up.bias", values(4, seed=process.rank))

    assert ed.check(build("run", script, world=2)).ok == is_sharded


def test_the_same_numbers_in_another_order_are_no_shards():
    def script(process):
        process.record("param", "w", np.roll(values(16), process.rank))

    assert first(ed.check(build("run", script, world=2))) == ("replica-mismatch", "w", 0, [0, 1])


def test_a_model_that_is_never_called_counts_once_it_changes_or_if_it_is_a_spoilt_copy():
    def job(weights):
        def script(process):
            process.event(ModelFacts(data_only=True))
            process.record(
                "param", "idle.Net.weight", weights(process), is_eval=True, incidental=True, module="idle.Net"
            )

        return script

    def own_draw(process):
        return values(8, 8, seed=process.rank)

    forgotten = ed.check(build("forgotten", job(own_draw), world=2, steps=2))
    assert forgotten.ok and "never called and never changed" in forgotten.warnings[0]
    average = build("average", job(lambda process: own_draw(process) + process.step / 100), world=2, steps=2)
    assert first(ed.check(average)) == ("replica-mismatch", "idle.Net.weight", 1, [0, 1])
    spoilt = build("spoilt", job(lambda process: values(8, 8) + process.rank / 100), world=2, steps=2)
    assert first(ed.check(spoilt))[2] == 0
    assert (
        ed.compare_runs(build("other", job(lambda _: values(8, 8, seed=5)), world=2, steps=2), "forgotten").first
        is None
    )
