"""Two torchrun agents with a dump root each, a real sshd, and a real S3 server."""

import contextlib
import os
import shutil

import fsspec.asyn
import pytest
import servers
from building import Process, values
from launching import finished, free_port, python, script, started, torchrun, until
from recording import cli, where

import easy_debug as ed
from easy_debug.store.sources import Url
from easy_debug.store.transfer.mirror import Mirror

pytestmark = pytest.mark.xdist_group("hosts")
JOB = """
    import os, time, torch, torch.distributed as dist

    clock, skew = time.time, float(os.environ["SKEW"])
    time.time = lambda: clock() + skew
    from easy_debug import easy_dump

    dist.init_process_group("gloo")
    for step in range(3):
        easy_dump(torch.arange(1000.0) + step + (dist.get_rank() == 3 and step == 2), "weights", step)
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with servers.s3(tmp_path_factory.mktemp("s3")) as (_, variables):
        yield variables


def launch(folder, rendezvous, **settings):
    port, job = free_port(), script(JOB, folder / "job.py")
    with contextlib.ExitStack() as stack:
        agents = []
        for node, host in enumerate(("a", "b's host")):
            static = [f"--node-rank={node}", f"--master-port={port}"]
            flags = (
                static
                if rendezvous == "static"
                else ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
            )
            agents.append(
                stack.enter_context(
                    started(
                        *torchrun(2, "--nnodes=2", *flags),
                        job,
                        EASY_DUMP_ROOT=folder / host,
                        SKEW=3600 * node,
                        **settings,
                    )
                )
            )
        list(map(finished, agents))
    return [folder / host / "default" for host in ("a", "b's host")]


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    return launch(tmp_path_factory.mktemp("hosts"), "static")


def names_the_fault(*sources):
    assert cli("merge", *sources, "-o", "merged").status == 0
    assert where(ed.compare_ranks("merged")) == ("replica", "weights", "", 2, [3])


def test_hosts_whose_clocks_are_an_hour_apart_give_one_run(hosts):
    assert os.listdir(hosts[0]) == os.listdir(hosts[1])
    names_the_fault(*hosts)


def test_a_host_that_is_left_out_is_named_and_no_pass(hosts):
    assert "absent: ranks 2-3" in cli("merge", hosts[0], "-o", "merged").out
    ran = cli("compare", "--across-ranks", "merged")
    assert ran.status == 2 and "ranks 2-3 of 4 are absent" in ran.out


def test_a_merge_of_archives(hosts):
    archives = [shutil.make_archive(name, kind, host) for name, kind, host in zip("ab", ("gztar", "zip"), hosts)]
    names_the_fault(*archives)
    assert cli("check", archives[1], "--ranks", "2-3").status == 1


def test_a_merge_through_ssh(hosts, tmp_path, monkeypatch):
    with servers.sshd(tmp_path) as command:
        monkeypatch.setenv("EASY_DEBUG_SSH", command)
        names_the_fault(*(f"node:{host}" for host in hosts))
        assert "1,000 of 1,000 elements" in cli("compare", "--across-ranks", f"node:{hosts[1]}").out
        assert "no such folder" in cli("ls", f"node:{tmp_path}/nowhere").err


def test_a_mirror_to_s3_under_c10d_rendezvous_is_read_in_place_and_merged(s3, tmp_path, monkeypatch):
    folders = launch(tmp_path, "c10d", EASY_DUMP_MIRROR="s3://runs/mirror", **s3)
    assert os.listdir(folders[0]) == os.listdir(folders[1])
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    fetched, read = [], Url.read
    monkeypatch.setattr(Url, "read", lambda self, name, *span: fetched.append(name) or read(self, name, *span))
    url = "s3://runs/mirror/default"
    assert where(ed.compare_ranks(url)) == ("replica", "weights", "", 2, [3])
    assert len({name for name in fetched if name.endswith(".pt")}) == 2
    assert [cli(*command, url).status for command in (["ls"], ["view"], ["check"], ["compare", url])] == [
        0,
        0,
        1,
        0,
    ]
    names_the_fault(url)


@pytest.fixture
def live(s3, monkeypatch, request):
    """A process, its mirror, and the URL of its run."""
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    process, url = Process("run", 0, 1), f"s3://runs/{request.node.name}/run"
    mirror = Mirror(f"{url}/rank_00000", process.writer)
    yield process, mirror, url
    process.close(), mirror.stop(), mirror.wait(60, 60)


def test_a_live_run_on_s3_is_read_though_its_files_are_replaced_after_the_listing(live, monkeypatch):
    process, mirror, url = live
    listed = Url.files

    def grow():
        process.record("output", "x", values(8, seed=process.writer.lines_written))
        assert mirror.wait(60, 60) == []

    def files(self):
        """The job has a client of its own, so the reader's keeps what it has listed."""
        sizes, remembered = listed(self), dict(self.fs.dircache)
        grow()
        self.fs.dircache.update(remembered)
        return sizes

    grow()
    monkeypatch.setattr(Url, "files", files)
    run = ed.open_run(url)
    assert run.update() > 0 and not run.indexes[0].flaws and all(len(r.load()) == 8 for r in run.records())
    assert cli("merge", url, "-o", "merged").status == 0 and len(ed.open_run("merged").records()) > 3


def test_a_growing_file_is_appended_to_on_s3(live, monkeypatch):
    process, mirror, url = live
    fs, sent = Url(url).fs, []
    call = fs._call_s3

    async def counting(method, *arguments, **options):
        sent.append(len(options.get("Body", b"")))
        return await call(method, *arguments, **options)

    monkeypatch.setattr(type(fs), "_call_s3", lambda self, *arguments, **options: counting(*arguments, **options))
    monkeypatch.setattr(type(fs), "call_s3", lambda self, *a, **k: fsspec.asyn.sync(fs.loop, counting, *a, **k))
    for seed, mebibytes in enumerate((6, 1, 1)):
        process.record("output", "x", values(mebibytes << 18, seed=seed))
        assert mirror.wait(60, 60) == []
    assert 8 << 20 < sum(sent) < 9 << 20
    assert [len(record.load()) >> 18 for record in ed.open_run(url).records()] == [6, 1, 1]


def test_a_mirror_that_dies_midway_leaves_the_job_alone(tmp_path):
    job = """
        import os, time, torch
        import easy_debug as ed

        torch.manual_seed(0)
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(6):
            loss = model(torch.randn(3, 4)).square().mean()
            ed.easy_dump(loss, "loss", step)
            loss.backward(), optimizer.step(), print(loss.item())
            if step == 2:
                assert ed.flush(timeout=120) == []
                open("midway", "w").close()
                while not os.path.exists("dead"):
                    time.sleep(0.05)
        assert bool(ed.flush(timeout=3)) == ("EASY_DUMP_MIRROR" in os.environ)
    """
    (tmp_path / "s3").mkdir()
    with (
        servers.s3(tmp_path / "s3") as (server, variables),
        started(script(job), EASY_DUMP_MIRROR="s3://runs/x", **variables) as process,
    ):
        until(lambda: os.path.exists("midway") or process.poll() is not None)
        server.kill()
        server.wait()
        open("dead", "w").close()
        ran = finished(process)
    assert ran.stderr.count("easy_debug: the mirror") == 1 and len(ed.open_run("logs").records()) == 6
    assert ran.stdout == python("job.py", ENABLE_EASY_DUMP=0).stdout
