"""Plain shards may fit a weight in several ways. A wrong job must not pass by the choice of one."""

import pytest
import torch
from recording import numbers, record
from torch import nn

import easy_debug as ed


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.fused = nn.Linear(16, 32, bias=False)

    def forward(self, x):
        gate, up = self.fused(x).chunk(2, -1)
        return gate.sigmoid() * up


def built(seed):
    torch.manual_seed(seed)
    return nn.Sequential(Gated())


def sharded(is_cut_right):
    def job(rank):
        model = built(0)
        weight = model[0].fused.weight.detach()
        halves = [half.chunk(2)[rank] for half in weight.chunk(2)]
        model[0].fused.weight = nn.Parameter(torch.cat(halves) if is_cut_right else weight.chunk(2)[rank].clone())
        with ed.watch(model):
            model(numbers(4, 16))

    return record("job", job, 2)


def test_a_fused_weight_that_is_cut_in_a_row_is_found_by_a_reference_with_the_same_seed():
    report = ed.verify(sharded(is_cut_right=False), built(0))
    assert (report.first.phase, report.first.name) == ("output", "0")


def test_its_correct_twin_is_quiet():
    report = ed.verify(sharded(is_cut_right=True), built(0))
    assert report.ok and report.warnings == []


@pytest.mark.parametrize("is_cut_right", [True, False])
def test_with_another_seed_the_two_look_alike_and_the_guess_is_said(is_cut_right):
    report = ed.verify(sharded(is_cut_right), built(1))
    assert report.ok and report.warnings[0].startswith("0.fused: the outputs agree only if")


class Grouped(nn.Module):
    """`repeat` gives each query another key than `repeat_interleave` would, once the heads are split over ranks."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = (nn.Linear(*sizes, bias=False) for sizes in ((16, 32), (16, 16), (32, 16)))

    def forward(self, x):
        return self.out(self.q(x) * self.k(x).repeat(1, 2))


def test_heads_that_are_paired_wrongly_are_one_fault():
    def reference():
        torch.manual_seed(0)
        return Grouped()

    def job(rank):
        model = reference()
        for layer, dim in ((model.q, 0), (model.k, 0), (model.out, 1)):
            layer.weight = nn.Parameter(layer.weight.detach().chunk(2, dim)[rank].clone())
        with ed.watch(model):
            model(numbers(4, 16))

    report = ed.verify(record("job", job, 2), reference())
    assert [(finding.phase, finding.name) for finding in report.findings] == [("input", "out")]
