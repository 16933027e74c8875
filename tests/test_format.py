"""What a release stored must open in every later one. Add a folder to tests/formats for each new version."""

import re
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from launching import PROJECT
from recording import cli, mlp, record, train, where

import easy_debug as ed
from easy_debug.schema.header import VERSION
from easy_debug.store.formats import torch_writer
from easy_debug.tensors import fingerprint, samples
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.digest import digest

SAMPLES = Path(__file__).parent / "formats"
VALUES = {
    "tensor": torch.arange(6.0).view(2, 3).bfloat16(),
    "array": np.arange(3),
    "json": {"a": [1]},
    "pickle": {1: (2,)},
    "text": 0.5,
}


def sample_job(rank):
    """What made the samples, on two ranks."""
    model = mlp()[2]
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for name, value in VALUES.items():
        ed.easy_dump(value, name)
    ed.easy_dump(VALUES["tensor"], "fingerprint", level="fingerprint")
    with ed.watch(model, optimizer, phases=["input", "output", "grad", "optimizer"]):
        train(model, optimizer, 1, lambda _: torch.ones(1, 16))
    ed.easy_dump(torch.tensor([1.0, 2.0 + rank]), "odd", layout="replicated")


def step_job(rank, bias=1):
    """What made the sample of a whole step."""
    model = torch.nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.arange(4.0).view(2, 2), "bias": torch.full([2], bias)})
    optimizer = torch.optim.SGD(model.parameters(), 0.125, momentum=0.5)
    with ed.watch(model, optimizer, exclude="rng"):
        for _ in range(2):
            torch.nn.functional.mse_loss(model(torch.ones(1, 2)), torch.zeros(1, 2)).backward()
            optimizer.step()


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*_step")), ids=lambda path: path.name)
def test_a_stored_step_has_all_its_phases(sample):
    run = ed.open_run(sample)
    counts = [len(run.records(phase=phase)) for phase in ("local_grad", "optimizer_state", "loss", "result")]
    assert counts == [4, 2, 4, 2] and len(run.records()) == 16
    (leaf,) = run.records("bias", 1, phase="optimizer_state")[0].stored.leaves
    assert samples.decode(leaf)[1].tolist() == [2, 6]
    assert ed.compare_runs(record("now", step_job), sample).verdict == "identical"
    assert not ed.compare_runs(record("other", lambda rank: step_job(rank, 2)), sample).ok


def facts_job(rank, shift=0):
    """What made the sample of dumps with their facts and checksums."""
    model = torch.nn.Linear(2, 2)
    model.load_state_dict({"weight": torch.arange(4.0).view(2, 2), "bias": torch.arange(2.0)})
    ed.easy_dump(model.weight, "weight")
    ed.easy_dump(model(torch.ones(1, 2)).relu(), "hidden")
    scores = torch.arange(9.0).view(3, 3) + shift + torch.full((3, 3), -1e9).triu(1)
    ed.easy_dump(scores, "scores", role="activation")


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*_facts")), ids=lambda path: path.name)
def test_stored_dumps_keep_their_facts(sample):
    weight, hidden, scores = (each.leaves[0] for each in ed.open_run(sample).records())
    assert (weight["role"], scores["role"], hidden["producers"]) == ("weight", "activation", [weight["id"]])
    assert hidden["kinked"] and hidden["traced"]
    assert ed.compare_runs(record("now", facts_job), sample).ok
    assert ed.compare_runs(record("other", lambda rank: facts_job(rank, 1)), sample).first.name == "scores"


