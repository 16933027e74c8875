import runpy

import pytest
from launching import PROJECT, SCRIPTS, python, torchrun
from verifying import assert_quiet, found

import easy_debug as ed

pytestmark = pytest.mark.xdist_group("replayed")


@pytest.fixture(scope="module")
def verified(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replayed")
    python(*torchrun(2), SCRIPTS / "replayed.py", cwd=folder)
    build = runpy.run_path(str(SCRIPTS / "replayed.py"))["build"]
    return lambda name: ed.verify(folder / "logs" / name, *build(name))


def test_a_fused_projections_shards_fit_as_its_outputs_show_and_dropout_follows_each_ranks_mask(verified):
    correct = verified("gated")
    assert correct.ok and not correct.suspicions and ["interleaved" in line for line in correct.warnings] == [True]
    report = verified("gated-faulty")
    assert found(report) == [("output", "1.fused", 0)] and report.first.ranks == [1]


def test_experts_on_other_ranks_are_judged_at_the_enclosing_module(verified):
    assert_quiet(verified("experts"))
    assert_quiet(verified("routed"))
    assert found(verified("experts-faulty")) == [("output", "", 0)]


def test_a_module_that_mixes_the_shares_is_not_judged(verified):
    report = verified("centred")
    assert report.verdict == "inconclusive" and "takes in other ranks' shares" in str(report), report


def test_the_demos_two_faults_are_found():
    job = PROJECT / "distributed/sharded_job.py"
    python(*torchrun(2), "-m", "easy_debug", "run", "--no-check", job, "--faults")
    lines = python("-m", "easy_debug", "verify", "logs/default", job, check=False).stdout.splitlines()
    assert lines[0] == "DIFFERENT  output of blocks.0.mlp differs on ranks 0-1 at step 0, and 1 other fault"
    assert "  output of blocks.1.attention.out differs on ranks 0-1 at step 0" in lines
