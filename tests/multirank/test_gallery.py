import itertools
import sys
from pathlib import Path

import pytest
from launching import PROJECT

import easy_debug as ed

pytest.importorskip("torch", "2.6", "the gallery uses the public FSDP2")
sys.path.append(str(PROJECT / "distributed"))
import gallery
from faults import FAULTS

pytestmark = pytest.mark.xdist_group("gallery")
# Half of the combinations, to keep the suite short. The gallery's score runs all.
KINDS = [("float32", "AdamW"), ("bfloat16", "AdamW"), ("autocast", "SGD")]
FAULTY = gallery.fault_cases("faulty", FAULTS)
CORRECT = gallery.fault_cases("correct", FAULTS) + [case for case in gallery.correct_cases() if case[2:] in KINDS]
# Fingerprints share all but the last step of the judging, so a sample of the correct runs will do.
SAMPLE = CORRECT[: len(FAULTS)] + CORRECT[len(FAULTS) :: 5]
# Those that also run without recording: each layout at least once.
PLAIN = [case for case in CORRECT if case in SAMPLE or case.precision == "float32"]

LAYOUTS = [
    "no-sync",
    "fsdp2",
    "sequence-parallel",
    "tensor-parallel-by-hand",
    "fsdp2-and-tensor-parallel",
    "pipeline",
    "ddp",
]


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    roots = {level: str(tmp_path_factory.mktemp(str(level))) for level in ("tensor", "fingerprint", None)}
    for level, cases in (("tensor", FAULTY + CORRECT), ("fingerprint", FAULTY + SAMPLE), (None, PLAIN)):
        gallery.record(roots[level], cases, level)
    return roots


@pytest.mark.parametrize("level", ["tensor", "fingerprint"])
@pytest.mark.parametrize("case", FAULTY, ids=lambda case: case.name)
def test_the_first_finding_is_the_planted_fault(roots, level, case):
    report = gallery.diagnosis(roots[level], case)
    assert gallery.is_located(case.name, report), report


@pytest.mark.parametrize("pair", list(itertools.pairwise(LAYOUTS)), ids=" against ".join)
def test_two_parallel_layouts_are_close_to_each_other(roots, pair):
    ed.compare_runs(*(f"{roots['tensor']}/{name}-correct-float32-AdamW" for name in pair)).assert_ok()


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("fsdp2-and-tensor-parallel", {"data": "1,3", "tensor": "0-1"}),
        ("sequence-parallel", {"tensor": "0-1"}),
        ("pipeline", {"pipeline": "0-1"}),
    ],
)
def test_adapters_name_the_axes_of_a_ranks_groups(roots, name, groups):
    assert ed.open_run(f"{roots['tensor']}/{name}-correct-float32-AdamW").newest()[1].facts.groups == groups


@pytest.mark.parametrize(
    ("level", "case"),
    [("tensor", case) for case in CORRECT] + [("fingerprint", case) for case in SAMPLE],
    ids=lambda case: getattr(case, "folder", case),
)
def test_a_correct_run_is_quiet(roots, level, case):
    for report in gallery.reports(roots[level], case):
        assert gallery.is_quiet(case, report), report


@pytest.mark.parametrize(
    ("level", "case"),
    [("tensor", case) for case in PLAIN] + [("fingerprint", case) for case in SAMPLE],
    ids=lambda case: getattr(case, "folder", case),
)
def test_recording_changed_no_bit(roots, level, case):
    for rank in range(case.job.world):
        watched, plain = (
            Path(roots[its], f"{case.folder}.rank{rank}.weights").read_text() for its in (level, None)
        )
        assert watched == plain


@pytest.mark.parametrize(
    "case", [case for case in FAULTY if case.name not in gallery.OUTSIDE_VERIFY], ids=lambda case: case.name
)
def test_verify_finds_the_planted_fault_and_no_other(roots, case):
    report = gallery.verified(roots["tensor"], case)
    assert gallery.is_located_by_verify(case.name, report) and len(report.findings) == 1, report


@pytest.mark.parametrize("case", PLAIN, ids=lambda case: case.folder)
def test_verify_is_quiet_on_a_correct_run_from_another_seed_and_skips_nothing(roots, case):
    report = gallery.verified(roots["tensor"], case)
    assert gallery.is_quiet(case, report) and report.compared > 300 and report.warnings == [], report
