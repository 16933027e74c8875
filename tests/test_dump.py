import collections
import dataclasses
import json
import os
import pickle
import re
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from launching import python, script
from recording import cli, needs_torch, numbers, record, recording

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.easy_compare import compare_values, load_file


@dataclasses.dataclass
class Batch:
    tokens: torch.Tensor
    name: str


class Tagged(torch.Tensor):
    pass


Pair = collections.namedtuple("Pair", "left right")


def cyclic():
    value = {"x": torch.ones(2)}
    value["self"] = value
    return value


def unusual_values():
    x = numbers(4, 6)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return {
            **{
                str(dtype): x.to(dtype)
                for dtype in (
                    torch.bfloat16,
                    torch.float16,
                    torch.float8_e4m3fn,
                    torch.float8_e5m2,
                    torch.complex64,
                    torch.bool,
                )
            },
            "unsigned": torch.arange(5).to(torch.uint32),
            "huge integers": torch.tensor([2**53 + 1, -(2**62)]),
            "python integer": 10**40,
            "empty": torch.empty(0, 3),
            "0-d": torch.tensor(1.5),
            "expanded": x[:1].expand(3, 6),
            "sparse": torch.sparse_coo_tensor([[0, 0, 2]], [1.0, 2.0, 3.0], (4,)),
            "csr": x.relu().to_sparse_csr(),
            "quantized": torch.quantize_per_tensor(x, 0.1, 3, torch.qint8),
            "nested": torch.nested.nested_tensor([x[0], x[1, :3]]),
            "jagged": torch.nested.nested_tensor([x[:2], x[1:]], layout=torch.jagged),
            "meta": torch.empty(2, 3, device="meta"),
            "conjugate": torch.complex(x, x).conj(),
            "subclass": x.as_subclass(Tagged),
            "parameter": torch.nn.Parameter(x),
            "dataclass": Batch(x, "train"),
            "named tuple": Pair(x, 3),
            "odd keys": {1: x, "1": 2, (2, 3): None, None: b"\xff"},
            "shared": [x, x],
            "cyclic": cyclic(),
            "numpy scalar in a dict": {"x": x, "best": np.float32(0.5), "version": torch.__version__},
            "structured": np.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")]),
            "datetime": np.array(["2026-01-01", "NaT"], "datetime64[s]"),
            "big-endian": np.arange(4, dtype=">i4"),
            "strings": np.array(["a", "bc"]),
            "set": {3, 1, 2},
            "nan": float("nan"),
            "long text": "line\n" * 200,
            "none": None,
        }


def test_nothing_is_created_while_recording_is_off():
    assert easy_dump(torch.ones(1), "x") is None
    with ed.watch(torch.nn.Linear(1, 1)) as watcher, ed.watch_ops(), ed.watch_collectives():
        watcher.pause()
    assert os.listdir() == []


def test_a_file_is_named_and_placed_as_documented(on):
    def forward():
        return easy_dump(torch.ones(2), ["layer1", "activation"], 100)

    pattern = r"logs/default/run_\d{8}_\d{6}_\w+/step_000100_func_forward_layer1_activation_uuid_[0-9a-f]{6}\.pt"
    assert re.fullmatch(pattern, os.path.relpath(forward()))
    (found,) = ed.open_run("logs/default").records()
    assert (found.name, found.step, found.rank, found.phase, found.shape, found.dtype) == (
        "layer1/activation",
        100,
        0,
        "dump",
        (2,),
        "float32",
    )
    assert found.stats["mean"] == 1 and found.source.startswith("test_dump.py:")


@pytest.mark.parametrize(
    ("value", "suffix", "load"),
    [
        ({"a": [torch.ones(2), (1, "x")]}, ".pt", lambda path: torch.load(path, weights_only=True)),
        (np.arange(3.0), ".npy", np.load),
        ({"a": [1, 2.5, None]}, ".json", lambda path: json.loads(Path(path).read_text())),
        ({1: (2, 3)}, ".pkl", lambda path: pickle.loads(Path(path).read_bytes())),
        (0.25, ".txt", lambda path: float(Path(path).read_text())),
        ("some text", ".txt", lambda path: Path(path).read_text()),
    ],
)
def test_each_kind_of_value_opens_with_its_stock_loader(on, value, suffix, load):
    path = easy_dump(value, "x")
    assert path.endswith(suffix)
    assert compare_values(load(path), value, exact=True)[0]


@pytest.mark.parametrize("name", unusual_values())
@pytest.mark.parametrize("level", ["tensor", "fingerprint", "stats"])
def test_every_value_is_recorded_and_equals_itself(name, level):
    needs_torch("2.6" if name in ("unsigned", "odd keys") else "2.4")  # For its own loader.
    a, b = (
        record(run, lambda rank: easy_dump(unusual_values()[name], "x"), strict=1, level=level) for run in "ab"
    )
    assert ed.compare_runs(a, b).verdict == ("inconclusive" if name == "empty" else "identical")
    assert cli("view", a).status == 0
    for path in a.glob("step_*"):
        assert cli("view", path).status == 0
        for loaded in (load_file(path), ed.open_run(a).records()[0].load()):
            # An empty tensor alone is no evidence.
            assert compare_values([loaded, np.ones(1)], [unusual_values()[name], np.ones(1)])[0]
        if path.suffix == ".pt":
            torch.load(path, weights_only=True)


