"""An elastic job that comes back with fewer, more or other ranks."""

import shutil
import time

import pytest
import torch
from building import Process, first, values
from recording import cli, mlp, numbers, record

import easy_debug as ed
from easy_debug.analysis.commands.follow_run import follow_run
from easy_debug.analysis.options import Options
from easy_debug.schema.layouts import Replicated

SIZES = [(4, 2), (2, 4), (2, 1), (1, 2), (4, 2, 4), (2, 4, 3)]


def attempt(world, steps, ranks=None, dies=False, odd=None, run="run"):
    """If it dies, its last rank goes first, and the others wait for it in the next step."""
    for rank in range(world) if ranks is None else ranks:
        process = Process(run, rank, world)
        for process.step in steps:
            process.record(
                "dump", "x", values(4, seed=process.step) + (odd == (rank, process.step)), layout=Replicated()
            )
            process.call(shapes=((world,),), line=f"a.py:{steps[0]}")
        if dies:
            process.step += 1
            process.kill()
            if rank < world - 1:
                process.record("dump", "x", values(4, seed=process.step), layout=Replicated())
                process.call(hangs=True)
        process.close()
    time.sleep(0.002)


def elastic(sizes, odd=None):
    for number, world in enumerate(sizes):
        attempt(world, range(2 * number, 2 * number + 2), dies=number < len(sizes) - 1, odd=odd)
    return "run"


@pytest.mark.parametrize("sizes", SIZES)
def test_a_healthy_job_passes_at_any_sizes(sizes):
    run = elastic(sizes)
    report = ed.check(run)
    assert report.ok and f"attempt 0 had {sizes[0]} rank" in str(report), report
    attempt(sizes[0], range(2 * len(sizes)), run="whole")
    assert ed.compare_runs(run, "whole").ok and ed.compare_runs("whole", run).ok
    assert ed.open_run(run).world_size == sizes[-1]
    assert {(r.attempt, r.rank) for r in ed.open_run(run).records()} == {
        (number, rank) for number, world in enumerate(sizes) for rank in range(world)
    }
    assert "killed" not in cli("ls", run).out


@pytest.mark.parametrize(("sizes", "odd"), [((4, 2), (3, 1)), ((3, 4), (3, 2)), ((3, 1), (2, 0))])
def test_a_fault_is_found_in_any_attempt(sizes, odd):
    run = elastic(sizes, odd)
    assert first(ed.check(run)) == ("replica-mismatch", "x", odd[1], [odd[0]])
    attempt(sizes[0], range(4), run="whole")
    assert ed.compare_runs(run, "whole").first.step == odd[1]


@pytest.mark.parametrize("sizes", [(4, 2), (2, 4)])
def test_an_attempt_is_read_at_its_own_size(sizes):
    run = elastic(sizes)
    assert first(ed.check(run, attempt=0)) == ("hang", "all_reduce", 2, [sizes[0] - 1])
    report = ed.check(run, attempt=1)
    assert report.ok and f"on {sizes[1]} ranks, steps 2-3" in str(report)
    assert cli("check", run, "--attempt", 2).status == 2


def test_a_rank_that_has_not_come_back_is_absent():
    attempt(3, range(2), dies=True)
    attempt(3, range(2, 4), ranks=[0, 1])
    report = ed.check("run")
    assert not report.findings and "rank 2 of 3 is absent" in str(report) and not report.ok


def test_a_rank_that_wrote_nothing_in_one_attempt_is_not_behind_in_the_next():
    attempt(3, range(2), ranks=[0, 1])
    attempt(3, range(3), odd=(2, 1))
    assert first(ed.check("run", attempt=1)) == ("replica-mismatch", "x", 1, [2])


