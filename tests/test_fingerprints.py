import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec import to_builtins
from recording import numbers, record, recording
from test_values import CORRECT, FAULTY
from test_watch import awkward_job, masked_job

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.capture.summaries import cpu, device, kernels, tables
from easy_debug.device.transfer import Transfer
from easy_debug.schema.layouts import MeshShard
from easy_debug.schema.levels import Level
from easy_debug.tensors import fingerprint
from easy_debug.tensors.shards import shard_region
from easy_debug.tensors.torch_tensors import from_torch, type_leaf

DTYPES = [
    torch.float32,
    torch.float64,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.int64,
    torch.int8,
    torch.bool,
]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def dumped(name, value, level="fingerprint"):
    return record(name, lambda rank: easy_dump(value, "x"), level=level)


@pytest.mark.parametrize("where", DEVICES)
@given(st.lists(st.integers(1, 40), max_size=3), st.sampled_from(DTYPES), st.booleans(), st.booleans())
def test_the_device_computes_the_references_fingerprint(where, shape, dtype, strided, masked):
    tensor = 3 * numbers([*shape, 2])
    tensor = (tensor.masked_fill(tensor > 2, -math.inf) if masked and dtype in DTYPES[:4] else tensor).to(dtype)
    tensor = tensor[..., 1] if strided else tensor
    expected = cpu.summarise("", from_torch(tensor), Level.FINGERPRINT)
    on_device = type_leaf("", tensor, None)
    with torch.autocast(where, torch.bfloat16):
        summary = device.Summary(tensor.to(where), on_device, Level.FINGERPRINT, exact=True, expect_finite=False)
        Transfer([summary]).receive()
        with_torch = cpu.summarise("", from_torch(tensor), Level.FINGERPRINT, tensor)
    for found in (on_device, with_torch):
        assert found.digest == expected.digest
        assert to_builtins(found.stats) == pytest.approx(to_builtins(expected.stats), 1e-4, 1e-4)
        assert np.allclose(
            *map(fingerprint.decode_sketch, (found, expected)), atol=1e-4 * (expected.stats.norm or 1)
        )


@given(
    st.integers(1, 13),
    st.integers(1, 7),
    st.sampled_from([["S:0", "S:1"], ["S:0:2", "S:0"], ["S:1", "S:0:2"], ["S:1", "S:1"]]),
)
def test_the_fingerprints_of_shards_add_up(rows, columns, placements):
    whole, total = numbers(rows, columns), 0
    for coordinate in itertools.product(range(3), range(2)):
        layout = MeshShard((rows, columns), tuple(placements), (3, 2), coordinate=tuple(coordinate))
        shard = whole[np.ix_(*map(fingerprint.as_array, shard_region(layout)))]
        total += kernels.sketch(shard, layout).numpy() if shard.numel() else 0
    assert np.allclose(total, fingerprint.sketch(from_torch(whole), None), atol=1e-4)


@pytest.mark.parametrize("where", DEVICES)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.booleans(), st.booleans(), st.booleans())
def test_tensors_larger_than_a_table_of_signs_and_a_piece(where, shape, transposed, sharded, masked):
    shape = shape if len(shape) < 3 else [shape[0] % 4 + 1, shape[1] % 20 + 1, shape[2]]
    tensor = numbers(*shape).transpose(0, -1) if transposed else numbers(*shape)
    tensor = tensor.masked_fill(tensor > 1, -1e9).masked_fill(tensor < -2, math.nan) if masked else tensor
    whole = (2 * len(tensor), *tensor.shape[1:])
    layout = MeshShard(whole, ("S:0",), (2,), coordinate=(1,)) if sharded else None
    dense, found = from_torch(tensor), type_leaf("", tensor, layout)
    dense.layout = layout
    expected = cpu.summarise("", dense, Level.FINGERPRINT)
    with mock.patch.object(tables, "LENGTH", 16), mock.patch.multiple(kernels, _PIECE=1024, _LONG_ROW=32):
        Transfer([device.Summary(tensor.to(where), found, Level.FINGERPRINT, True, not masked)]).receive()
    tables.kept.clear()
    assert (found.digest, found.mask is None) == (expected.digest, expected.mask is None)
    assert to_builtins(found.stats) == pytest.approx(to_builtins(expected.stats), 1e-3, 1e-3)
    assert np.allclose(*(fingerprint.decode_scaled(leaf.sketch) for leaf in (found, expected)), atol=1e-3)
    if found.mask:
        assert np.allclose(*(fingerprint.decode_scaled(leaf.mask.places) for leaf in (found, expected)))


