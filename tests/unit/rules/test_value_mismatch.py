import numpy as np
import pytest
from building import build, is_quiet, values

import easy_debug as ed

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
    assert report.first.details[-1] == "nothing that was recorded before it differed"


def test_what_follows_a_silenced_difference_is_given_no_cause():
    report = ed.compare_runs(build("source", job(0)), build("baseline", job()), ignore="value-mismatch=weight")
    assert (report.first.phase, report.first.cause) == ("input", None)
