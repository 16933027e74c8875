"""What all laws share: suspicions, --strict, runs that are not whole, --follow, and the verdict of `run`."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from launching import finished, python, script, started, torchrun, until
from recording import cli, mlp, numbers, recording, train
from training import Loop, said

import easy_debug as ed
from easy_debug.analysis.engine.law_rule import LawRule
from easy_debug.analysis.engine.registry import all_rules

in_this_process = pytest.mark.usefixtures("each_device")

JOB = """
    import os, sys, time, torch, torch.distributed as dist

    fault, steps = sys.argv[1], int(sys.argv[2])
    model = torch.nn.Linear(8, 8)
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for step in range(steps):
        if fault == "slow" and dist.get_rank() and step in (3, 6):
            while not os.path.exists(f"go{step}"):
                time.sleep(0.05)
        model(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()
        if not (fault == "stale" and os.path.exists("now")):
            optimizer.zero_grad()
        time.sleep(0.02)
    if dist.is_initialized():
        dist.destroy_process_group()
"""
RUN = ["-m", "easy_debug", "run", "--level", "fingerprint", "--run-id", "run"]
FOLDER = "logs/default/run"


class OneBatch(Loop):
    def batch(self, step, micro=0):
        return super().batch(0)


class Uncleared(Loop):
    def clear(self, step):
        pass


@in_this_process
def test_a_suspicion_leaves_the_exit_status_alone_unless_strict():
    run = OneBatch().record()
    plain, strict = (cli("check", run, "--json", *flags) for flags in ([], ["--strict"]))
    assert (plain.status, plain.json["findings"], strict.status, strict.json["suspicions"]) == (0, [], 1, [])
    assert plain.json["suspicions"] == strict.json["findings"] and strict.json["first"]["kind"] == "training"
    assert cli("check", run).out.startswith(
        "OK  no fault found, but 1 suspicion\n\nsuspicion: the batch at step 1"
    )
    assert said(ed.check(run, ignore="repeated-batch")) == []


@in_this_process
def test_filters_narrow_what_the_laws_say():
    run = Uncleared().record()
    assert said(ed.check(run, include=r"^2\.")) == [("finding", "stale-gradient", "2.weight", 1)]
    assert said(ed.check(run, steps="1-"))[0] == ("finding", "stale-gradient", "0.weight", 2)


@pytest.mark.parametrize("rule", [rule for rule in all_rules().values() if issubclass(rule, LawRule)])
def test_explain_shows_a_faulty_job_and_its_twin_on_one_screen(rule):
    out = cli("explain", rule.code).out
    assert all(line in out for line in f"{rule.faulty}\n{rule.correct}".splitlines())
    assert rule.faulty != rule.correct and len(out.splitlines()) <= 24


@in_this_process
def test_a_correct_run_that_is_cut_off_at_any_line_breaks_no_law():
    class Mean(Loop):
        world = 2

        def between(self, step):
            for weight, a, b in zip(self.weights, self.gradients_of(0, step), self.gradients_of(1, step)):
                weight.grad = (a + b) / 2
            torch.nn.utils.clip_grad_norm_(self.weights, 0.1)

    for run in (Mean(steps=2).record(), Loop(steps=2).record()):
        index = max(run.rglob("index-*"))
        lines = index.read_bytes().splitlines(keepends=True)
        for kept in range(1, len(lines)):
            index.write_bytes(b"".join(lines[:kept]))
            report = ed.check(run)
            assert said(report) == [] and not report.ok, (kept, report)


@in_this_process
def test_the_laws_do_not_pass_a_run_that_has_no_samples_of_updates():
    shutil.copytree(Path(__file__).parent / "formats/version_1_fingerprints", "old")
    checks = {each["code"]: each["status"] for each in ed.check("old").checks}
    assert {checks[code] for code, rule in all_rules().items() if issubclass(rule, LawRule)} == {"skipped"}


@in_this_process
def test_a_job_whose_optimizer_was_not_watched_is_told_what_was_not_checked():
    with recording("run") as folder, ed.watch(model := mlp()):
        train(model, torch.optim.SGD(model.parameters(), 0.1))
    assert "(no optimizer's step was recorded)" in str(ed.check(folder))


@in_this_process
def test_gradients_that_were_not_recorded_are_not_lost():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recording("run") as folder, ed.watch(model, optimizer, phases=["local_grad", "optimizer"]):
        train(model, optimizer)
    assert said(ed.check(folder)) == []


def has_steps(steps):
    return (
        any(Path(FOLDER).rglob("index-*"))
        and cli("ls", FOLDER).status == 0
        and len(ed.open_run(FOLDER).steps) > steps
    )


def test_follow_ends_at_the_first_finding_while_the_job_goes_on():
    with started(*RUN, script(JOB), "stale", 10**6) as job:
        until(lambda: has_steps(3))
        with started("-m", "easy_debug", "check", FOLDER, "--follow", "--json") as follower:
            assert "following" in follower.stderr.readline()
            made = len(ed.open_run(FOLDER).steps)
            until(lambda: has_steps(made + 30))
            assert follower.poll() is None
            Path("now").touch()
            first = json.loads(finished(follower, check=False).stdout)["first"]
        assert (follower.returncode, first["code"], job.poll()) == (1, "stale-gradient", None)
        assert first["step"] == ed.check(FOLDER).first.step > made + 30
    # A job that was killed has ended too.
    assert cli("check", FOLDER, "--follow", "--ignore", "stale-gradient").status == 2


def test_follow_waits_for_a_job_that_has_not_begun_but_not_for_ever():
    follow = "-m", "easy_debug", "check", FOLDER, "--follow"
    impatient = python(*follow, check=False, EASY_DUMP_WAIT_SECONDS=1)
    assert impatient.returncode == 2 and "no such file or folder" in impatient.stderr
    with started(*follow) as follower:
        assert "has no run yet" in follower.stderr.readline()
        python(*RUN, script(JOB), "stale", 3)
        assert finished(follower).stdout.startswith("OK")


def test_follow_sits_out_a_slow_rank_and_ends_with_the_job_and_run_gives_the_verdict():
    follow = "-m", "easy_debug", "check", FOLDER, "--follow"
    with started(*torchrun(2), *RUN, script(JOB), "slow", 9) as job:
        until(lambda: has_steps(2))
        with started(*follow) as follower:
            until(lambda: "so far, rank 1 never arrived" in follower.stderr.readline())
            Path("go3").touch()
            until(lambda: has_steps(5))
            impatient = python(*follow, check=False, EASY_DUMP_WAIT_SECONDS=1)
            assert impatient.returncode == 1 and impatient.stdout.startswith("HANG  rank 1 never arrived")
            Path("go6").touch()
            assert re.match(r"OK  no fault found\n.*on 2 ranks, steps 0-8", finished(follower).stdout, re.DOTALL)
        assert finished(job).stderr.endswith(
            f"easy-debug: OK  no fault found\neasy-debug: next: easy-debug check {FOLDER}\n"
        )


def test_run_prints_a_finding_and_keeps_the_scripts_exit_status():
    Path("now").touch()
    lines = python(*RUN, script(JOB), "stale", 3).stderr.splitlines()
    assert lines[1].startswith("easy-debug: FAULT  the gradient at step 1") and "[stale-gradient]" in lines[2]
    assert "FAULT" not in python(*RUN[:3], "--no-check", script(JOB), "stale", 3).stderr


def test_ranks_that_disagree_on_a_gradient_are_told_what_it_holds():
    job = """
        import torch
        from torch import nn

        torch.distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(nn.Linear(16, 8))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(torch.distributed.get_rank())
        model(torch.randn(4, 16)).square().mean().backward()
        with model.no_sync():
            model(torch.randn(4, 16)).square().mean().backward()
        optimizer.step()
        torch.distributed.destroy_process_group()
    """
    python(*torchrun(2), *RUN, script(job))
    report = ed.check(FOLDER)
    assert report.first.code == "replica-mismatch"
    assert "[unreduced-gradient]\n  on rank 0 it holds only what rank 0 made in backward pass 1 of 2" in str(
        report
    )


def test_only_a_pass_on_several_ranks_points_to_verify():
    class Replicas(Loop):
        world = 2

        def batch(self, step, micro=0):
            return numbers(6, 8, seed=step)

    passed = Replicas().check()
    assert passed.ok and "easy-debug verify RUN SCRIPT" in str(passed)
    lacking = Replicas().record()
    shutil.rmtree(lacking / "rank_00001")
    for report in (Loop().check(), Replicas(clear=lambda step: None).check(), ed.check(lacking)):
        assert "easy-debug verify" not in str(report)
