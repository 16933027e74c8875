import numpy as np
from building import build, first, is_quiet, values

import easy_debug as ed


def job(again):
    def script(process):
        process.record("output", "drop", values(8, 8))
        process.record("recompute", "drop", again)

    return script


def test_another_output_is_one_finding_for_all_ranks():
    report = ed.check(build("faulty", job(values(8, 8, seed=1)), world=2))
    assert first(report) == ("recompute-mismatch", "drop", 0, [0, 1]) and len(report.findings) == 1
    assert is_quiet(ed.check(build("correct", job(values(8, 8) * np.float32(1 + 1e-6)), world=2)))


def test_another_shape_is_said():
    assert "it was float32[8, 8]" in ed.check(build("run", job(values(4, 8)))).first.message
