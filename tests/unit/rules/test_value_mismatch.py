import numpy as np
import pytest
from building import build, is_quiet, values

import easy_debug as ed
from easy_debug.schema.events import ModelFacts, SkippedStep

FLOW = [
    ("param", "up.weight"),
    ("input", ""),
    ("input", "up"),
    ("output", "up"),
    ("grad_output", "up"),
    ("grad", "up.weight"),
]


def job(start=None, factor=1.5, flow=FLOW):
    """A step in which everything from `start` on is scaled."""

    def script(process):
        for number, (phase, name) in enumerate(flow):
            is_wrong = start is not None and number >= start
            process.record(phase, name, values(8, 8, seed=number) * np.float32(factor if is_wrong else 1))

    return script


@pytest.mark.parametrize(
    ("start", "cause"), list(enumerate(["weights", "data", "between_modules", "module", "backward", "gradient"]))
)
def test_the_first_difference_is_the_cause_and_the_rest_are_counted(start, cause):
    report = ed.compare_runs(build("source", job(start)), build("baseline", job()))
    assert (report.first.code, report.first.phase, report.first.name) == ("value-mismatch", *FLOW[start])
    assert report.first.cause == cause and report.first.rel_error == pytest.approx(0.5)
    assert (len(report.findings), report.to_json()["differences"]) == (1, len(FLOW) - start)


def test_rounding_is_close():
    report = ed.compare_runs(build("source", job(0, 1 + 1e-6)), build("baseline", job()))
    assert is_quiet(report) and report.verdict == "close"


def test_a_module_is_said_to_have_got_equal_inputs_only_if_they_were_compared():
    outputs = [("output", "up")]
    report = ed.compare_runs(build("source", job(0, flow=outputs)), build("baseline", job(flow=outputs)))
    assert (
        report.first.details[-1] == "nothing that was compared before it differed" and report.first.cause is None
    )


def test_what_follows_a_silenced_difference_is_given_no_cause():
    report = ed.compare_runs(build("source", job(0)), build("baseline", job()), ignore="value-mismatch=weight")
    assert (report.first.phase, report.first.cause) == ("input", None)


def scaled_step(is_skipped, overflows_at=None, factor=1):
    def script(process):
        gradient = values(8)
        if overflows_at is not None:
            gradient[overflows_at] = np.inf
        if is_skipped:
            process.event(SkippedStep(process.step))
        process.record("output", "up", values(8))
        process.record("grad_output", "up", values(8) * np.float32(factor))
        process.record("grad", "up.weight", gradient)

    return script


def test_gradients_that_overflowed_in_a_step_that_both_runs_skipped_are_left_out_and_the_others_are_not():
    baseline = build("baseline", scaled_step(True, 0))
    report = ed.compare_runs(build("elsewhere", scaled_step(True, 1)), baseline)
    assert report.ok and "not compared: grad (it overflowed in a step that both" in str(report)
    report = ed.compare_runs(build("faulty", scaled_step(True, 1, factor=2)), baseline)
    assert (report.first.phase, report.first.name) == ("grad_output", "up")


def test_a_step_that_only_one_run_skipped_is_a_finding_that_says_so():
    report = ed.compare_runs(build("source", scaled_step(True, 0)), build("baseline", scaled_step(False)))
    assert report.first.name == "up.weight" and "only the source's loss scaler skipped this step" in str(report)


@pytest.mark.parametrize("is_skipped", [True, False])
def test_moments_may_be_absent_only_from_a_step_that_both_runs_skipped(is_skipped):
    def with_moments(process):
        scaled_step(is_skipped)(process)
        process.record("optimizer_state", "up.weight", {"exp_avg": values(8)})

    def without_moments(process):
        scaled_step(is_skipped)(process)
        process.event(ModelFacts(phases=["optimizer_state"]))

    report = ed.compare_runs(build("source", without_moments), build("baseline", with_moments))
    assert report.ok == is_skipped, report
