import torch
from launching import free_port

import easy_debug as ed

JOB = "with_deepspeed.py"


def launcher(ranks=2):
    return ["-m", "deepspeed.launcher.runner", f"--num_accelerators={ranks}", f"--master_port={free_port()}"]


def test_each_stage_trains_the_same_when_recorded_and_compares_with_plain_torch(jobs):
    """What the job tells includes its number of collectives."""
    jobs.recorded("torch", [], JOB, "torch")
    told = []
    for stage in "123":
        told += jobs.recorded(stage, launcher(), JOB, stage, module_flag="--module")
        run, report = ed.open_run(f"logs/{stage}"), ed.check(f"logs/{stage}")
        assert run.steps == [0, 1, 2] and report.verdict == "identical" and report.warnings == [], report
        report = ed.compare_runs(run, "logs/torch")
        assert report.verdict == "close" and report.compared > 150, report

        def joined(phase, step=1, run=run):
            return torch.cat([found.load().flatten() for found in run.records("0.weight", step, phase=phase)])

        whole = ed.open_run("logs/torch").records("0.weight", 1, phase="grad")[0].load()
        torch.testing.assert_close(joined("grad"), whole.flatten())
        state = run.records("0.weight", 1, rank=0, phase="optimizer_state")[0]
        assert [leaf["path"] for leaf in state.leaves] == ["step", "exp_avg", "exp_avg_sq", "master"]
        final = ed.open_run("logs/torch").records("0.weight", phase="result")[0].load()
        assert stage != "3" or torch.allclose(joined("result", 2), final.flatten(), atol=1e-4)
        assert len(run.records("optimizer", phase="optimizer", rank=0)) == 3
    assert told == jobs.plain(launcher(), JOB, 1, 2, 3)
    report = jobs.verified("2", launcher(1), JOB, 3, module_flag="--module")
    assert report["verdict"] == "close" and report["compared"] > 150 and report["warnings"] == [], report


def test_float16_with_offloading_compares_across_stages_though_a_step_overflows(jobs):
    jobs.recorded("two", launcher(), JOB, 3, "--half", module_flag="--module")
    jobs.recorded("one", launcher(1), JOB, 2, "--half", module_flag="--module")
    report = ed.check("logs/two")
    assert report.ok and "the loss scaler skipped step" in str(report), report
    report = ed.compare_runs("logs/two", "logs/one")
    assert report.ok and "both loss scalers skipped" in str(report), report
    assert ed.open_run("logs/two").records(phase="grad")


def test_two_stages_of_its_pipeline_engine_compare_with_one(jobs):
    for stages in (1, 2):
        jobs.recorded(str(stages), launcher(stages), "with_deepspeed_pipeline.py", module_flag="--module")
    assert ed.check("logs/2").verdict == "identical"
    report = ed.compare_runs("logs/2", "logs/1")
    assert report.ok and report.compared > 100, report
