import torch
from launching import free_port

import easy_debug as ed

JOB = "with_deepspeed.py"


def launcher():
    return ["-m", "deepspeed.launcher.runner", "--num_accelerators=2", f"--master_port={free_port()}"]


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

        def joined(phase, run=run):
            return torch.cat([found.load().flatten() for found in run.records("0.weight", 1, phase=phase)])

        whole = ed.open_run("logs/torch").records("0.weight", 1, phase="grad")[0].load()
        torch.testing.assert_close(joined("grad"), whole.flatten())
        state = run.records("0.weight", 1, rank=0, phase="optimizer_state")[0]
        assert [leaf["path"] for leaf in state.leaves] == ["step", "exp_avg", "exp_avg_sq", "master"]
        assert len(run.records("optimizer", phase="optimizer", rank=0)) == 3
    assert told == jobs.plain(launcher(), JOB, 1, 2, 3)
