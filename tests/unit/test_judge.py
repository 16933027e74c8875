"""The judge, on pairs that are built by hand."""

import numpy as np
import pytest
from building import values

from easy_debug.analysis.findings.evidence import Test as Held
from easy_debug.analysis.judging.judge import Judge
from easy_debug.analysis.judging.ruling import Measurement
from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.measuring.measure_pair import Task, run_task
from easy_debug.analysis.options import Options
from easy_debug.analysis.resharding import assembly
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.leaves import describe_leaf

X = values(64, 64)


def off_by(error, value=X, dtype=np.float32):
    return (value + error * np.sqrt(np.mean(value**2)) * values(*value.shape, seed=9)).astype(dtype)


def rulings(*steps, noise=None, **flags):
    """Each step is a list of a phase, a name, the source's value and the baseline's."""
    options, ruled = Options.of(**flags), []
    judge = Judge(options)
    for step, rows in enumerate(steps):
        pairs = []
        for phase, name, *sides in rows:
            fit = tuple(
                assembly.single(StoredLeaf(describe_leaf("", Dense(x)), None, value=Dense(x)), 0) for x in sides
            )
            task = Task([fit], options.bounds)
            pairs.append(Pair(step, Site(Role(phase), name), "", tasks=[task], results=[run_task(task)]))
        judge.start_step(pairs)
        ruled += [judge.rule(p, Measurement(p.tasks[0].fits[0], p.results[0].difference), noise) for p in pairs]
    return ruled


@pytest.mark.parametrize(
    ("dtype", "rounding", "fault"),
    [(np.float64, 1e-12, 1e-10), (np.float32, 1e-5, 1e-4), (np.float16, 1e-3, 1e-2)],
)
def test_the_tolerance_follows_the_coarser_dtype(dtype, rounding, fault):
    exact = X.astype(np.float64)
    assert not rulings([("output", "a", off_by(rounding, exact, dtype), exact)])[0].wrong
    assert rulings([("output", "a", off_by(fault, exact, dtype), exact)])[0].wrong


def test_an_error_may_grow_by_degrees_but_not_jump():
    growing = [("output", str(depth), off_by(2e-5 * 2**depth), X) for depth in range(4)]
    assert [ruling.wrong for ruling in rulings(growing)] == [False] * 4
    assert [ruling.wrong for ruling in rulings([growing[0], growing[3]])] == [False, True]


def test_the_forward_error_of_one_step_does_not_excuse_the_next():
    growing = [("output", str(depth), off_by(2e-5 * 2**depth), X) for depth in range(4)]
    assert rulings(growing, growing[3:])[-1].wrong


def test_a_gradient_may_differ_more_than_an_output():
    assert rulings([("output", "a", off_by(6e-5), X)])[0].wrong
    assert not rulings([("grad", "a.weight", off_by(6e-5), X)])[0].wrong


def test_one_wrong_element_is_found_under_a_small_error():
    large = values(1024, 1024)
    changed = large.copy()
    changed[3, 4] += 0.01
    (ruling,) = rulings([("output", "a", changed, large)])
    assert ruling.wrong and ruling.test is Held.ELEMENT and ruling.error < ruling.limit


def test_a_bias_gradient_that_is_all_rounding_is_judged_by_its_weights():
    bias = ("grad", "key.bias", 1e-8 * values(64, seed=1), 1e-8 * values(64, seed=2))
    assert not rulings([("grad", "key.weight", X, X), bias])[1].wrong
    assert rulings([bias])[0].wrong


@pytest.mark.parametrize(("tipped", "is_wrong"), [(2, False), (200, True)])
def test_only_a_few_elements_may_tip_at_a_kink(tipped, is_wrong):
    gradient = X.copy()
    gradient.ravel()[:tipped] = 0
    assert rulings([("output", "a", off_by(1e-6), X), ("grad_output", "a", gradient, X)])[1].wrong == is_wrong


@pytest.mark.parametrize(("update_error", "is_wrong"), [(1e-3, False), (0.5, True)])
def test_a_weight_may_differ_by_what_rounding_did_to_its_update(update_error, is_wrong):
    update = np.float32(0.1) * values(64, 64, seed=3)
    before = [("param", "a.weight", X, X), ("grad", "a.weight", off_by(1e-5), X)]
    after = [("param", "a.weight", X + off_by(update_error, update), X + update)]
    ruling = rulings(before, after)[-1]
    assert ruling.by_update and ruling.wrong == is_wrong


def test_runs_that_have_drifted_far_apart_are_no_longer_judged():
    ruled = rulings([("output", str(depth), off_by(2e-5 * 2**depth), X) for depth in range(14)])
    assert not any(ruling.wrong for ruling in ruled) and ruled[-1].drifted and not ruled[4].drifted


@pytest.mark.parametrize(
    ("flags", "error", "is_wrong"),
    [
        ({"exact": True}, 1e-6, True),
        ({"tolerance": "a=0.1"}, 1e-2, False),
        ({"tolerance": "a=1e-7"}, 1e-6, True),
        ({"atol": 0.1}, 1e-2, False),
        ({"noise": 1e-2}, 2e-2, False),
        ({"noise": 1e-2}, 5e-2, True),
    ],
)
def test_what_the_user_says_takes_the_place_of_the_dtype(flags, error, is_wrong):
    assert rulings([("output", "a", off_by(error), X)], **flags)[0].wrong == is_wrong


def test_no_tolerance_excuses_a_nan_or_another_integer():
    rows = [("output", "a", np.where(X > 3, np.nan, X), X), ("output", "a", np.arange(9), np.arange(9) % 8)]
    assert [ruling.test for ruling in rulings(rows, tolerance="a=9") if ruling.wrong] == [
        Held.NONFINITE,
        Held.EXACT,
    ]
