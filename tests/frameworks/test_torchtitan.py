from launching import torchrun

import easy_debug as ed

JOB = "with_torchtitan.py"
TWO_PARTS_A_RANK = """dense --training.local_batch_size 4 --parallelism.pipeline_parallel_degree 2
    --parallelism.pipeline_parallel_schedule Interleaved1F1B""".split()  # noqa: SIM905


def test_a_pipeline_of_parts_trains_the_same_when_recorded_and_compares_with_one_rank(jobs):
    assert jobs.recorded("parts", torchrun(2), JOB, *TWO_PARTS_A_RANK) == jobs.plain(
        torchrun(2), JOB, *TWO_PARTS_A_RANK
    )
    run = ed.open_run("logs/parts")
    assert {found.line["stage"] for found in run.records(rank=1, phase="param")} == {1, 3}
    assert run.steps == [0, 1] and ed.check(run).ok, ed.check(run)

    jobs.recorded("one", torchrun(1), JOB, "dense", "--training.local_batch_size", 4)
    report = ed.compare_runs(run, "logs/one")
    assert report.ok and report.compared > 300, report
    report = jobs.verified("parts", torchrun(1), JOB, "dense", "--training.local_batch_size", 4)
    assert report["verdict"] == "close" and report["compared"] > 500 and report["warnings"] == [], report
    # The rate is the one that the schedule has set, and not the container's.
    first, second = (found.load()["0.lr"] for found in ed.open_run("logs/one").records(phase="optimizer"))
    assert second == 2 * first


def test_each_ranks_own_count_of_tokens_is_no_fault(jobs):
    jobs.recorded(
        "run",
        torchrun(2),
        JOB,
        "experts",
        "--training.local_batch_size",
        2,
        "--parallelism.expert_parallel_degree",
        2,
    )
    counts = [found.load() for found in ed.open_run("logs/run").records("layers.0.moe.tokens_per_expert", 1)]
    assert not counts[0].equal(counts[1]) and ed.check("logs/run").verdict == "identical"