def test_a_transformers_output_is_recorded_by_field(on):
    outputs = pytest.importorskip("transformers.modeling_outputs")
    path = easy_dump(outputs.CausalLMOutput(logits=torch.ones(2)), "out")
    assert list(torch.load(path, weights_only=True)) == ["logits"]


def test_dumping_changes_neither_value_nor_graph_nor_generator(on):
    import random

    x = numbers(3).requires_grad_()
    y = x * 2
    before = (torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy(), y._version)
    for level in ("tensor", "fingerprint", "stats"):
        easy_dump({"y": y}, "y", level=level)
    assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert (before[2] == np.random.get_state()[1]).all() and before[3] == y._version
    y.sum().backward()
    assert x.grad.tolist() == [2, 2, 2]
    y.untyped_storage().resize_(0)  # As FSDP does, and Tensor.numpy() would forbid.


def test_a_view_costs_its_own_elements(on):
    assert os.path.getsize(easy_dump(torch.zeros(1000, 1000)[:, 5], "column")) < 6000


@given(st.one_of(st.text(), st.sampled_from(["../../x", "/etc/x", "a\0b", "语" * 1000, "\udc80"])))
def test_any_key_is_safe_in_a_file_name(key):
    with recording("keys", strict=1) as folder:
        path = Path(easy_dump(1.0, key))
    assert path.parent == folder.resolve() and len(os.fsencode(path.name)) < 250
    assert ed.open_run(folder).records()[-1].name == (key or "test_any_key_is_safe_in_a_file_name")


def test_a_formatter_decides_what_is_written(on):
    assert Path(easy_dump(torch.ones(3), "x", value_formatter=lambda x: f"sum {x.sum():g}")).read_text() == "sum 3"


def test_filters_pick_ranks_steps_and_names():
    def job(rank):
        for step in range(7):
            for name in ("attn/q", "attn/k", "mlp"):
                easy_dump(1, name, step)

    run = ed.open_run(record("run", job, 3, steps="1,*/5", include="attn", exclude="k$", ranks=[0, 2]))
    assert {(r.rank, r.step, r.name) for r in run.records()} == {
        (r, s, "attn/q") for r in (0, 2) for s in (0, 1, 5)
    }
    with recording("only", 1, 2):
        assert easy_dump(1, "x", ranks=0) is None and easy_dump(1, "x", ranks="1-3")
    with recording("other", 1, 2, ranks="0"):
        assert easy_dump(1, "x") is None


def test_run_ids_can_be_set_and_reset(on):
    import easy_debug.easy_dump as module

    first = ed.get_run_id()
    assert Path(easy_dump(1)).parent.name == first
    module.set_run_id("mine")
    assert Path(easy_dump(1)).parent.name == "mine"
    ed.reset_run_id()
    assert Path(easy_dump(1)).parent.name not in (first, "mine")
    with pytest.raises(ValueError, match="slash"):
        ed.set_run_id("../x")


def test_a_value_that_fails_warns_once_and_leaves_a_gap():
    def job(rank):
        for _ in range(2):
            assert easy_dump(1, "x", value_formatter=lambda _: 1 / 0) is None
        easy_dump(1, "y")

    with pytest.warns(RuntimeWarning, match="ZeroDivisionError") as caught:
        run = record("run", job, 2)
    assert len(caught) == 1
    assert ed.compare_ranks(run).verdict == ed.compare_runs(run, run).verdict == "inconclusive"
    with pytest.raises(ZeroDivisionError):
        record("strict", job, strict=1)


@pytest.mark.parametrize("arguments", [{"level": "all"}, {"layout": "sharded"}])
def test_a_wrong_argument_raises_even_while_recording_is_off(arguments):
    with pytest.raises(ValueError, match="unknown"):
        easy_dump(1, **arguments)


