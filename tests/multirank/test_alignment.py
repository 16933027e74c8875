"""Columns, experts and a vocabulary that are spread over real ranks, against one process."""

import pytest
from launching import SCRIPTS, python, torchrun
from recording import needs_torch
from texts import named

import easy_debug as ed

pytestmark = pytest.mark.xdist_group("alignment")


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    needs_torch("2.7")
    root = tmp_path_factory.mktemp("spread")
    for launcher in ([], torchrun(2)):
        python(*launcher, SCRIPTS / "spread.py", cwd=root, EASY_DUMP_PATH=".")
    return lambda source, baseline: ed.compare_runs(root / "logs" / source, root / "logs" / baseline)


@pytest.mark.parametrize(
    ("how", "words"), [("row", ""), ("zigzag", "in zigzag order"), ("striped", "token by token")]
)
def test_context_parallelism(compared, how, words):
    report = compared(f"{how}-2", "row-1")
    assert report.ok and words in str(report), str(report)
    assert named(compared(f"{how}-2-faulty", "row-1")) == ("output", "1", "")


def test_two_ways_of_context_parallelism_agree(compared):
    compared("zigzag-2", "striped-2").assert_ok()


@pytest.mark.parametrize(("numbering", "expert"), [("global", 1), ("local", 1), ("dealt", 2)])
def test_ranks_that_hold_different_experts(compared, numbering, expert):
    compared(f"{numbering}-2", "global-1").assert_ok()
    phase, name, _ = named(compared(f"{numbering}-2-faulty", "global-1"))
    assert phase == "grad" and name.startswith(f"1.experts.{expert}.")


def test_the_real_part_of_a_padded_vocabulary_is_compared(compared):
    for report in (compared("vocabulary-2", "vocabulary-1"), compared("vocabulary-1", "vocabulary-2")):
        assert report.ok and any("pads 37 to 48" in text for text in report.warnings), str(report)
    assert named(compared("vocabulary-2-faulty", "vocabulary-1"))[0] == "loss"


def test_the_later_stages_of_a_pipeline_have_the_first_ones_tokens(compared):
    report = compared("pipeline-2", "pipeline-1")
    assert report.ok and "tokens paired by their ids" in str(report), str(report)
    assert named(compared("pipeline-2-faulty", "pipeline-1")) == ("output", "head", "")
