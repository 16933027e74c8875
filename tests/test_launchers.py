"""Ranks that a hand or a script starts with RANK set, so that no agent tells them a run id."""

import contextlib
import os
import shutil
import tempfile

import pytest
from launching import finished, free_port, script, started
from recording import cli

import easy_debug as ed
from easy_debug.ranks import run_id
from easy_debug.ranks.identity import Identity
from easy_debug.schema.header import Header
from easy_debug.store.runs.writer import Writer

JOB = """
    import os, sys, time, torch.distributed as dist
    import easy_debug as ed

    def child(name, waits_for):
        if pid := os.fork():
            return pid
        ed.easy_dump(1, name)
        open(f"{name}{rank}", "w").close()
        while not os.path.exists(waits_for):
            time.sleep(0.02)
        ed.easy_dump(2, name)
        ed.reset_run_id()
        os._exit(len(ed.flush()))

    rank, children = int(os.environ["RANK"]), []
    if rank < 2:
        ed.easy_dump("settings", "before", ranks="0-1")
    if rank == 2:
        os.waitpid(child("gone", "."), 0)
        children.append(child("lives", "agreed"))
        while not os.path.exists("lives2"):
            time.sleep(0.02)
    assert ed.flush() == []
    dist.init_process_group("gloo")
    if rank:
        dist.barrier()
    ed.easy_dump(7, "after", 1)
    if not rank:
        dist.barrier()
    if children:
        open("agreed", "w").close()
        assert os.waitpid(children[0], 0)[1] == 0
    dist.barrier()
    dist.destroy_process_group()
"""
# So that the ranks share one import of torch. Each has a temporary folder of its own, as on a host of its own.
LAUNCHER = """
    import os, runpy, sys, torch.distributed

    pids = []
    for rank in range(3):
        if not (pid := os.fork()):
            os.mkdir(f"tmp{rank}")
            os.environ.update(RANK=str(rank), TMPDIR=os.path.abspath(f"tmp{rank}"))
            sys.modules["tempfile"].tempdir = None
            runpy.run_path("job.py")
            sys.exit()
        pids.append(pid)
    sys.exit(any([os.waitpid(pid, 0)[1] for pid in pids]))
"""


def test_what_is_recorded_before_the_group_is_up_joins_the_agreed_run(tmp_path):
    script(JOB)
    settings = {"WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with started(script(LAUNCHER, "launcher.py"), EASY_DUMP_MIRROR=f"file://{tmp_path}/far", **settings) as job:
        assert "easy_debug" not in finished(job).stderr
    assert cli("merge", "logs/default", "-o", "merged").status == 0
    archive = shutil.make_archive("packed", "tar", "logs/default")
    expected = [(0, "before"), (1, "before"), *[(2, "gone"), (2, "lives")] * 2, *((r, "after") for r in range(3))]
    for place in ("logs/default", "far/default", "merged", archive):
        run = ed.open_run(place)
        assert sorted((record.rank, record.name) for record in run.records()) == sorted(expected), place
        assert all(record.load() for record in run.records()) and len(run.attempts) == 1
        assert ed.check(run).ok and len({index.folder.rpartition("rank_")[0] for index in run.indexes}) == 1
    # The other is the way there, for rank 2's children.
    assert len(os.listdir("logs/default")) == 2 and os.listdir("far/default") == [run.id]


@contextlib.contextmanager
def in_step(monkeypatch, variables):
    with monkeypatch.context() as patch:
        for pair in f"RANK=0 MASTER_ADDR=127.0.0.1 SLURM_JOB_ID=7 {variables}".split():
            patch.setenv(*pair.split("="))
        patch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir="."))
        yield


@pytest.mark.parametrize(
    ("variables", "is_shared"),
    [
        ("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PTY_PORT=4000", False),
        ("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 SLURM_PTY_PORT=4000", False),
        ("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1", False),
        ("SLURM_STEP_ID=4294967290 SLURM_NTASKS=2", False),
        ("SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2", True),
    ],
)
def test_a_step_of_slurm_names_the_run_only_if_it_is_no_shell(monkeypatch, variables, is_shared):
    ids = set()
    for _ in range(2):
        with in_step(monkeypatch, variables):
            ids.add(run_id.agree(Identity(0, 2, "env"), 0)[0])
    assert (ids == {"run_slurm_7_0"}) if is_shared else len(ids) == 2


@pytest.mark.parametrize("child_is_there", [False, True])
def test_a_rank_that_began_under_slurms_id_joins_those_that_began_later(monkeypatch, on, child_is_there):
    with in_step(monkeypatch, "SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 WORLD_SIZE=2"):
        ed.easy_dump(1, "before")
        monkeypatch.setattr("easy_debug.ranks.identity._last_group", Identity(0, 2, "group"))
        monkeypatch.setattr(run_id, "_from_group", lambda key, proposal: "agreed")
        if child_is_there:
            header = Header(run_id="agreed", rank=0, world_size=2, worker="child")
            Writer("logs/default/agreed/rank_00000", header).close()
        ed.easy_dump(1, "after")
    assert os.listdir("logs/default") == ["agreed"]
    assert [record.name for record in ed.open_run("logs").records()] == ["before", "after"]


def test_a_folder_that_cannot_be_moved_says_so_and_merges(monkeypatch, on, recwarn):
    def refuse(*_):
        raise OSError("this file system renames no folders")

    with in_step(monkeypatch, "WORLD_SIZE=2"):
        ed.easy_dump(1, "before")
        monkeypatch.setattr("easy_debug.ranks.identity._last_group", Identity(0, 2, "group"))
        monkeypatch.setattr(run_id, "_from_group", lambda key, proposal: "agreed")
        monkeypatch.setattr(os, "replace", refuse)
        ed.easy_dump(1, "after")
        ed.easy_dump(1, "later")
    assert sum("could not be moved" in str(warning.message) for warning in recwarn) == 1
    run = ed.open_run("logs")
    assert (run.id, len(run.records())) == ("agreed", 3) and "could not be moved" in str(ed.check(run))
