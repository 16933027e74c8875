import io
import os
import shutil
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from recording import cli, mlp, numbers, record, recording

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.store.transfer import merge as merging


def job(rank, steps=range(3)):
    model = mlp()
    with ed.watch(model, phases=["output"]):
        for step in steps:
            ed.set_step(step)
            model(numbers(2, 8, seed=step))
            easy_dump(numbers(64, seed=step), "x")


def hosts(ids=("job", "job"), worlds=(4, 4)):
    return [
        record(name, job, world, ranks, root=host)
        for name, world, host, ranks in zip(ids, worlds, "ab", ([0, 1], [2, 3]))
    ]


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


def test_a_merge_equals_folders_copied_over_each_other_and_leaves_its_sources_alone():
    sources = hosts()
    before = list(map(contents, sources))
    ran = cli("merge", *sources, "-o", "merged")
    assert ran.status == 0 and "ranks 0-3 of 4" in ran.out and "absent" not in ran.out
    for source in sources:
        shutil.copytree(source, "copied", dirs_exist_ok=True)
    assert contents("merged") == contents("copied") and list(map(contents, sources)) == before
    assert ed.check("merged").verdict == ed.check("copied").verdict == "identical"
    assert ": 0 new files" in cli("merge", *sources, "-o", "merged").out


def test_a_merge_can_be_repeated_as_the_job_grows():
    with recording("job") as source:
        job(0, [0])
        cli("merge", source, "-o", "merged")
        job(0, [0, 1])
    cli("merge", source, "-o", "merged")
    assert contents("merged") == contents(source)


def test_a_part_can_be_fetched_and_the_rest_later():
    sources = hosts()
    ran = cli("merge", *sources, "-o", "merged", "--steps", "1", "--ranks", "1-2")
    run = ed.open_run("merged")
    assert (run.steps, run.ranks) == ([1], [1, 2]) and "absent: ranks 0,3" in ran.out
    assert not list(Path("merged").rglob("step_000000*")) and cli("check", "merged", "--ranks", "1-2").status == 0
    cli("merge", *sources, "-o", "merged")
    assert ed.check("merged").verdict == "identical" and ed.open_run("merged").steps == [0, 1, 2]


def test_different_runs_are_refused_before_anything_is_written_unless_named_as_one():
    sources = hosts(ids=("one", "two"))
    ran = cli("merge", *sources, "-o", "merged")
    assert ran.status == 2 and "(one)" in ran.err and "(two)" in ran.err and not os.path.exists("merged")
    assert cli("merge", *sources, "-o", "merged", "--run-id", "both").status == 0
    assert ed.open_run("merged").id == "both" and ed.check("merged").ok


def test_conflicting_world_sizes_are_refused():
    ran = cli("merge", *hosts(worlds=(4, 8)), "-o", "merged")
    assert ran.status == 2 and "world size 4" in ran.err and "has 8" in ran.err and not os.path.exists("merged")


@pytest.mark.parametrize("member", ["../escaped", "job/../../escaped"])
def test_an_archive_member_cannot_land_outside_the_output(member):
    source = hosts()[0]
    with tarfile.open("a.tar", "w") as tar, zipfile.ZipFile("a.zip", "w") as archive:
        tar.add(source, "job")
        tar.addfile(tarfile.TarInfo(member), io.BytesIO())
        archive.writestr(member, "")
    for name in ("a.tar", "a.zip"):
        ran = cli("merge", name, "-o", "out/merged")
        assert ran.status == 2 and "outside" in ran.err and not list(Path().rglob("escaped"))


def test_a_damaged_source_file_is_named_and_fetched_once_it_is_mended():
    sources = hosts()
    victim = next(sources[1].rglob("*.pt"))
    good = victim.read_bytes()
    victim.write_bytes(good[:300] + bytes([good[300] ^ 1]) + good[301:])
    ran = cli("merge", *sources, "-o", "merged")
    assert ran.status == 2 and victim.name in ran.err and cli("check", "merged").status == 2
    victim.write_bytes(good)
    assert cli("merge", *sources, "-o", "merged").status == cli("check", "merged").status == 0


def change_byte(path, at=-3):
    data, stat = bytearray(path.read_bytes()), path.stat()
    data[at] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def lose_record(path):
    lines = path.read_bytes().splitlines(keepends=True)
    lines.remove(next(line for line in lines if line.startswith(b'{"step":1,')))
    path.write_bytes(b"".join(lines))


@pytest.mark.parametrize("flags", [(), ("--steps", "0-1")])
@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("step_000001*.pt", change_byte),
        ("step_000001*.bin", change_byte),
        ("index-*", lambda path: change_byte(path, 70)),
        ("index-*", lambda path: change_byte(path, -200)),
        ("index-*", lose_record),
    ],
)
def test_a_repeated_merge_mends_a_damaged_copy(pattern, harm, flags):
    command = "merge", record("job", job), "-o", "merged", *flags
    assert cli(*command).status == cli("check", "merged").status == 0
    good = contents("merged")
    harm(next(Path("merged").glob(pattern)))
    assert cli("check", "merged").status == 2
    assert cli(*command).status == cli("check", "merged").status == 0 and contents("merged") == good


def test_a_merge_of_other_steps_does_not_hide_a_line_that_the_copy_or_the_source_lost():
    source = record("job", job)
    cli("merge", source, "-o", "merged", "--steps", "1")
    lose_record(next(Path("merged").glob("index-*")))
    assert cli("merge", source, "-o", "merged", "--steps", "2").status == 0
    assert ed.compare_runs("merged", source, steps="1-2").verdict == "identical"
    lose_record(next(source.glob("index-*")))
    assert cli("merge", source, "-o", "part", "--steps", "0-1").status == 2
    assert "lacks 1 of its lines" in cli("check", "part").out


@pytest.mark.parametrize("done", [0, 1])
def test_a_merge_that_did_not_finish_is_no_pass_until_it_is_repeated(done, monkeypatch):
    sources, add, calls = hosts(), merging._Merger.add, iter(range(9))

    def add_until_interrupted(*arguments):
        if next(calls) == done:
            raise KeyboardInterrupt
        add(*arguments)

    monkeypatch.setattr(merging._Merger, "add", add_until_interrupted)
    assert cli("merge", *sources, "-o", "merged").status == 130
    for command in (["check", "merged"], ["compare", "merged", sources[0]]):
        ran = cli(*command, "--ranks", "0-1")
        assert ran.status == 2 and "merge into merged did not finish" in (ran.out + ran.err).splitlines()[0]
    assert cli("merge", *sources, "-o", "merged").status == cli("check", "merged").status == 0


def test_merges_at_once_into_one_folder_do_not_collide():
    sources = list(map(str, hosts()))
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: merging.merge(sources, "merged"), range(6)))
    assert sorted(bool(result.files) for result in results) == [False] * 5 + [True]
    assert contents("merged") == contents(sources[0]) | contents(sources[1]) and ed.check("merged").ok
