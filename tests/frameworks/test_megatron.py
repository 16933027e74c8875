from launching import torchrun
from recording import where

import easy_debug as ed

JOB = "with_megatron.py"


def test_a_pipeline_trains_the_same_when_recorded_and_each_layout_compares_with_one_rank(jobs):
    assert jobs.recorded("pipeline", torchrun(2), JOB, 1, 2) == jobs.plain(torchrun(2), JOB, 1, 2)
    names = {found.name for found in ed.open_run("logs/pipeline").records(rank=1, phase="param")}
    assert {"decoder.layers.1.mlp.linear_fc1.weight", "embedding.word_embeddings.weight"} <= names

    jobs.recorded("one", torchrun(1), JOB, 1, 1)
    jobs.recorded("sharded", torchrun(4), JOB, 2, 1, "distributed-optimizer")
    jobs.recorded("overlapped", torchrun(2), JOB, 1, 1, "distributed-optimizer", "overlap")
    for name in ("pipeline", "sharded", "overlapped"):
        report = ed.check(f"logs/{name}")
        assert report.verdict == "identical" and report.warnings == [], report
        report = ed.compare_runs(f"logs/{name}", "logs/one")
        assert report.ok and report.compared > 200, report

    report = jobs.verified("sharded", torchrun(1), JOB, 1, 1, "distributed-optimizer")
    assert report["verdict"] == "close" and report["compared"] > 500 and report["warnings"] == [], report

    jobs.recorded("unsummed", torchrun(2), JOB, 2, 1, "no-input-sum")
    first = ed.compare_runs("logs/unsummed", "logs/one").first
    assert (first.phase, first.name, first.step) == ("grad_output", "decoder.layers.1.input_layernorm", 0)


def test_tied_embeddings_whose_gradients_are_not_summed_are_named(jobs):
    jobs.recorded("run", torchrun(2), JOB, 1, 2, "untied-gradients")
    report = ed.check("logs/run")
    assert where(report) == ("training", "embedding.word_embeddings.weight", "", 0, [0, 1])
    assert report.first.code == "unreduced-gradient"
