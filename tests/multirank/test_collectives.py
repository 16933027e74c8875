import contextlib
import os
import signal
from pathlib import Path

import pytest
from launching import SCRIPTS, python, script, started, torchrun, until
from recording import cli, needs_torch

import easy_debug as ed
from easy_debug.schema.collectives import Call, Ended, Ending
from easy_debug.store.runs import collective_log

HANGS = {
    "sleep": ("absent", [1]),
    "extra-broadcast": ("mismatch", [1]),
    "early-end": ("absent", [1]),
    "raise": ("exception", [1]),
    "shapes": ("mismatch", [1]),
    "cycle": ("cycle", [0, 1]),
    "unmatched-send": ("unmatched", [1, 2]),
}


def line_of(name):
    lines = (SCRIPTS / "hangs.py").read_text().splitlines()
    return f"hangs.py:{next(number for number, line in enumerate(lines, 1) if line.endswith(f'# {name}'))}"


@pytest.mark.parametrize("name", HANGS)
def test_the_culprit_is_named_from_the_live_folder_and_after_sigkill(name):
    def is_named():
        with contextlib.suppress(ed.EasyDebugError):
            first = ed.check("logs").first
            found = first and (first.kind, first.cause, first.ranks, first.step, first.source)
            return found == ("collective", *HANGS[name], 2, line_of(name)) and (
                name != "sleep" or line_of("asleep") in first.message
            )

    with started(*torchrun(3), SCRIPTS / "hangs.py", name, EASY_DUMP_STALL_SECONDS=1) as process:
        try:
            until(is_named, 90)
        finally:
            print(cli("check", "logs").out)
            for path in Path().glob("pid*") if process.poll() is None else ():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(path.read_text()), signal.SIGKILL)
        process.communicate(timeout=60)
    assert is_named()
    assert (
        cli("merge", "logs", "-o", "merged").status == 0
        and cli("check", "merged", "--html", "page.html").status == 1
    )
    if name in ("sleep", "raise"):
        assert "hangs.py" in next(Path("merged").glob("rank_00001/stacks-*")).read_text()


def test_correct_collectives_are_quiet_and_wrong_results_and_stragglers_are_found():
    python(*torchrun(3), SCRIPTS / "collectives.py", EASY_DUMP_STRICT=1)
    for level in ("tensor", "fingerprint"):
        report = ed.check(f"logs/everything-{level}")
        assert report.ok and report.compared > 40 and "as with a branch on rank" in report.warnings[0], report
    for index in ed.open_run("logs/everything-tensor").indexes:
        log = list(collective_log.read_log(index))
        ended = {line.id for line in log if isinstance(line, Ended) and line.how is not Ending.FAILED}
        assert {line.id for line in log if isinstance(line, Call)} == ended
    first = ed.check("logs/scrambled-fingerprint").first
    assert (first.kind, first.name, first.ranks) == ("collective", "broadcast", [1, 2])
    report = ed.check("logs/straggler-None")
    assert report.ok and report.warnings[0].startswith("rank 2 is a straggler")
    needs_torch("2.13")
    assert "not the sum of the inputs" in ed.check("logs/strided_sum-tensor").first.message


def test_no_thread_or_callback_of_ours_is_left_when_the_interpreter_ends():
    """One that is inside torch then aborts the process."""
    job = """
        import atexit, threading

        def last():
            dist.all_reduce(torch.ones(1))
            ours = [thread.name for thread in threading.enumerate() if "easy-debug" in thread.name]
            # In one write, since both ranks print at once.
            print(f"{ours} {hasattr(dist.Work.wait, '__wrapped__')};", end="", flush=True)

        atexit.register(last)
        import torch, torch.distributed as dist

        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        atexit.register(lambda: dist.broadcast(torch.ones(1), 0))
    """
    assert python(*torchrun(2), "-m", "easy_debug", "run", script(job)).stdout == "[] False;" * 2
    calls = ed.open_run("logs").records(rank=1, phase="collective")
    assert [call.name for call in calls] == ["all_reduce", "broadcast"] and ed.check("logs").ok
