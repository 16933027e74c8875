"""What CUDA does otherwise than a CPU, on the fake GPU of `fake_gpu.py`."""

import math
import threading
import warnings

import numpy as np
import pytest
import torch
from counting import counted, llama_steps
from fake_gpu import Stream, as_tf32
from launching import until
from recording import mlp, needs_torch, numbers, record, recording, train
from torch import nn

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.capture.summaries.device import Summary
from easy_debug.device import transfer
from easy_debug.schema.levels import Level
from easy_debug.tensors import fingerprint
from easy_debug.tensors.torch_tensors import from_torch, type_leaf


@pytest.fixture
def tf32():
    """Return what allows it, as a script does once it has started."""
    yield lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    torch.backends.cuda.matmul.allow_tf32 = False


def watched(model, steps=2, batch=lambda step: numbers(6, 8, seed=step), **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with ed.watch(model, optimizer, **options):
        train(model, optimizer, steps, batch)


def rounded(x):
    return x + (as_tf32(x.detach()) - x.detach())


class Product(nn.Module):
    """A layer whose factors are rounded to TF32 if `rounds`, and whose output is `off` times what it should be."""

    def __init__(self, function, shape, rounds, off=1.0):
        super().__init__()
        self.weight, self.function, self.rounds, self.off = nn.Parameter(numbers(*shape)), function, rounds, off

    def forward(self, x):
        factors = map(rounded, (x, self.weight)) if self.rounds else (x, self.weight)
        return self.function(*factors) * self.off


@pytest.mark.parametrize("level", ["tensor", "fingerprint"])
def test_tf32_that_is_allowed_after_the_start_is_no_fault(gpu, tf32, level):
    def run(name, rounds, allows=False, off=1.0):
        def job(rank):
            easy_dump(1, "started")
            if allows:
                tf32()
            watched(Product(nn.functional.linear, (32, 8), rounds, off), level=level)

        return record(name, job)

    baseline = run("exact", rounds=False)
    assert not ed.compare_runs(run("not allowed", rounds=True), baseline).ok
    assert ed.compare_runs(run("allowed", rounds=True, allows=True), baseline).ok
    assert ed.compare_runs(run("wrong", rounds=True, allows=True, off=1.05), baseline).first.phase == "output"


class Conv(nn.Conv1d):
    def forward(self, x):
        return self._conv_forward(*(map(rounded, (x, self.weight)) if self.rounds else (x, self.weight)), None)


@pytest.mark.parametrize("how", ["module", "function", "dump"])
def test_cudnn_convolves_in_tf32_by_default(gpu, how):
    if how == "dump":
        needs_torch("2.5")  # A dump reads that from autograd's nodes.

    def job(rounds):
        model = Product(nn.functional.conv1d, (16, 4, 3), rounds)
        if how == "module":
            model = Conv(4, 16, 3, bias=False).requires_grad_(False)
            model.rounds = rounds
            with ed.watch(model):
                model(numbers(2, 4, 9))
        elif how == "function":
            watched(model, batch=lambda step: numbers(2, 4, 9, seed=step))
        else:
            easy_dump(model(numbers(2, 4, 9)), "convolved")

    def verdict(name):
        return ed.compare_runs(
            *(record(f"{name}{each}", lambda rank, each=each: job(each)) for each in (True, False))
        )

    assert verdict("default").verdict == "close"
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert verdict("forbidden").verdict == "different"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("capability", [(7, 0), (9, 0)])
def test_a_sketch_is_exact_under_tf32_and_on_a_card_without_out_dtype(gpu, tf32, dtype, capability):
    gpu.capability, tensor = capability, numbers(40, 50).to(dtype)
    tf32()
    leaf = type_leaf("", tensor, None)
    transfer.Transfer([Summary(tensor, leaf, Level.FINGERPRINT, exact=False, expect_finite=True)]).receive()
    error = fingerprint.decode_sketch(leaf) - fingerprint.sketch(from_torch(tensor), None)
    assert np.linalg.norm(error) / 17 < 1e-6 * leaf.stats.norm


@pytest.mark.parametrize("level", ["tensor", "fingerprint", "auto"])
def test_nothing_waits_or_asks_while_a_graph_is_captured(gpu, level):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with recording("run") as run, ed.watch(model, optimizer, level=level):
        train(model, optimizer, 4)
        model(numbers(6, 8))
        with pytest.warns(RuntimeWarning) as caught, gpu.graph():
            train(model, optimizer, 1)
            easy_dump(numbers(3), "inside")
            ed.flush()
        ed.flush()
    assert not gpu.faults and any("what a CUDA graph replays" in str(each.message) for each in caught)
    assert ed.open_run(run).records(step=4, phase="input") and ed.check(run).verdict == "inconclusive"


def test_the_writers_thread_asks_no_event_during_a_capture(gpu):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with recording("run", strict=1) as run, ed.watch(model, optimizer, level="auto"):
        train(model, optimizer, 2)
        ed.flush()
        optimizer.register_step_post_hook(lambda *_: setattr(gpu.default_stream, "is_stalled", True))
        train(model, optimizer, 1)
        asked = gpu.asked
        until(lambda: gpu.asked > asked)
        with gpu.graph():
            gpu.default_stream.is_stalled = False
            threading.Event().wait(0.05)
    assert not gpu.faults and ed.open_run(run).steps == [0, 1, 2]


def test_make_graphed_callables_finds_no_hooks_and_its_modules_are_said_to_be_hidden(monkeypatch):
    def make_graphed_callables(module):
        assert not any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())

        def new_fwd(x):
            return x @ module[0].weight.T

        new_fwd.__qualname__ = "make_graphed_callables.<locals>.make_graphed_forward.<locals>.new_fwd"
        module.forward = new_fwd

    monkeypatch.setattr(torch.cuda, "make_graphed_callables", make_graphed_callables)
    model = mlp()
    with (
        recording("run") as run,
        ed.watch(model),
        pytest.warns(RuntimeWarning, match="a CUDA graph hides the model"),
    ):
        torch.cuda.make_graphed_callables(model)
        model(numbers(6, 8))
    assert [each.name for each in ed.open_run(run).records(phase="output")] == [""]