def test_the_current_version_has_a_sample():
    assert (SAMPLES / f"version_{VERSION}").is_dir()


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("version_?")), ids=lambda path: path.name)
def test_a_stored_run_opens_whole(sample):
    run = ed.open_run(sample)
    assert (run.ranks, run.steps, len(run.records())) == ([0, 1], [0, 1], 24)
    for name, value in VALUES.items():
        assert repr(run.records(name, rank=1)[0].load()) == repr(value)
    assert run.records("", phase="input")[0].load().equal(torch.ones(1, 16))
    report = ed.check(sample)
    assert where(report) == ("replica", "odd", "", 1, [0, 1]) and report.warnings == []
    ed.compare_runs(
        record("now", sample_job, 2),
        sample,
        include="tensor|array|json|pickle|text|fingerprint|odd|optimizer",
        ignore="replica-mismatch=odd",
    ).assert_ok()
    assert cli("merge", sample, "-o", "merged").status == 0


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*_fingerprints")), ids=lambda path: path.name)
def test_a_stored_watchers_fingerprints_are_judged_against_todays_values(sample):
    """`multirank/scripts/format_samples.py` made it, under FSDP2."""

    def single(rank, bias=1):
        model = torch.nn.Sequential(torch.nn.Linear(4, 2))
        model.load_state_dict({"0.weight": torch.arange(8.0).view(2, 4), "0.bias": torch.full([2], bias)})
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        with ed.watch(model, optimizer, exclude="rng"):
            (model(torch.arange(4.0) + torch.arange(2.0)[:, None]).sum() / 2).backward()
            optimizer.step()

    run, report = ed.open_run(sample), ed.check(sample)
    assert len(run.records()) == 44 and run.indexes[0].facts.groups == {"data": "0-1"}
    assert (*where(report), report.first.cause) == ("nonfinite", "", "0", 1, [1], "data") and report.warnings == []
    same = ed.compare_runs(sample, record("same", single), steps=0)
    assert same.ok and same.compared >= 10
    assert ed.compare_runs(sample, record("other", lambda rank: single(rank, 2)), steps=0).first.name == "0.bias"


@pytest.mark.parametrize("sample", sorted(SAMPLES.glob("*_collectives")), ids=lambda path: path.name)
def test_a_stored_log_of_collectives_is_read_whole_also_after_a_merge(sample):
    """`multirank/scripts/format_samples.py` made it."""
    assert cli("merge", sample, "-o", "merged").status == 0
    for folder in (sample, "merged"):
        run, report = ed.open_run(folder), ed.check(folder)
        assert (len(run.records()), len(run.records(phase="collective"))) == (13, 13 + 8)
        assert run.records("recv")[0].load().equal(torch.arange(4.0))
        assert (report.first.code, report.first.step, report.compared) == ("crossed-collectives", 1, 11)
        assert report.first.source_text == "dist.all_reduce(x.clone())" and report.warnings == []


def test_the_fingerprint_follows_the_format_page():
    def mix(position, salt):
        z = (position + (salt << 60) + 0x9E3779B97F4A7C15) % 2**64
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    x = np.arange(6, dtype="<f4").reshape(2, 3)
    left, right = (
        np.array([[1 - 2 * (mix(i, salt) >> k & 1) for k in range(16)] + [1] for i in range(n)])
        for n, salt in ((2, 1), (3, 2))
    )
    sketch = (left.T @ x @ right).astype(int)
    words = sum(word * (mix(at, 3) | 1) for at, word in enumerate(struct.unpack("<6i", x.tobytes())))
    exact = f"w{words * (mix(0, 4) | 1) % 2**64:016x}"
    assert (
        np.array_equal(fingerprint.sketch(Dense(x), None), sketch) and fingerprint.exact_digest(Dense(x)) == exact
    )
    borders = [1000 * k // 256 for k in range(257)]
    sampled = [a + mix(k, 5) % (b - a) for k, (a, b) in enumerate(zip(borders, borders[1:]))]
    assert samples.positions((10, 100), None).in_whole.tolist() == sampled
    quoted = re.findall("`(.*?)`", (PROJECT / "docs/format.md").read_text().partition("Test vector")[2])
    assert {
        f"{mix(0, 1):016x}",
        f"{mix(1, 2):016x}",
        exact,
        digest(Dense(x)),
        *(" ".join(map(str, sketch[n])) for n in (0, 16)),
    } <= set(quoted)


def test_a_file_too_large_for_plain_zip_opens_with_torch(on):
    torch_writer._headers.cache_clear()
    on.setattr(torch_writer, "_ZIP64_FROM", 300)
    path = ed.easy_dump([torch.arange(99.0), torch.ones(2)])
    torch_writer._headers.cache_clear()
    assert zipfile.ZipFile(path).testzip() is None and torch.load(path, weights_only=True)[0].equal(
        torch.arange(99.0)
    )
