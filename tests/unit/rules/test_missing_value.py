import numpy as np
from building import build, first, is_quiet

import easy_debug as ed


def job(names="ab", phase="dump", value=1, since=0, changed=None):
    def script(process):
        for name in names if process.step >= since else "":
            process.record(phase, name, 2 if process.step == changed else value)

    return script


def test_a_record_of_one_side_is_missing_from_the_other():
    both, one = build("both", job()), build("one", job("a"))
    assert first(ed.compare_runs(one, both)) == ("missing-value", "b", 0, [0])
    assert ed.compare_runs(both, one).first.headline == "b is missing from the baseline at step 0"
    assert is_quiet(ed.compare_runs(build("twin", job()), both))


def test_a_zero_gradient_equals_none():
    zeros = np.zeros(4, np.float32)
    report = ed.compare_runs(build("one", job("a", "grad", zeros)), build("both", job("ab", "grad", zeros)))
    assert report.ok and "zero on one side" in report.warnings[0]


def test_the_steps_that_a_resumed_job_skipped_come_after_what_went_wrong_in_it():
    report = ed.compare_runs(
        build("resumed", job("a", since=2, changed=3), steps=4), build("whole", job("a"), steps=4)
    )
    assert [(finding.code, finding.step) for finding in report.findings] == [
        ("value-mismatch", 3),
        ("missing-value", 0),
        ("missing-value", 1),
    ]


def test_what_a_killed_job_lacks_is_not_judged():
    def killed(process):
        job("a")(process)
        process.kill()

    assert ed.compare_runs(build("killed", killed), build("whole", job())).verdict == "inconclusive"