def test_our_ops_stay_out_of_inductors_graphs():
    needs_torch("2.8")
    from easy_debug.capture.probes import calls_in_graph, dump_in_graph  # noqa: F401

    for op in (torch.ops.easy_debug.dump, torch.ops.easy_debug.module_call, torch.ops.easy_debug.module_gradient):
        assert torch.Tag.cudagraph_unsafe in op.default.tags


@pytest.mark.parametrize("level", ["tensor", "fingerprint", "stats"])
def test_freed_storage_is_a_gap_and_no_crash(gpu, level):
    model = mlp()
    model.register_buffer("freed", numbers(1000, 1000))
    model.freed.untyped_storage().resize_(0)
    with recording("run", level=level) as run, pytest.warns(RuntimeWarning, match="storage has been freed"):
        watched(model)
        easy_dump(model.freed, "freed")
    assert ed.check(run).verdict == "inconclusive"


@pytest.mark.parametrize("level", ["tensor", "fingerprint", "auto"])
def test_a_step_waits_for_the_streams_that_it_used_and_no_other(gpu, level):
    receiving, side = Stream(gpu), Stream(gpu)
    receiving.is_stalled = True

    class OnSide(nn.Sequential):
        def forward(self, x):
            with gpu.stream(side):
                return super().forward(x)

    def job(name, kind):
        return record(name, lambda rank: watched(nn.Sequential(kind(*mlp())), 4), level=level, strict=1)

    assert ed.compare_runs(job("side", OnSide), job("plain", nn.Sequential)).verdict == "identical"
    assert side.done and not receiving.done


def test_a_table_of_signs_is_read_only_on_the_stream_that_made_it(gpu):
    from easy_debug.capture.summaries import tables

    def table():
        return tables.signs((range(8),), (8,), range(8), 1, numbers(1)).data_ptr()

    first = table()
    with gpu.stream(Stream(gpu)):
        assert table() != first
    assert table() == first


def test_a_failed_job_ends_though_its_device_never_answers(gpu, monkeypatch):
    monkeypatch.setattr(transfer, "_LONGEST_SILENCE", 0.02)
    model = mlp()
    warns = pytest.warns(RuntimeWarning, match="did not answer")
    with recording("run") as run, warns, pytest.raises(TimeoutError), ed.watch(model, level="fingerprint"):
        model(numbers(6, 8))
        gpu.default_stream.is_stalled = True
        raise TimeoutError
    assert ed.check(run).verdict == "inconclusive"


def summarised(*shape, dtype=torch.bfloat16, is_first=True):
    tensor = torch.empty(shape, dtype=dtype, device="meta")
    with counted() as (_, counter):
        for _ in range(1 if is_first else 2):
            counter.ops = 0
            Summary(tensor, type_leaf("", tensor, None), Level.FINGERPRINT, False, expect_finite=not is_first)
    return counter


def test_large_tensors_take_small_temporaries_and_few_kernels():
    assert summarised(1024, 128_256).peak < 128e6
    flat = summarised(202_000_000, is_first=False)
    assert flat.ops < 1200 and flat.peak < 200e6
    needs_torch("2.5")
    assert summarised(4, 1024, 4096, is_first=False).ops == 3


def test_at_the_shapes_of_llama_a_step_at_auto_waits_once_and_holds_little():
    with recording("run", strict=1) as run, warnings.catch_warnings():
        warnings.simplefilter("error")
        steps = list(llama_steps(run, 1, [0, 1, 2, 3, 100], "auto", tokens=512))
    assert [step.waits for step in steps] == [1] * 5 and max(step.peak_bytes for step in steps) < 256e6
    assert not list(run.glob("step_*")) and steps[3].written < steps[4].written


@pytest.mark.cuda
def test_on_a_gpu_a_graph_is_captured_and_replayed_beside_a_watcher():
    model, x = mlp().cuda(), numbers(6, 8).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recording("run") as run, ed.watch(model, optimizer, level="auto"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.cuda.stream(torch.cuda.Stream()):
            train(model, optimizer, 4, lambda step: numbers(6, 8, seed=step).cuda())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph), torch.no_grad():
            y = model(x)
        graph.replay()
        assert math.isfinite(y.sum().item())
    assert ed.open_run(run).steps[:4] == [0, 1, 2, 3]


@pytest.mark.cuda
def test_on_a_gpu_tf32_is_no_fault(tf32):
    def run(name, where, level):
        def job(rank):
            model = nn.Sequential(nn.Conv1d(64, 64, 3), nn.Tanh(), nn.Linear(62, 256)).to(where)
            watched(model, batch=lambda step: numbers(8, 64, 64, seed=step).to(where), level=level)

        return record(name, job, strict=1)

    baseline = run("cpu", "cpu", "tensor")
    assert ed.compare_runs(run("cudnn", "cuda", "tensor"), baseline).first is None
    tf32()
    assert ed.compare_runs(run("all", "cuda", "fingerprint"), baseline).first is None
