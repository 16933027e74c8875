import numpy as np
from building import build, first, is_quiet

import easy_debug as ed

TEXTS = [[5, 6, 7, 8], [9, 4], [3, 8, 2]]


def job(texts):
    ids = np.array([text + [0] * (4 - len(text)) for text in texts])

    def script(process):
        process.record("input", "", {"ids": ids, "mask": ids != 0}, root="train")
        process.record("output", "", np.sin(ids.cumsum(1)[..., None] * np.arange(1, 6)))

    return script


def test_a_token_that_only_one_side_was_given_is_named():
    baseline = build("baseline", job(TEXTS))
    report = ed.compare_runs(build("faulty", job([[3, 8, 2], [5, 6, 7, 1], [9, 4]])), baseline)
    assert first(report) == ("token-mismatch", "", 0, [0])
    assert report.first.headline == "the source was given another token at position 3 of sequence 0 at step 0"
    assert ed.compare_runs("faulty", baseline, include="nothing|^$", exclude="ids").first.code == "token-mismatch"
    assert is_quiet(ed.compare_runs(build("correct", job(TEXTS[::-1])), baseline))