def test_the_steps_of_a_lost_host_are_no_pass():
    shutil.rmtree(f"{elastic((4, 2))}/rank_00003")
    report = ed.check("run")
    assert not (report.findings or report.ok) and "attempt 0 of run lacks rank 3 of 4" in str(report)
    assert ed.check("run", steps="2-3").ok and ed.check("run", attempt=1).ok and ed.check("run", ranks="0-2").ok
    attempt(2, range(2, 4), run="resumed")
    assert ed.compare_runs("run", "resumed", attempt=1, steps="2-3").ok


@pytest.mark.parametrize("world", [2, 3, 4])
def test_the_step_in_which_an_attempt_died_accuses_nobody(world):
    attempt(3, range(3), dies=True)
    attempt(world, range(2))
    attempt(3, range(4), run="whole")
    assert not ed.check("run").findings and not ed.compare_runs("run", "whole").findings


def test_a_rank_that_starts_anew_by_itself_is_read_beside_those_that_went_on():
    def write(process, step):
        process.step = step
        process.record("dump", "x", values(4), layout=Replicated())

    old, other = Process("run", 0, 2), Process("run", 1, 2)
    write(old, 0), write(other, 0), old.close()
    new = Process("run", 0, 2)
    time.sleep(0.005)
    write(new, 1), write(other, 1), new.close(), other.close()
    assert ed.check("run").ok and ed.check("run").compared == 2


def test_following_goes_on_into_a_smaller_attempt():
    attempt(4, range(2), dies=True)
    run, waits = ed.open_run("run"), []
    attempt(2, range(2, 4))
    outcome = follow_run(run, Options(), 0, waits.append)
    assert not outcome.findings and not waits and cli("check", "run", "--follow").status == 0


def test_hosts_that_swap_ranks_or_join_later_merge_into_one_run():
    hosts = {"a": [(4, [0, 1]), (6, [4, 5])], "b": [(4, [2, 3])], "c": [(6, [0, 1, 2, 3])]}
    for world, steps in ((4, range(2)), (6, range(2, 4))):
        for host, attempts in hosts.items():
            attempt(world, steps, dict(attempts).get(world, []), dies=world == 4, run=host)
    for host in hosts:
        assert cli("merge", host, "-o", f"as_job/{host}", "--run-id", "job").status == 0
    assert cli("merge", "as_job/b", "as_job/c", "as_job/a", "-o", "merged").status == 0
    assert ed.check("merged").ok


@pytest.mark.parametrize("sizes", [(3, 2), (2, 3)])
def test_each_attempt_is_verified_and_held_to_the_laws_at_its_own_size(sizes):
    model = mlp()

    def loss(of, rank, step):
        return of(numbers(6, 8, seed=10 * step + rank)).square().mean()

    def train(rank, world, step, scale):
        own = mlp()
        own.load_state_dict(model.state_dict())
        ed.set_step(step)
        total = sum(loss(own, each, step) for each in range(world)) / world
        gradients, optimizer = (
            torch.autograd.grad(total, list(own.parameters())),
            torch.optim.SGD(own.parameters(), 0),
        )
        with ed.watch(own, optimizer):
            loss(own, rank, step).backward()
            for weight, gradient in zip(own.parameters(), gradients):
                weight.grad.copy_(gradient)
            own[0].weight.grad *= scale
            optimizer.step()

    def job(name, scales):
        for step, (world, scale) in enumerate(zip(sizes, scales)):
            folder = record(name, lambda rank: train(rank, world, step, scale), world)  # noqa: B023
        return folder

    healthy = job("healthy", (1, 1))
    for flags in ({}, {"attempt": 0}, {"attempt": 1}):
        assert ed.check(healthy, **flags).ok and ed.verify(healthy, mlp(), **flags).ok
    for step, scales in enumerate([(2, 1), (1, 2)]):
        faulty = job(f"faulty{step}", scales)
        assert ed.verify(faulty, mlp()).first.step == step
        report = ed.check(faulty)
        assert [each.step for each in (*report.findings, *report.suspicions)][:1] == [step], report
