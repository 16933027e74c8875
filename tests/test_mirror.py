"""What a mirror sends of files that grow. Its rounds are made by hand, on a clock that the test moves."""

import os
import types
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from building import Process, values
from fsspec.implementations.local import LocalFileSystem

import easy_debug as ed
from easy_debug.capture.recording.recorder import Recorder
from easy_debug.config import Settings
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.transfer import mirror, remote_folder


class Far(LocalFileSystem):
    """Counts what it is sent, and has the mirrored run read after each file."""

    cachable, sent, after_each = False, 0, int

    def _open(self, path, mode="rb", **options):
        file = super()._open(path, mode, **options)

        def write(data):
            self.sent += len(data)
            return file.f.write(data)

        file.write = write
        return file

    def mv(self, *names, **options):
        super().mv(*names, **options)
        self.after_each()


class Store(Far):
    """Takes only whole files."""

    protocol = "store"


class Job:
    def __init__(self, monkeypatch, fs):
        self.fs, self.now, self.process = fs, 0.0, Process("run", 0, 1)
        self.writer = self.process.writer
        monkeypatch.setattr(remote_folder, "open_url", lambda url: (fs, os.path.abspath(url)))
        monkeypatch.setattr(mirror, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        with mock.patch("threading.Thread"):
            self.mirror = mirror.Mirror("far/run/rank_00000", self.writer)

    def record(self, size=1 << 14):
        self.process.record("output", "x", values(size, seed=self.writer.lines_written))

    def tick(self, times=1):
        for _ in range(times):
            self.now += 0.5
            self.mirror._send_round()

    def assert_sound(self):
        if list(Path("far").rglob("index-*")):
            run = ed.open_run("far")
            stored = [r for r in run.records() if not run.indexes[0].was_dropped(r.stored.record)]
            assert not run.indexes[0].flaws and all(isinstance(np.asarray(r.load()), np.ndarray) for r in stored)

    def assert_whole(self):
        assert self.mirror.missing() == []
        for path in Path("run/rank_00000").iterdir():
            assert Path("far", path).read_bytes() == path.read_bytes()

    @property
    def written(self):
        return sum(path.stat().st_size for path in Path("run/rank_00000").iterdir())


@pytest.fixture(params=[Far, Store])
def job(request, monkeypatch):
    return Job(monkeypatch, request.param())


def test_a_growing_file_costs_a_few_times_its_size_and_a_hung_job_arrives(job):
    for _ in range(40):
        job.record(1 << 17)
        job.tick()
    job.assert_sound()
    job.tick(6)
    job.assert_whole()
    assert job.fs.sent < (1.05 if type(job.fs) is Far else 3.5) * job.written


def test_a_long_index_goes_less_often_but_goes(job):
    for number in range(200):
        job.process.record("dump", "n" * 40_000, number)
    job.tick()
    job.fs.sent = 0
    for number in range(70):
        job.process.record("dump", "n", number)
        job.tick()
    assert len(ed.open_run("far").records()) > 250 and job.fs.sent < 1.5 * job.written


def test_any_file_that_is_announced_may_grow_be_rewritten_and_be_deleted(job):
    path = Path("run/rank_00000/other.bin")
    for mode, size in [("ab", 200_000), ("ab", 10), ("wb", 300_000), ("wb", 300_000), ("wb", 5), ("ab", 5)]:
        with open(path, mode) as file:
            file.write(os.urandom(size))
        job.writer.changed(path.name)
        job.tick(6)
        job.assert_whole()
    job.writer.changed(path.name)
    path.unlink()
    job.record()
    job.tick(6)
    job.assert_whole()


def test_a_copy_that_was_cut_short_is_not_appended_to(job):
    job.record(1 << 16)
    job.tick()
    os.truncate(next(Path("far").rglob("*.bin")), 100)
    job.record()
    job.tick(6)
    job.assert_whole()


def test_the_index_never_names_what_has_not_arrived(job):
    job.writer.keep_steps = 1

    def make_step():
        job.record(16)
        record = Record(step=job.process.step, role=Role.DUMP, name="y", leaves=[], level=Level.TENSOR)
        Recorder(job.writer, Settings()).dump(record, values(4), "y", lambda leaf: None)

    def drop_it_while_it_is_sent():
        job.fs.after_each = job.assert_sound
        job.process.step += 1
        make_step()

    make_step()
    job.fs.after_each = drop_it_while_it_is_sent
    job.tick(6)
    job.assert_whole()
    assert ed.open_run("far").steps == [0, 1]


def test_a_flush_sends_what_is_not_yet_due(tmp_path, on):
    on.setenv("EASY_DUMP_MIRROR", f"memory://{tmp_path.name}")
    on.setattr(mirror, "_QUIET", 1e9)
    on.setattr(mirror, "_RESENT_A_SECOND", 1e-9)
    for count in (1, 2):
        ed.easy_dump(1, "n" * (10_000 if count == 1 else 1))
        assert ed.flush() == [] and len(ed.open_run(f"memory://{tmp_path.name}").records()) == count
