from building import build, first, is_quiet, values

import easy_debug as ed
from easy_debug.easy_compare import compare_values


def dumps(value):
    return lambda process: process.record("dump", "x", value)


def test_another_shape_is_found_and_shown():
    baseline = build("baseline", dumps(values(4, 6)))
    report = ed.compare_runs(build("faulty", dumps(values(4, 5))), baseline)
    assert first(report) == ("shape-mismatch", "x", 0, [0])
    assert report.first.details == ["float32[4, 5] against float32[4, 6]"]
    assert is_quiet(ed.compare_runs(build("correct", dumps(values(4, 6))), baseline))


def test_a_transposed_or_reshaped_value_is_recognised():
    assert "is the baseline transposed" in compare_values(values(4, 6).T, values(4, 6))[1]
    assert "the elements are the same" in compare_values(values(4, 6).reshape(24), values(4, 6))[1]
