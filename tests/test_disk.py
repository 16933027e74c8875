"""A run never fills the disk, and says early what it will take."""

import shutil
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from recording import mlp, numbers, record, recording, train

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.capture.unchanged_script import forecast
from easy_debug.capture.unchanged_script.discovery import Discovery
from easy_debug.schema.roles import parse_phases

Usage = namedtuple("Usage", "total used free")


def values_size():
    return sum(path.stat().st_size for path in Path("logs").rglob("step_*"))


def job(rank, steps=6):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ed.watch(model, optimizer):
        train(model, optimizer, steps, lambda step: numbers(600, 8, seed=step))


@pytest.fixture
def small_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: Usage(2_000_000, 0, 1_000_000 - values_size()))


def test_with_no_budget_values_take_half_of_what_was_free_and_then_fingerprints_go_on(small_disk):
    with pytest.warns(RuntimeWarning, match="half of the 1.0 MB that were free") as caught:
        run = record("run", job)
    assert len(caught) == 1 and 400_000 < values_size() <= 500_000 and ed.check(run).ok
    assert all(record.line["leaves"][0]["sketch"] for record in ed.open_run(run).records(step=5, phase="output"))


def test_a_budget_may_be_more_than_that_half(small_disk):
    with pytest.warns(RuntimeWarning, match="EASY_DUMP_MAX_BYTES"):
        record("run", job, max_bytes="800kB")
    assert 700_000 < values_size() <= 800_000


def test_past_the_budget_nothing_whole_is_copied_from_the_device(gpu, monkeypatch):
    with recording("run", max_bytes="1kB") as run, pytest.warns(RuntimeWarning):
        job(0, steps=2)
        monkeypatch.setattr(torch.Tensor, "cpu", None)
        easy_dump(numbers(100_000), "x")
    assert gpu.largest_copy < 200_000 and values_size() <= 1000 and ed.check(run).ok


@pytest.mark.parametrize("differs", [False, True])
def test_a_replica_whose_budget_is_spent_is_still_compared_with_one_that_has_values(gpu, differs):
    def dump(rank):
        easy_dump(numbers(1000, seed=rank * differs), "x", layout="replicated")

    record("run", dump, 2, ranks=[0])
    with pytest.warns(RuntimeWarning):
        run = record("run", dump, 2, ranks=[1], max_bytes="1kB")
    assert ed.check(run).verdict == ("different" if differs else "identical")


@pytest.mark.parametrize(
    ("level", "much", "says"), [("tensor", 1e5, True), ("tensor", 1e9, False), ("auto", 1, False)]
)
def test_run_says_what_a_step_will_take_if_that_is_much(monkeypatch, capsys, level, much, says):
    monkeypatch.setattr(forecast, "MUCH", much)
    with recording("run", level=level):
        discovery, model = Discovery(parse_phases(None), "record", False, lambda: True), mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        try:
            loss = model(numbers(600, 8)).square().mean()
            said = capsys.readouterr().err
            loss.backward()
            optimizer.step()
            model(numbers(600, 8))
        finally:
            discovery.attachments.close()
        del model, loss
    assert ("each step will write about 193.7 kB a rank" in said and "--level auto" in said) == says
    assert not capsys.readouterr().err
