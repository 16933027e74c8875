import sys

import pytest
from launching import PROJECT

import easy_debug as ed
from easy_debug.analysis.engine.law_rule import LawRule
from easy_debug.analysis.engine.registry import all_rules

pytest.importorskip("torch", "2.6", "the gallery uses the public FSDP2")
sys.path.append(str(PROJECT / "distributed"))
import gallery

pytestmark = pytest.mark.xdist_group("laws")
LAWS = [code for code, rule in all_rules().items() if issubclass(rule, LawRule)]
FAULTY, TWINS = (gallery.fault_cases(role, LAWS) for role in ("faulty", "correct"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = str(tmp_path_factory.mktemp("laws"))
    gallery.record(root, FAULTY + TWINS + gallery.unusual_cases(), "fingerprint")
    return root


@pytest.mark.parametrize("case", FAULTY, ids=lambda case: case.name)
def test_each_law_locates_its_fault_with_no_baseline(root, case):
    report = ed.check(f"{root}/{case.folder}")
    assert gallery.is_located(case.name, report), report


@pytest.mark.parametrize("case", TWINS, ids=lambda case: case.name)
def test_each_law_judges_its_twin_and_is_quiet(root, case):
    report = ed.check(f"{root}/{case.folder}")
    assert gallery.is_quiet(case, report), report
    assert {"code": case.name, "status": "passed", "reason": None} in report.checks


@pytest.mark.parametrize("case", gallery.unusual_cases(), ids=lambda case: case.name)
def test_a_correct_loop_that_bends_the_usual_order_is_quiet(root, case):
    report = ed.check(f"{root}/{case.folder}")
    assert gallery.is_quiet(case, report), report
