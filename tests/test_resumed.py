"""Which of a baseline's steps a run began with, where no trainer has counted."""

import copy

import pytest
import torch
from recording import mlp, numbers, recording, train

import easy_debug as ed


def run(name, start=0, restores=True, skips=0, scale=1.5, **settings):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    fresh = copy.deepcopy(model.state_dict())
    train(model, optimizer, start)
    if not restores:
        model.load_state_dict({key: value * scale for key, value in fresh.items()})
    with recording(name, **settings) as folder, ed.watch(model, optimizer):
        train(model, optimizer, 5 - start, lambda step: numbers(6, 8, seed=start + step + skips))
    return folder


@pytest.mark.parametrize("level", ["tensor", "fingerprint"])
def test_equal_weights_show_the_offset_in_either_direction(level):
    resumed, whole = run("resumed", 3, level=level), run("whole", level=level)
    report = ed.compare_runs(resumed, whole)
    assert report.ok and "by their equal weights, the source's step 0 is the baseline's step 3" in str(report)
    assert "not compared: steps 0-2" in str(report) and "steps 3-4" in str(report)
    assert ed.compare_runs(whole, resumed).ok and ed.compare_runs(resumed, whole, step_offset=3).ok
    assert ed.compare_runs(resumed, whole, step_offset=2).first.step == 2


def test_the_offset_explains_no_fault_away():
    whole = run("whole")
    first = ed.compare_runs(run("skips", 3, skips=1), whole).first
    assert (first.cause, first.step) == ("data", 3)
    report = ed.compare_runs(run("other weights", 3, restores=False), whole)
    assert (report.first.cause, report.first.step) == ("weights", 3) and "by their equal batches" in str(report)
    report = ed.compare_runs(run("fresh weights", 3, restores=False, scale=1), whole)
    assert (report.first.cause, report.first.step) == ("weights", 3) and "optimizers' own counts" in str(report)
    first = ed.compare_runs(run("a new run that skips", skips=2), whole).first
    assert (first.cause, first.step) == ("data", 0)
