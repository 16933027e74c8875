from launching import free_port

import easy_debug as ed

JOB = "with_trainer.py"


def launcher():
    """`--multi_gpu` is how accelerate starts several processes without MPI. The job itself asks for the CPU."""
    return [
        "-m",
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_port={free_port()}",
    ]


def test_grpo_trains_the_same_when_recorded_and_its_samples_are_results(jobs):
    assert jobs.recorded("run", launcher(), JOB, "grpo") == jobs.plain(launcher(), JOB, "grpo")
    run, report = ed.open_run("logs/run"), ed.check("logs/run")
    assert run.steps == [0, 1] and report.verdict == "identical", report
    assert {"code": "duplicate-batch", "status": "passed", "reason": None} in report.checks
    assert [found.step for found in run.records("generate", rank=0, phase="result")] == [0, 1]
    trained = [found.line for found in run.records("", 0, 0, "input") if not found.line.get("eval")]
    assert [(line.get("micro", 0), line["root"]) for line in trained] == [(0, "train")]
    assert {found.step for found in run.records("model2.lm_head.weight", phase="param")} == {0, 1}


def test_a_resumed_peft_job_compares_by_the_trainers_count_and_lost_moments_are_named(jobs):
    whole = jobs.recorded("whole", [], JOB, "lora")
    assert jobs.recorded("resumed", [], JOB, "lora", "out/checkpoint-2") == whole[2:]
    assert ed.open_run("logs/resumed").steps == [0, 1]
    report = ed.compare_runs("logs/resumed", "logs/whole", steps="2-")
    assert report.verdict == "identical" and "steps 2-3" in str(report), report
    assert not ed.compare_runs("logs/resumed", "logs/whole", steps="0-1", step_offset=0).ok

    jobs.recorded("forgetful", [], JOB, "lora", "out/checkpoint-2", "forget")
    first = ed.compare_runs("logs/forgetful", "logs/whole").first
    assert (first.phase, first.step) == ("optimizer_state", 2) and "not restored" in first.message