def test_two_swapped_rows_are_found_with_the_settings_that_would_show_them():
    x = numbers(300, 64)
    swapped = x[[1, 0, *range(2, 300)]]
    for level in ("fingerprint", "tensor"):
        report = ed.compare_runs(dumped(f"swapped-{level}", swapped), dumped(level, x, level))
        assert report.first.estimated and 0.5 < report.first.rel_error * x.norm() / (swapped - x).norm() < 2
    assert report.to_json()["first"]["message"].endswith("EASY_DUMP_STEPS=0 EASY_DUMP_INCLUDE='^x($|\\.)'")
    assert ed.compare_runs("logs/fingerprint", "logs/tensor").ok


def test_where_only_the_norm_could_be_judged_the_report_says_so():
    x = numbers(8, 64)
    shards = record("shards", lambda rank: easy_dump(x.chunk(2, 1)[rank], "x"), 2, level="fingerprint")
    report = ed.compare_runs(shards, dumped("whole", x))
    assert report.verdict == "close" and any("only the norm" in warning for warning in report.warnings)
    assert not ed.compare_runs(shards, dumped("scaled", 1.1 * x)).ok


def test_the_llama_files_give_the_same_verdicts_as_fingerprints(shared):
    def run(name):
        outputs = torch.load(shared / f"noise/llama/{name}.pt", map_location="cpu")
        return dumped(name, outputs)

    runs = {name: run(name) for name in (*CORRECT, *FAULTY)}
    for a, b in itertools.permutations(CORRECT, 2):
        assert ed.compare_runs(runs[a], runs[b]).verdict == "close"
    for (faulty, leaf), correct in itertools.product(FAULTY.items(), CORRECT):
        assert ed.compare_runs(runs[faulty], runs[correct]).first.leaf == leaf, (faulty, correct)


@pytest.mark.parametrize("level", ["tensor", "fingerprint", "stats"])
def test_the_accelerators_path_records_what_the_cpus_does(request, level):
    """It waits once at the end of each step, and once for the last weights."""
    baseline = record("baseline", lambda rank: awkward_job())
    gpu = request.getfixturevalue("gpu")
    runs = [record(name, lambda rank: awkward_job(), level=level, strict=1) for name in "ab"]
    assert gpu.waits == 2 * (3 + 1) and ed.compare_runs(*runs).verdict == "identical"
    assert ed.compare_runs(runs[0], baseline).first is None
    first = ed.check(
        record("nan", lambda rank: masked_job(lambda model: setattr(model, "between", torch.log)), level=level)
    ).first
    assert (first.phase, first.name, first.step) == ("input", "down", 1)


@pytest.mark.cuda
@pytest.mark.parametrize("level", ["tensor", "fingerprint", "stats"])
def test_on_a_gpu_a_step_does_not_synchronise_and_is_close_to_the_cpu(level):
    from recording import mlp

    def job(where, level):
        model, x = mlp().to(where), numbers(6, 8).to(where)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with recording(where, strict=1) as folder, ed.watch(model, optimizer, level=level):
            for _ in range(2):
                torch.cuda.set_sync_debug_mode("error")
                try:
                    model(x).square().mean().backward()
                finally:
                    torch.cuda.set_sync_debug_mode("default")
                optimizer.step()
            assert torch.load(easy_dump(x[:, 1], "x"), weights_only=True).is_cpu
        return folder

    assert ed.compare_runs(job("cuda", level), job("cpu", "tensor")).first is None
