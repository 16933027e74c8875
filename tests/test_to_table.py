import math
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from recording import mlp, numbers, record, train

import easy_debug as ed

pandas = pytest.importorskip("pandas")


def dumps(rank):
    ed.easy_dump({"a": torch.tensor([3.0, 4.0, math.nan]) * (rank + 1), "note": "text"}, "state", training_step=2)
    ed.easy_dump(-2.5, "loss", training_step=1)


def test_each_leaf_is_a_row_with_its_statistics():
    frame = pandas.DataFrame(ed.open_run(record("run", dumps, 2)).to_table())
    assert frame[["step", "rank", "name", "leaf"]].values.tolist() == [
        [1, 0, "loss", ""],
        [1, 1, "loss", ""],
        *([2, rank, "state", leaf] for rank in (0, 1) for leaf in ("a", "note")),
    ]
    row = frame.query("leaf == 'a' and rank == 1").iloc[0]
    assert row[["min", "max", "mean", "norm", "nan", "inf", "shape", "dtype"]].tolist() == [
        6,
        8,
        7,
        10,
        1,
        0,
        (3,),
        "float32",
    ]
    assert row["rms"] == pytest.approx(10 / math.sqrt(2)) and row["source"].startswith("test_to_table.py:")
    assert frame.query("name == 'loss'")["mean"].tolist() == [-2.5, -2.5]
    assert frame.query("leaf == 'note'")[["norm", "nan"]].isna().all(axis=None)
    assert [frame[name].dtype for name in ("step", "norm", "eval")] == [np.int64, np.float64, bool]


def test_it_takes_the_filters_of_records_and_an_empty_table_keeps_its_columns():
    run = ed.open_run(record("run", dumps, 2))
    assert run.to_table(name=re.compile("^st"), rank=1, step="2-")["leaf"].tolist() == ["a", "note"]
    empty = pandas.DataFrame(run.to_table(phase="grad"))
    assert not len(empty) and list(empty) == list(run.to_table())
    with pytest.raises(ed.EasyDebugError, match="Did you mean 'grad'"):
        run.to_table(phase="grads")


@pytest.mark.parametrize("level", ["tensor", "stats", "auto"])
def test_the_loss_and_each_layers_size_are_there_at_every_step(level):
    losses, sizes = [], []

    def job(rank):
        model = mlp()
        model[1].register_forward_hook(lambda *seen: sizes.append(seen[2].square().mean().sqrt().item()))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with ed.watch(model, optimizer):
            losses.extend(
                train(model, optimizer, 230 if level == "auto" else 4, lambda step: numbers(3 + step % 3, 8))
            )

    frame = pandas.DataFrame(ed.open_run(record("run", job, level=level)).to_table())
    assert frame.query("phase == 'loss'")["mean"].tolist() == pytest.approx(losses, rel=1e-5)
    assert frame.query("phase == 'output' and name == '1'")["rms"].tolist() == pytest.approx(sizes, rel=1e-5)
    assert len(frame.query("phase == 'grad' and name == '0.weight'")) == len(losses)


def test_a_damaged_run_gives_no_table():
    index = next(record("run", dumps).glob("index-*"))
    index.write_bytes(index.read_bytes().replace(b"-2.5", b"-3.5"))
    with pytest.raises(ed.EasyDebugError, match="is damaged"):
        ed.open_run("logs/run").to_table()


@pytest.mark.parametrize(
    "index", sorted((Path(__file__).parent / "formats").glob("*/*/index-*")), ids=lambda path: path.parent.name
)
def test_runs_of_every_format_have_a_row_for_each_leaf(index):
    run = ed.open_run(index.parent)
    assert len(run.to_table()["step"]) >= sum(len(each.leaves) for each in run.records()) > 0
