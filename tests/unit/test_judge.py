"""The judge, on runs that are built by hand."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pytest
from building import build, values

import easy_debug as ed
from easy_debug.analysis.judging.budget import Allowance
from easy_debug.capture.recording.drafts import Descent
from easy_debug.schema.levels import Level

X = values(64, 64)
_runs = itertools.count()


def off_by(error, value=X, dtype=np.float32, seed=9):
    return (value + error * np.sqrt(np.mean(value**2)) * values(*value.shape, seed=seed)).astype(dtype)


class Row(NamedTuple):
    phase: str
    name: str
    source: Any
    baseline: Any = X
    # The positions in the step of the rows that it was computed from.
    of: tuple = ()
    kinked: bool = False


def run_of(steps, side, level):
    def script(process):
        for number, row in enumerate(steps[process.step]):
            descent = Descent(number + 1, tuple(earlier + 1 for earlier in row.of), (), row.kinked)
            process.record(row.phase, row.name, getattr(row, side), descent=descent, level=Level(level))

    return build(f"run{next(_runs)}", script, steps=len(steps))


def compare(*steps, level="tensor", third=None, **flags):
    noise = third and run_of(third, "source", level)
    return ed.compare_runs(run_of(steps, "source", level), run_of(steps, "baseline", level), noise=noise, **flags)


def wrong(*steps, **flags):
    """Return the names of all findings."""
    return [finding.name for finding in compare(*steps, detailed=True, **flags).findings]


def chain(*errors, phase="output"):
    return [Row(phase, str(at), off_by(error), of=(at - 1,) * bool(at)) for at, error in enumerate(errors)]


def half(value):
    return value.astype(np.float16)


@pytest.mark.parametrize(
    ("dtype", "rounding", "fault"),
    [(np.float64, 1e-12, 1e-10), (np.float32, 1e-5, 1e-4), (np.float16, 1e-3, 1e-2)],
)
def test_the_tolerance_follows_the_coarser_dtype(dtype, rounding, fault):
    exact = X.astype(np.float64)
    assert not wrong([Row("output", "a", off_by(rounding, exact, dtype), exact)])
    assert wrong([Row("output", "a", off_by(fault, exact, dtype), exact)])


def test_an_error_may_grow_by_degrees_but_not_jump():
    assert compare(chain(2e-5, 4e-5, 8e-5, 16e-5)).ok
    assert wrong(chain(2e-5, 16e-5)) == ["1"]


def test_what_merely_came_earlier_explains_nothing():
    noisy = [Row("input", "", X), Row("output", "noisy", half(off_by(2e-3)), of=(0,))]
    assert wrong([*noisy, Row("output", "beside", off_by(1e-3), of=(0,))]) == ["beside"]
    assert not wrong([*noisy, Row("output", "after", off_by(1e-3), of=(1,))])


def test_a_value_that_was_not_compared_hands_on_what_it_got():
    rows = [*chain(2e-5, 6e-5, 7e-5), Row("output", "last", off_by(2e-4), of=(2,))]
    assert compare(rows, exclude="^2$").ok and wrong(rows, exclude="^[012]$") == ["last"]


def test_where_weights_are_compared_the_error_of_one_step_does_not_excuse_the_next():
    weights = Row("param", "w", X)
    rows = chain(2e-5, 6e-5, 16e-5)
    assert wrong([*rows, weights], [rows[2]._replace(of=()), weights]) == ["2"]


def test_a_gradient_may_differ_more_than_an_output():
    assert wrong([Row("output", "a", off_by(6e-5))]) and not wrong([Row("grad", "a.weight", off_by(6e-5))])


def test_one_wrong_element_is_found_under_a_small_error():
    large = values(1024, 1024)
    changed = large.copy()
    changed[3, 4] += 0.01
    assert (
        "rounding does not explain the worst element"
        in compare([Row("output", "a", changed, large)]).first.message
    )


def test_a_bias_gradient_that_is_all_rounding_is_judged_by_its_own_modules_weights():
    bias = Row("grad", "key.bias", 1e-8 * values(64, seed=1), 1e-8 * values(64, seed=2))
    assert not wrong([Row("grad", "key.weight", X), bias]) and wrong([bias])


@pytest.mark.parametrize("level", ["tensor", "fingerprint"])
def test_a_wrong_scale_is_found_below_the_noise(level):
    def scaled(factor):
        return [*chain(2e-5, 6e-5, 1.5e-4), Row("output", "last", off_by(1.5e-4, X * np.float32(factor)), of=(2,))]

    assert compare(scaled(1), level=level).ok
    first = compare(scaled(1.00045), level=level).first
    assert first.name == "last" and "too large along the baseline" in first.message


def test_a_slope_that_only_a_few_huge_elements_carry_is_no_wrong_scale():
    huge = X.copy()
    huge[0, 0] = 1000
    source = off_by(1e-5, huge)
    source[0, 0] = 1000.4
    assert compare(
        [*chain(2e-5, 6e-5, 1.5e-4), Row("output", "last", source, huge, of=(2,)), Row("param", "w", X)]
    ).ok


def tipped(count, is_kinked=True):
    gradient = X.copy()
    gradient.ravel()[:count] = 0
    return [Row("output", "a", off_by(1e-6)), Row("grad_output", "a", gradient, of=(0,), kinked=is_kinked)]


def test_only_a_few_elements_may_tip_and_only_at_a_kink():
    assert not wrong(tipped(2)) and wrong(tipped(200)) and wrong(tipped(2, is_kinked=False))


def test_a_vectors_gradient_magnifies_what_tipped_behind_it_and_no_other_error():
    def rows(behind):
        error = np.linalg.norm(behind[-1].source - X) / np.linalg.norm(X)
        return [*behind, Row("grad", "a.bias", off_by(5 * error, X[0]), X[0], of=(len(behind) - 1,))]

    assert not wrong(rows(tipped(1)))
    assert wrong(rows(chain(6e-5, 1.5e-4, 4e-4, phase="grad_output"))) == ["a.bias"]


MOVE = np.float32(0.1) * values(64, 64, seed=3)


def updated(source_move, gradient_error=1e-5):
    return (
        [Row("param", "a.weight", X), Row("grad", "a.weight", off_by(gradient_error))],
        [Row("param", "a.weight", X + source_move, X + MOVE)],
    )


def test_a_weight_may_differ_by_what_rounding_did_to_its_update():
    assert not wrong(*updated(off_by(3e-3, MOVE))) and wrong(*updated(off_by(0.5, MOVE)))


def test_an_equal_gradient_explains_no_other_update():
    assert wrong(*updated(off_by(3e-3, MOVE), gradient_error=0))


def test_a_weight_whose_gradient_is_all_rounding_may_go_the_other_way_again_and_again():
    tiny = np.float32(1e-9) * values(64)

    def step(times, source_gradient):
        bias = Row("param", "key.bias", -times * tiny, times * tiny)
        return [bias, Row("grad", "key.weight", X), Row("grad", "key.bias", source_gradient, tiny)]

    assert not wrong(*(step(times, tiny[::-1]) for times in (0, 1, 2.2, 4)))
    assert "key.bias" in wrong(*(step(times, tiny) for times in (0, 1)))


def test_without_a_formula_an_update_is_judged_by_its_length():
    def noisy(move):
        return (
            [Row("param", "w", X), *chain(2.5e-3, 8e-3, 0.02), Row("grad", "w", off_by(0.1), of=(3,))],
            [Row("param", "w", X + move, X + MOVE)],
        )

    flags = {"tolerance": r"^\d$=0.03"}
    assert compare(*noisy(off_by(0.3, MOVE)), **flags).ok
    assert "moved it 0.5 times as far" in compare(*noisy(MOVE / 2), **flags).first.message


def test_a_difference_that_was_a_finding_does_not_become_rounding():
    step = [Row("param", "w", off_by(1e-3)), Row("grad", "w", off_by(1e-5))]
    assert wrong([Row("param", "w", X)], step, step, step) == ["w"] * 3


def test_growth_from_tensor_to_tensor_has_a_ceiling_that_is_lower_without_weights():
    growing = chain(*(2e-5 * 2**depth for depth in range(12)))
    for rows, fine in (([], 4), ([Row("param", "w", X)], 9)):
        assert compare([*growing[:fine], *rows]).ok
        assert compare([*growing[: fine + 1], *rows]).verdict == "inconclusive"


def test_growth_from_step_to_step_has_a_ceiling():
    steps = [[Row("dump", "x", off_by(1e-5 * (1 + step)))] for step in range(40)]
    report = compare(*steps)
    assert compare(*steps[:25]).ok and report.verdict == "inconclusive" and "could be judged" in report.warnings[0]


def test_a_third_run_that_is_far_off_excuses_nothing():
    report = compare([Row("output", "a", off_by(0.4))], third=[[Row("output", "a", off_by(0.5, seed=1))]])
    assert report.verdict == "inconclusive"


def test_a_third_run_does_not_hide_a_wrong_scale():
    third = [[Row("output", "a", off_by(1e-2, seed=1))]]
    assert compare([Row("output", "a", off_by(1e-2))], third=third).ok
    assert not compare([Row("output", "a", off_by(1e-2, X * np.float32(1.02)))], third=third).ok


@pytest.mark.parametrize("flags", [{"tolerance": "^0$=0.03"}, {"atol": 0.2}])
def test_what_a_tolerance_lets_through_counts_as_incoming_error(flags):
    assert compare(chain(0.02, 0.03), **flags).ok
    assert wrong(chain(0.02, 0.2), **flags) == ["1"]


@pytest.mark.parametrize(
    ("flags", "error", "is_wrong"),
    [({"exact": True}, 1e-6, True), ({"tolerance": "0=1e-7"}, 1e-6, True), ({"atol": 0.1}, 1e-2, False)],
)
def test_what_the_user_says_takes_the_place_of_the_dtype(flags, error, is_wrong):
    assert bool(wrong(chain(error), **flags)) == is_wrong


def test_no_tolerance_excuses_a_nan_or_another_integer():
    rows = [Row("output", "a", np.where(X > 3, np.nan, X)), Row("output", "b", np.arange(9), np.arange(9) % 8)]
    assert wrong(rows, tolerance=".=9") == ["a", "b"]


def test_a_detailed_report_shows_the_allowances_of_a_limit():
    line = "the limit of 8.1e-05 is made of: errors of its inputs 7.6e-05, own arithmetic 3e-05"
    assert line in str(compare(chain(2e-5, 1e-3), detailed=True)) and line not in str(compare(chain(2e-5, 1e-3)))
    assert "nearest to its limit: output of 1" in str(compare(chain(2e-5, 7e-5), detailed=True))


def changed(value, index, by):
    value = value.copy()
    value[index] += by
    return value


def along(slope, error, value=X):
    return off_by(error, value * np.float32(1 + slope))


VECTOR, ROWS = values(256), half(values(256, 256))
NOISY = chain(2e-5, 6e-5, 1.5e-4)


def clamped(source_bound, baseline_bound):
    terms = off_by(5e-5)
    gradients = terms.clip(-source_bound, source_bound), X.clip(-baseline_bound, baseline_bound)
    return [Row("local_grad", "a", terms), Row("grad", "a", *gradients)]


def test_a_clamp_explains_nothing_unless_both_sides_clamp_their_own_terms_alike():
    assert wrong(clamped(0.01001, 0.01)) == ["a"]
    terms, gradient = clamped(0.01, 0.01)
    assert wrong([terms, gradient._replace(source=off_by(0.05, gradient.source).clip(-0.01, 0.01))]) == ["a"]


def test_a_layouts_own_factor_is_not_blamed_for_the_length_of_a_gradient_that_is_all_rounding():
    # Ranks repeat the terms of the replicated parameters, and not those of the last.
    rows = [row for name in "abcd" for row in (Row("local_grad", name, 2 * X), Row("grad", name, X))]
    rounding = np.float32(1e-7) * values(48, seed=4), np.float32(1e-9) * values(48, seed=5)
    rows += [Row("local_grad", "a.bias", *rounding), Row("grad", "a.bias", *rounding)]
    assert not wrong(rows)


def test_one_outlying_channel_is_no_drift_and_hides_no_wrong_scale_of_the_others():
    def rows(others):
        gradient = half(changed(others * VECTOR, 7, 0.6 * np.linalg.norm(VECTOR)))
        return [Row("output", "a", off_by(0.025)), Row("grad", "a.gain", gradient, VECTOR, of=(0,))]

    assert compare(rows(1.0), tolerance="^a$=0.03").verdict == "close"
    assert wrong(rows(1.5), tolerance="^a$=0.03") == ["a.gain"]


# For each allowance: the steps of a correct run that needs it, and its flags.
NEEDS = {
    Allowance.ARITHMETIC: ([chain(2e-5)], {}),
    Allowance.ONE_ROUNDING: ([[Row("param", "w", half(X))]], {}),
    Allowance.INPUTS: ([NOISY], {}),
    Allowance.WEIGHTS: ([[Row("param", "w", half(X)), Row("output", "a", off_by(1e-3), of=(0,))]], {}),
    Allowance.GRADIENTS: ([chain(6e-5, 1.5e-4, phase="grad_output")], {}),
    Allowance.UNKNOWN_PRODUCERS: ([[row._replace(of=()) for row in NOISY]], {}),
    Allowance.EARLIER_STEPS: ([[Row("dump", "x", off_by(error))] for error in (2e-5, 6e-5)], {}),
    Allowance.LONG_SUM: (
        [[Row("output", "a", ROWS, ROWS), Row("grad", "a.bias", off_by(0.02, VECTOR, np.float16), VECTOR)]],
        {},
    ),
    Allowance.CLIPPING: ([[Row("grad", name, half(X * np.float32(1.003))) for name in "ab"]], {}),
    Allowance.CLAMP: ([clamped(0.01, 0.01)], {}),
    Allowance.KINKS: ([tipped(2)], {}),
    Allowance.OUTLYING_CHANNELS: (
        [[Row("output", "a", off_by(1e-6)), Row("grad", "a.gain", changed(VECTOR, 7, 3e-3), VECTOR)]],
        {},
    ),
    Allowance.UPDATE: (updated(off_by(8e-3, MOVE)), {}),
    Allowance.SIGN_FLIPS: (updated(changed(MOVE, (0, 0), -2 * MOVE[0, 0])), {}),
    Allowance.SCATTER: ([[*NOISY, Row("output", "last", along(6e-5, 2.5e-4), of=(2,))]], {}),
    Allowance.FEW_LARGE: (
        [[*NOISY, Row("output", "last", along(2.5e-4, 1e-4), of=(2,))]],
        {"level": "fingerprint"},
    ),
    Allowance.THIRD_RUN: ([chain(1e-2)], {"third": [[Row("output", "0", off_by(1e-2, seed=1))]]}),
    Allowance.TOLERANCE: ([chain(1e-2)], {"tolerance": "0=0.02"}),
}


# These need a replay, or a router. tests/test_verify.py and tests/test_experts.py have their cases.
@pytest.mark.parametrize(
    "allowance",
    [each for each in Allowance if each not in (Allowance.OWN_ROUNDING, Allowance.REROUTED)],
    ids=lambda allowance: allowance.name,
)
def test_each_allowance_is_needed(allowance, monkeypatch):
    steps, flags = NEEDS[allowance]
    if allowance is Allowance.UPDATE:
        monkeypatch.setattr(Allowance.SIGN_FLIPS, "ceiling", 0.0)
    compare(*steps, **flags).assert_ok()
    monkeypatch.setattr(allowance, "ceiling", 0.0)
    assert not compare(*steps, **flags).ok


@pytest.mark.parametrize("factor", [-1, 0, 2])
def test_a_gradient_that_is_tiny_beside_the_others_is_still_held_to_its_own_scale(factor):
    def rows(source):
        return [Row("grad", "a", X), Row("grad", "b", X), Row("grad", "tiny", source, X * np.float32(1e-6))]

    assert not wrong(rows(off_by(1e-2, X * np.float32(1e-6))))
    assert wrong(rows(X * np.float32(1e-6 * factor))) == ["tiny"]


def test_a_long_sum_is_allowed_to_a_norm_and_not_to_a_product():
    norm = [Row("input", "a", ROWS, ROWS), *NEEDS[Allowance.LONG_SUM][0][0]]
    assert not wrong(norm) and wrong([*norm, Row("grad", "a.weight", X)]) == ["a.bias"]


def test_a_third_run_does_not_hide_one_wrong_element():
    large = values(1024, 1024)
    third = [[Row("output", "a", off_by(1e-3, large, seed=1), large)]]
    assert compare([Row("output", "a", off_by(1e-3, large), large)], third=third).ok
    assert not compare([Row("output", "a", changed(off_by(1e-3, large), (3, 3), 1), large)], third=third).ok


def test_one_number_in_a_half_dtype_may_be_off_by_more_than_many():
    def rows(size):
        return [Row("output", "loss", half(np.full(size, 1.004)), half(np.ones(size)))]

    assert not wrong(rows(())) and wrong(rows(8))


@pytest.mark.parametrize(("parts", "is_ok"), [((2.0, 1.9902), True), ((2.0, 1.9), False)])
def test_a_ranks_loss_that_equals_the_whole_batchs_by_chance_does_not_make_the_others_its_replicas(parts, is_ok):
    def script(process):
        rows = np.split(X, process.world)[process.rank]
        process.record("input", "", rows)
        process.record("output", "", half(np.array(parts[process.rank])))

    assert ed.compare_runs(build("parts", script, world=2), build("whole", script)).ok == is_ok


@pytest.mark.parametrize("level", [Level.TENSOR, Level.FINGERPRINT])
@pytest.mark.parametrize(("whole", "is_ok"), [(2.469, True), (2.8, False)])
def test_ranks_losses_are_averaged_where_that_fits_better_than_either_of_them(level, whole, is_ok):
    def script(process):
        process.record("input", "", np.split(X, process.world)[process.rank], level=level)
        loss = (2.391, 2.567)[process.rank] if process.world > 1 else whole
        process.record("output", "", half(np.array(loss)), level=level)

    assert ed.compare_runs(build("parts", script, world=2), build("whole", script)).ok == is_ok
