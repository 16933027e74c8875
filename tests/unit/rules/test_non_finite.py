import numpy as np
import pytest
from building import build, first, is_quiet, values

import easy_debug as ed
from easy_debug.schema.events import SkippedStep
from easy_debug.schema.record import OpInput

FINITE = values(4, 4)
NAN = np.where(np.eye(4), np.nan, FINITE)
MASK = np.triu(np.full((4, 4), -np.inf), 1)


def two_modules(between, last):
    def script(process):
        process.record("input", "up", FINITE)
        process.record("output", "up", between)
        process.record("input", "down", between)
        process.record("output", "down", last)

    return script


def test_the_module_whose_inputs_were_finite_is_named_and_a_mask_is_not():
    report = ed.check(build("faulty", two_modules(NAN, NAN)))
    assert (*first(report), report.first.cause) == ("non-finite", "up", 0, [0], "module")
    assert is_quiet(ed.check(build("correct", two_modules(MASK, FINITE))))


def test_filters_apply_and_what_they_leave_out_is_not_blamed_on_what_it_fed():
    run = build("run", two_modules(NAN, NAN))
    report = ed.check(run, exclude="up")
    assert (report.first.name, report.first.cause) == ("down", None)
    assert "it began in output of up, which the filters leave out" in report.first.message
    assert ed.check(build("last", two_modules(FINITE, NAN)), exclude="down").ok


def test_after_a_silenced_origin_the_next_is_found():
    def script(process):
        process.record("dump", "targets" if process.step == 0 else "loss", NAN)

    assert first(ed.check(build("run", script, steps=2), ignore="non-finite=targets")) == (
        "non-finite",
        "loss",
        1,
        [0],
    )


def test_the_rank_that_had_it_first_is_named():
    def script(process):
        two_modules(NAN if process.rank else FINITE, NAN)(process)

    report = ed.check(build("run", script, world=2))
    assert first(report) == ("non-finite", "up", 0, [1]) and "rank 0 caught it later" in report.first.message


@pytest.mark.parametrize(("skipped", "is_finding"), [({0}, False), ({0, 1, 2}, True)])
def test_an_overflow_that_the_scaler_skips_is_a_finding_only_if_the_job_never_recovers(skipped, is_finding):
    def script(process):
        if process.step in skipped:
            process.event(SkippedStep(process.step))
        two_modules(FINITE, NAN if process.step in skipped else FINITE)(process)

    report = ed.check(build("run", script, steps=3))
    assert (report.first is not None, bool(report.warnings)) == (is_finding, not is_finding)


@pytest.mark.parametrize(("selected", "origin"), [(NAN, "log"), (FINITE, None)])
def test_an_op_is_blamed_unless_a_later_one_masks_its_nan_away(selected, origin):
    def script(process):
        process.record("op", "log", NAN, number=0, inputs=[OpInput("float32", (4, 4), nonfinite=False)])
        process.record("op", "where", selected, number=1, inputs=[OpInput("float32", (4, 4), op=0)])

    found = ed.check(build("run", script)).first
    assert (found and found.name) == origin


def test_a_silenced_value_hides_no_other_nan_of_its_step():
    def job(loss):
        def script(process):
            process.record("dump", "targets", NAN)
            process.record("dump", "loss", loss)

        return script

    assert ed.check(build("faulty", job(NAN)), ignore="non-finite=^targets").first.name == "loss"
    assert ed.check(build("correct", job(FINITE)), ignore="non-finite=^targets").verdict == "close"


@pytest.mark.parametrize("role", ["output", "grad"])
def test_what_was_not_recorded_is_not_called_finite(role):
    message = ed.check(build("run", lambda process: process.record(role, "up", NAN))).first.message
    assert "what fed it was not recorded" in message and "were finite" not in message
