import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
import torch
from recording import cli, mlp, numbers, record, recording, train

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.schema.header import VERSION


def job(rank):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with ed.watch(model, optimizer):
        losses = []
        for step in range(4):
            easy_dump(numbers(20_000, seed=step), "x")
            losses += train(model, optimizer, 1)
    return losses


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


HARMS = {
    "a flipped bit": lambda path: flip(path, 400),
    "a flipped bit at the start": lambda path: flip(path, 1),
    "truncation": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "deletion": Path.unlink,
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("pattern", ["step_000001*.pt", "step_000001*.bin"])
def test_a_damaged_file_is_named_and_is_neither_a_difference_nor_a_pass(harm, pattern):
    run, baseline = record("run", job, 2), record("baseline", job, 2)
    victim = next(run.glob(f"rank_00001/{pattern}"))
    HARMS[harm](victim)
    for command in (
        ["check", run],
        ["compare", "--across-ranks", run],
        ["compare", run, baseline],
        ["compare", baseline, run],
    ):
        ran = cli(*command, "--json")
        assert (
            ran.status == 2
            and ran.json["first"] is None
            and any(victim.name in warning for warning in ran.json["warnings"])
        )


@pytest.mark.parametrize("harm", ["lose a line", "garble a line", "garble the header", "cut the end"])
def test_a_damaged_index_is_never_a_pass_nor_a_finding(harm):
    run, baseline = record("run", job, 2), record("baseline", job, 2)
    index = next(run.glob("rank_00001/index-*"))
    lines = index.read_bytes().splitlines(keepends=True)
    at = next(number for number, line in enumerate(lines) if line.startswith(b'{"step":2') and b'"dump"' in line)
    lines = {
        "lose a line": lines[:at] + lines[at + 1 :],
        "garble a line": [*lines[:at], lines[at][:40] + b"\n", *lines[at + 1 :]],
        "garble the header": [b"{\n", *lines[1:]],
        "cut the end": [*lines[:at], lines[at][:40]],
    }[harm]
    index.write_bytes(b"".join(lines))
    assert [
        cli(*command).status
        for command in (["check", run], ["compare", "--across-ranks", run], ["compare", run, baseline])
    ] == [2, 2, 2]


def test_a_newer_format_is_refused_with_a_request_to_upgrade():
    index = next(record("run", job).glob("index-*"))
    index.write_text(index.read_text().replace(f'"version":{VERSION},', f'"version":{VERSION + 1},', 1))
    ran = cli("check", "logs/run")
    assert ran.status == 2 and "Upgrade" in ran.err


def test_a_rank_that_did_not_end_is_named_with_the_last_thing_it_recorded():
    record("run", job, 2, [0])
    with recording("run", 1, 2) as run:
        job(1)
        ran = cli("check", run)
    assert ran.status == 2 and "rank 1 did not end cleanly" in ran.out and "optimizer at step 3" in ran.out


def test_the_newest_attempt_of_a_step_is_compared_and_the_report_says_so():
    def attempt(steps, odd):
        return lambda rank: [easy_dump(step + (rank == odd and step == 2), "x", step) for step in steps]

    record("run", attempt(range(3), odd=1), 3)
    run = record("run", attempt(range(2, 4), odd=None), 3)
    report = ed.compare_ranks(run)
    assert (report.verdict, report.compared) == ("identical", 4) and "newest attempt" in report.warnings[0]
    assert ed.compare_ranks(run, attempt=0).first.ranks == [1]
    assert ed.compare_runs(run, record("whole", attempt(range(4), None), 3)).verdict == "identical"


def test_past_the_budget_fingerprints_remain_with_one_warning():
    with pytest.warns(RuntimeWarning, match="EASY_DUMP_MAX_BYTES") as caught:
        run = record("run", job, max_bytes="200kB")
    assert len(caught) == 1 and sum(path.stat().st_size for path in run.glob("step_*")) <= 200_000
    last = ed.open_run(run).records(name="x")[-1]
    assert last.stats["norm"] == pytest.approx(numbers(20_000, seed=3).norm().item(), 1e-4)
    with pytest.raises(ed.EasyDebugError, match="not kept"):
        last.load()
    assert ed.check(run).ok and ed.compare_runs(run, record("whole", job)).verdict == "identical"


def test_reset_disk_usage_starts_the_budget_anew():
    with recording("run", max_bytes="100kB"), pytest.warns(RuntimeWarning):
        paths = [
            easy_dump(numbers(20_000)),
            easy_dump(numbers(20_000)),
            ed.reset_disk_usage() or easy_dump(numbers(20_000)),
        ]
    assert [path is not None for path in paths] == [True, False, True]


def test_only_the_last_steps_keep_their_values_and_only_our_files_are_deleted():
    theirs = Path("logs/run/step_000000_func_x_uuid_000000.pt")
    theirs.parent.mkdir(parents=True)
    theirs.write_text("mine")
    run = record("run", job, keep_steps=2)
    assert {path.name[:11] for path in run.glob("step_*") if path != theirs} == {"step_000002", "step_000003"}
    assert theirs.read_text() == "mine" and ed.check(run).ok and "dropped" in cli("ls", run).out
    assert [found.load().shape for found in ed.open_run(run).records(name="0.weight", step=2)] == [(16, 8)] * 2
    assert cli("merge", run, "-o", "merged").status == 0 and ed.check("merged").ok


def survives(**settings):
    """Return the warnings of a job whose losses must be those of an unrecorded one."""
    expected = job(0)
    with warnings.catch_warnings(record=True) as caught, recording("run", **settings):
        warnings.simplefilter("always")
        assert job(0) == expected
    return [str(warning.message) for warning in caught if "easy_debug" in str(warning.message)]


def test_a_folder_that_cannot_be_written_leaves_the_job_alone():
    Path("file").touch()
    (message,) = survives(root="file")
    assert "cannot write" in message


@pytest.mark.parametrize("size", ["256k", "8k"])
def test_a_full_disk_leaves_the_job_alone(size):
    disk = Path("disk").resolve()
    disk.mkdir()
    if (
        not shutil.which("mount")
        or subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", disk], capture_output=True
        ).returncode
    ):
        pytest.skip("mounting a small file system is not allowed here")
    try:
        assert len(survives(root=disk)) == 1
        assert ed.check(disk / "run").first is None
    finally:
        subprocess.run(["umount", "-l", disk], check=True)