def test_threads_do_not_lose_or_mix_records(on):
    def work(name):
        for number in range(50):
            easy_dump(torch.full((4,), number), name)

    threads = [threading.Thread(target=work, args=(f"t{n}",)) for n in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert [int(r.load()[0]) for r in ed.open_run("logs").records(name="t2")] == list(range(50))


def test_children_and_loader_workers_write_into_the_parents_run():
    job = """
        import os, torch
        from easy_debug import easy_dump

        class Data(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index):
                easy_dump(index, "item")
                return index

        if __name__ == "__main__":
            for method in ("fork", "spawn"):
                list(torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context=method))
            if os.fork() == 0:
                easy_dump(1, "child")
                os._exit(0)
            os.wait()
            easy_dump(1, "parent")
    """
    python(script(job))
    assert len(os.listdir("logs/default")) == 1
    assert collections.Counter(r.name for r in ed.open_run("logs").records()) == {
        "item": 8,
        "child": 1,
        "parent": 1,
    }
    assert ed.check("logs").ok


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_dumps_survive_fullgraph_without_compiling_each_step(on, backend):
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters["stats"]

    @torch.compile(fullgraph=True, backend=backend)
    def forward(x):
        hidden = x.sin()
        easy_dump({"hidden": hidden, "tag": "a"}, "hidden")
        easy_dump(hidden * 2, ["out", 1], layout="local")
        return hidden.cos()

    before = counters["unique_graphs"]
    for step in range(4):
        ed.set_step(step)
        forward(torch.full((3,), float(step), requires_grad=True)).sum().backward()
    assert counters["unique_graphs"] - before == 1
    records = ed.open_run("logs").records()
    assert [(r.step, r.name) for r in records] == [
        (step, name) for step in range(4) for name in ("hidden", "out/1")
    ]
    assert torch.allclose(records[-1].load(), 2 * torch.full((3,), 3.0).sin())
    assert records[0].source.startswith("test_dump.py:")


def test_a_step_passed_into_a_compiled_function_does_not_compile_it_each_time(on):
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def forward(x, step):
        easy_dump(x + 1, "x", step)
        return x * 2

    for step in range(12):
        forward(torch.ones(2), step)
    assert [r.step for r in ed.open_run("logs").records()] == list(range(12))


def test_a_compiled_function_runs_while_recording_is_off():
    torch.compiler.reset()
    assert torch.compile(lambda x: easy_dump(x, "x") or x + 1, fullgraph=True, backend="eager")(torch.ones(1)) == 2
    assert os.listdir() == []


@pytest.mark.parametrize("level", ["tensor", "fingerprint"])
@pytest.mark.parametrize("view", ["keys", "values", "items"])
@pytest.mark.parametrize("content", [lambda n: numbers(40, 40, seed=n), float])
def test_a_dicts_view_is_stored_as_its_values(view, level, content):
    def job(n):
        shown = getattr(collections.OrderedDict({f"w{n}": content(n)}), view)()
        return lambda rank: (easy_dump(shown, "bare"), easy_dump({"inside": shown}, "nested"))

    a, b, c = (record(name, job(n), strict=1, level=level) for name, n in (("a", 0), ("b", 0), ("c", 1)))
    assert ed.compare_runs(a, b).verdict == "identical"
    assert {finding.name for finding in ed.compare_runs(a, c, detailed=True).findings} == {"bare", "nested"}


UNSEEN = {
    "generator": lambda: (n for n in range(3)),
    "list iterator": lambda: iter([0, 1, 2]),
    "map": lambda: map(int, "012"),
    "lock": threading.Lock,
    "lambda": lambda: lambda x: x,
}


@pytest.mark.filterwarnings("ignore:easy_debug")
@pytest.mark.parametrize("level", ["tensor", "stats"])
@pytest.mark.parametrize("name", UNSEEN)
def test_a_value_of_which_only_a_repr_is_seen_is_a_gap_and_is_not_used_up(name, level):
    value = UNSEEN[name]()
    bare = record("bare", lambda rank: easy_dump(value, "x"), 2, level=level)
    a, b = (
        record(f"n{n}", lambda rank, n=n: easy_dump({"n": n, "it": value}, "x"), level=level) for n in range(2)
    )
    assert not hasattr(value, "__next__") or list(value) == [0, 1, 2]
    assert ed.compare_ranks(bare).verdict == "inconclusive"
    for run in (bare, a):
        for path in (run, *run.glob("**/step_*_uuid_*")):
            ran = cli("compare", path, path)
            assert ran.status == 2 and "only a repr" in ran.out
    assert (ed.compare_runs(a, b).first.name, ed.compare_runs(a, b).first.leaf) == ("x", "n")
    assert ed.compare_runs(a, a, exclude=r"x\.it").ok
    equal, message = compare_values([value], [value])
    assert not equal and "only a repr" in message


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (torch.float32, torch.float16),
        (torch.device("cpu"), torch.device("meta")),
        (torch.channels_last, torch.contiguous_format),
        (Path("a"), Path("b")),
        (re.IGNORECASE, re.DOTALL),
        (re.compile("a"), re.compile("b")),
        (torch.relu, torch.tanh),
        (torch.nn.functional.relu, torch.nn.functional.silu),
        (np.dtype("f4"), np.dtype("f8")),
        (os, re),
    ],
    ids=range(10),
)
def test_a_plain_thing_is_no_gap(a, b):
    assert compare_values(a, a)[0] and not compare_values(a, b)[0]
    x, y = (
        record(run, lambda rank, v=v: easy_dump([v, torch.ones(1)], "x"), strict=1) for run, v in zip("xy", (a, b))
    )
    assert ed.compare_runs(x, x).ok and ed.compare_runs(x, y).verdict == "different"
