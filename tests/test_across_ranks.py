import shutil

import pytest
import torch
from recording import cli, mlp, numbers, record, train, where

import easy_debug as ed
from easy_debug import easy_dump


def job(flip=None, skip=None, steps=4):
    def run(rank):
        for step in range(steps):
            weights = {"up": numbers(8, 4, seed=step), "down": numbers(4, seed=step)}
            if flip and rank == flip[0] and step >= flip[1]:
                weights["up"].view(torch.int32)[5, 3] ^= 1
            if (rank, step) != skip:
                easy_dump(weights, "weights", step)

    return run


def test_equal_ranks_are_identical():
    report = ed.compare_ranks(record("run", job(), 3))
    assert (report.verdict, report.compared, report.warnings) == ("identical", 8, [])


@pytest.mark.parametrize("level", ["tensor", "fingerprint", "stats"])
def test_one_flipped_low_bit_is_found_by_rank_step_and_leaf(level):
    report = ed.compare_ranks(record("run", job(flip=(0, 2)), 3, level=level))
    assert where(report) == ("replica", "weights", "up", 2, [0])
    assert str(report).startswith("DIFFERENT  rank 0 leaves ranks 1-2 at step 2")
    assert "last equal at step 1; 1 later difference" in str(report)
    assert ("the largest is at [5, 3]" in str(report)) == (level == "tensor")


def test_without_a_majority_all_ranks_are_named_and_a_tolerance_may_excuse_them():
    run = record("run", job(flip=(0, 2)), 2)
    assert ed.compare_ranks(run).first.ranks == [0, 1]
    assert ed.compare_ranks(run, rtol=1e-5).verdict == "close"


def test_a_skipped_dump_is_missing_and_shifts_nothing():
    report = ed.compare_ranks(record("run", job(skip=(1, 1)), 3))
    assert where(report) == ("missing", "weights", "", 1, [1]) and len(report.findings) == 1


def test_a_call_skipped_within_a_step_shifts_nothing():
    def calls(rank):
        for layer in range(5):
            if (rank, layer) != (2, 1):
                easy_dump(numbers(3, seed=layer), "hidden")

    report = ed.compare_ranks(record("run", calls, 3))
    assert where(report) == ("missing", "hidden", "", 0, [2]) and len(report.findings) == 1


def test_a_name_or_leaf_that_a_rank_never_records_is_a_warning_and_a_gap_is_missing():
    def run(rank, gap=None):
        for step in range(3):
            easy_dump({"a": 1, **({} if (rank, step) == gap else {"b": 2})}, "shared", step)
            easy_dump(1, "meant", step, ranks=[0, 1])
            if rank == 0:
                easy_dump(1, "log", step)

    report = ed.compare_ranks(record("run", run, 3))
    assert report.ok and report.warnings == ["ranks 1-2 never recorded log"]
    assert where(ed.compare_ranks(record("gap", lambda rank: run(rank, (1, 2)), 3))) == (
        "missing",
        "shared",
        "b",
        2,
        [1],
    )


def test_what_never_agreed_comes_last_with_its_remedy():
    def run(rank):
        easy_dump(float(rank), "loss")
        job(flip=(1, 3))(rank)

    folder = record("run", run, 3)
    report = ed.compare_ranks(folder)
    assert [finding.name for finding in report.findings] == ["weights", "loss"]
    assert 'never agreed across ranks: loss; if that is meant, dump with layout="local"' in str(report)
    assert cli("compare", "--across-ranks", folder, "--layout", "loss=local", "--steps", "0-2").status == 0


def test_layouts_hold_within_their_groups():
    def run(rank, twice=False):
        easy_dump(rank // 2, "pair", layout="replicated", group=[rank // 2 * 2, rank // 2 * 2 + 1])
        easy_dump(rank, "own", layout="local")
        easy_dump(numbers(3, seed=min(rank, 2) if twice else rank), "batch", layout="distinct")

    assert ed.compare_ranks(record("good", run, 4)).verdict == "identical"
    assert where(ed.compare_ranks(record("bad", lambda rank: run(rank, True), 4))) == (
        "duplicate",
        "batch",
        "",
        0,
        [2, 3],
    )


def test_another_shape_is_said():
    report = ed.compare_ranks(
        record("run", lambda rank: easy_dump(torch.ones(2 + (rank == 1)), "x", layout="replicated"), 3)
    )
    assert where(report) == ("shape", "x", "", 0, [1])


def test_a_rank_that_no_dump_was_meant_for_is_not_lost():
    assert ed.compare_ranks(record("run", lambda rank: easy_dump(1, "x", ranks=[0, 1]), 3)).verdict == "identical"


def test_a_layout_that_matches_nothing_is_a_warning():
    assert (
        "'wieghts' applied to nothing"
        in ed.compare_ranks(record("run", job(), 2), layout={"wieghts": "local"}).warnings[0]
    )


def test_an_absent_rank_or_nothing_to_compare_is_never_a_pass():
    run = record("run", job(), 4)
    shutil.rmtree(run / "rank_00003")
    ran = cli("compare", "--across-ranks", run, "--json")
    assert ran.status == 2 and "rank 3 of 4 is absent" in ran.json["warnings"][0]
    assert cli("compare", "--across-ranks", record("one", job())).status == 2
    assert (
        cli("compare", "--across-ranks", record("local", lambda rank: easy_dump(1, layout="local"), 2)).status == 2
    )


@pytest.mark.parametrize(
    ("fault", "phase", "step"), [("lr", "optimizer", 0), ("weight", "param", 1), ("data", "grad", 0)]
)
def test_check_says_what_came_apart_first(fault, phase, step):
    def run(rank, fault):
        model, odd = mlp(), rank == 2
        optimizer = torch.optim.SGD(model.parameters(), 0.2 if odd and fault == "lr" else 0.1)
        with ed.watch(model, optimizer):
            train(model, optimizer, 1, lambda _: numbers(6, 8, seed=int(odd and fault == "data")))
            model[2].weight.data[0, 0] += 1e-3 * (odd and fault == "weight")
            train(model, optimizer, 1)

    first = ed.check(record("bad", lambda rank: run(rank, fault), 3)).first
    assert (first.phase, first.step, first.ranks) == (phase, step, [2])
    assert ed.check(record("good", lambda rank: run(rank, None), 3)).verdict == "identical"


def test_view_puts_ranks_side_by_side():
    out = cli("view", record("run", job(flip=(1, 2)), 3), "--steps", "2", "--include", "up").out
    assert [line.split()[-1] for line in out.splitlines()[2:]] == ["0", "odd"] and "0,2" in out
