import numpy as np
from building import build, first

import easy_debug as ed


def test_another_dtype_is_a_finding_only_under_exact():
    source, baseline = (
        build(dtype, lambda process, dtype=dtype: process.record("dump", "x", np.arange(4, dtype=dtype)))
        for dtype in ("float16", "float32")
    )
    assert first(ed.compare_runs(source, baseline, exact=True)) == ("dtype-mismatch", "x", 0, [0])
    assert ed.compare_runs(source, baseline).verdict == "close"
    assert ed.compare_runs(source, baseline, exact=True, ignore="dtype-mismatch").verdict == "close"
