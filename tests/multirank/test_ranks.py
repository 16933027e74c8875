import os
import re
import sys

import pytest
from launching import PROJECT, SCRIPTS, environment, finished, free_port, python, script, started, torchrun
from recording import cli, needs_torch, where

import easy_debug as ed


def test_the_console_keeps_order_under_tee_and_lone_dumps_share_one_folder():
    out = python(*torchrun(3, "--standalone", "--tee=3"), SCRIPTS / "console.py").stdout
    assert re.findall(r"(\w+) of (\d)", out) == [(word, rank) for rank in "012" for word in ("first", "second")]
    assert re.search(r"0,2 +\[4\] +float32 +1 .*\n.*1 +\[4\] +float32 +2 .*<- odd", out)
    assert out.count("caught: model > bias is out of sync: rank 2 differs from ranks 0-1") == 3
    assert out.count("caught: print_summary: rank 1 never entered it") == 2
    assert len(os.listdir("logs/default")) == 1
    assert [(r.rank, r.name) for r in ed.open_run("logs").records()] == [(1, "after destroy"), (2, "before init")]


def test_one_flipped_bit_on_rank_0_is_the_first_finding():
    job = PROJECT / "distributed/ddp_job.py"
    with started(*torchrun(3), job) as good, started(*torchrun(3), job, "--fault-rank=0", "--bit=0") as bad:
        finished(good), finished(bad)
    # Two jobs that start together get two folders.
    reports = sorted(
        (ed.compare_ranks(f"logs/default/{name}") for name in os.listdir("logs/default")), key=lambda r: r.verdict
    )
    assert [report.verdict for report in reports] == ["different", "identical"]
    assert where(reports[0]) == ("replica", "weights", "blocks.1.mlp.up.weight", 10, [0])


def test_spawned_ranks_share_a_folder_before_and_after_init():
    job = """
        import sys, torch.distributed as dist, torch.multiprocessing as mp
        from easy_debug import easy_dump

        def work(rank, port):
            easy_dump(1, "before")
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            easy_dump(1, "after")
            dist.barrier()
            dist.destroy_process_group()

        if __name__ == "__main__":
            mp.spawn(work, (sys.argv[1],), nprocs=2)
    """
    python(script(job), free_port())
    (name,) = os.listdir("logs/default")
    assert sorted(os.listdir(f"logs/default/{name}")) == ["rank_00000", "rank_00001"]
    assert cli("check", "logs", "--json").json["compared"] == 2


def test_an_elastic_restart_keeps_its_attempts_apart():
    needs_torch("2.13")  # In 2.4 the store does not outlive a restart.
    job = """
        import os, time
        from easy_debug import easy_dump

        first, rank = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0", os.environ["RANK"]
        for step in range(3) if first else range(1, 4):
            easy_dump(step + (first and step == 2 and rank == "1"), "x", step)
        open(f"done{rank}", "w").close()
        while first and not (rank == "1" and os.path.exists("done0")):
            time.sleep(0.05)
        os._exit(1) if first else None
    """
    python(*torchrun(2, "--standalone", "--max-restarts=1"), script(job))
    report = ed.check("logs")
    assert (report.verdict, report.compared) == ("identical", 4) and "newest attempt" in report.warnings[0]
    assert ed.compare_ranks("logs", attempt=0).first.step == 2


PROMPT = """
    import os, sys, torch, torch.distributed as dist, torch.multiprocessing as mp
    import easy_debug as ed

    def work(rank, port=None):
        address = {"init_method": f"tcp://127.0.0.1:{port}", "rank": rank, "world_size": 2} if port else {}
        dist.init_process_group("gloo", **address)
        secret = 41 + rank
        ed.set_trace(rank=1)
        dist.all_reduce(total := torch.ones(1))
        ed.rank_print("total", int(total))
        dist.destroy_process_group()

    if __name__ == "__main__":
        if "RANK" in os.environ:
            work(int(os.environ["RANK"]))
        else:
            mp.start_processes(work, (sys.argv[2],), nprocs=2, start_method=sys.argv[1])
"""


@pytest.mark.parametrize("launcher", ["torchrun", "spawn", "fork"])
@pytest.mark.parametrize("command", ["continue", "quit"])
def test_at_the_prompt_continuing_resumes_the_job_and_quitting_ends_it(launcher, command):
    pexpect = pytest.importorskip("pexpect")
    arguments = (
        [*torchrun(2), script(PROMPT)] if launcher == "torchrun" else [script(PROMPT), launcher, str(free_port())]
    )
    with pexpect.spawn(sys.executable, arguments, env=environment(), timeout=120, encoding="utf-8") as terminal:
        terminal.expect_exact("[rank 1] ")
        terminal.sendline("p secret * 1000")
        terminal.expect_exact("42000")
        terminal.sendline(command)
        terminal.expect(pexpect.EOF)
        assert ("total 2" in terminal.before, terminal.wait() == 0) == (command == "continue",) * 2


def test_run_watches_the_ranks_that_a_script_spawns():
    job = """
        import sys, torch, torch.distributed as dist, torch.multiprocessing as mp

        def work(rank, port):
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), 0.1 + 0.1 * rank)
            for batch in torch.utils.data.DataLoader(torch.arange(24.0).view(6, 4) + rank, 3, num_workers=1):
                model(batch).sum().backward()
                optimizer.step()
            dist.destroy_process_group()

        if __name__ == "__main__":
            mp.spawn(work, (sys.argv[1],), nprocs=2)
    """
    ran = python("-m", "easy_debug", "run", script(job), free_port(), ENABLE_EASY_DUMP="")
    report = cli(*ran.stderr.rpartition("next: easy-debug")[2].split(), "--json").json
    assert (report["first"]["cause"], report["warnings"]) == ("learning_rate", [])
