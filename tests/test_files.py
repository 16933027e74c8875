import argparse
import io
import json
import math
import os
import pickle
import struct
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from launching import python, started
from recording import cli, needs_torch, numbers
from test_dump import unusual_values

import easy_debug as ed
from easy_debug.easy_compare import compare_values, load_file
from easy_debug.store.formats.detection import read_tree
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.trees import flatten


class Planted:
    def __reduce__(self):
        return open, ("planted", "w")


def saved(value, name, **options):
    torch.save(value, name, **options)
    return name


def test_every_public_file_views_equals_itself_and_holds_the_expected_values(shared):
    expected = json.loads((shared / "files/public/EXPECTED.json").read_text())
    paths = [path for path in shared.glob("files/*/*") if path.name not in ("EXPECTED.json", "SOURCES.tsv")]
    assert len(paths) > len(expected) > 40
    for path in paths:
        assert cli("view", path).status == 0, path
        out = cli("compare", path, path).out
        assert out.startswith("IDENTICAL") or ("empty" in path.name and "every tensor is empty" in out), path
        load_file(path)
        leaves = flatten(read_tree(str(path)).value)
        for leaf in expected.get(path.name, {}).get("leaves", ()):
            if leaf.get("sum") is not None:
                found = leaves[leaf["path"]]
                values = found.values() if isinstance(found, Dense) else np.array(found)
                assert list(values.shape) == leaf["shape"], (path, leaf)
                total = values[np.isfinite(values)].real.astype(np.float64).sum()
                assert math.isclose(total, leaf["sum"], rel_tol=1e-6, abs_tol=1e-9), (path, leaf)


def test_the_same_values_are_identical_in_every_format_whatever_the_extension():
    from safetensors.torch import save_file

    state = {"a.weight": numbers(3, 4), "steps": torch.arange(5)}
    plain = {key: value.numpy() for key, value in state.items()}
    names = [
        saved(state, f"{zipped}{p}.ckpt", pickle_protocol=p, _use_new_zipfile_serialization=zipped)
        for p in range(1, 6)
        for zipped in (True, False)
    ]
    save_file(state, "safe.bin")
    np.savez_compressed("arrays.npz", **plain)
    Path("arrays.pt").write_bytes(pickle.dumps(plain))
    Path("tensors.pkl").write_bytes(pickle.dumps(state))
    for name in [*names, "safe.bin", "arrays.npz", "arrays.pt", "tensors.pkl"]:
        assert cli("compare", name, names[0], "--json").json["verdict"] == "identical", name
    Path("lists.json").write_text(json.dumps({key: value.tolist() for key, value in state.items()}))
    assert cli("compare", "lists.json", names[0]).status == 0


def test_a_torchscript_archive_gives_its_state_dict():
    model = torch.nn.Sequential(torch.nn.Linear(2, 3))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.jit.script(model).save("script.pt")
    assert cli("compare", "script.pt", saved(model.state_dict(), "state.pt")).status == 0


def test_checkpoints_that_are_sharded_differently_compare_by_name():
    from safetensors.torch import save_file

    state = {name: numbers(2, 2, seed=seed) for seed, name in enumerate("abc")}
    for folder, shards in (("one", ["a", "bc"]), ("two", ["cb", "a"])):
        os.mkdir(folder)
        for shard in shards:
            save_file({key: state[key] for key in shard}, f"{folder}/{shard}.safetensors")
        index = {"weight_map": {key: f"{shard}.safetensors" for shard in shards for key in shard}}
        Path(folder, "model.safetensors.index.json").write_text(json.dumps(index))
    assert cli("compare", "one", "two", "--json").json["compared"] == 3
    os.remove("two/a.safetensors")
    ran = cli("compare", "one", "two")
    assert ran.status == 2 and "a.safetensors is missing" in ran.err


@pytest.mark.parametrize("name", unusual_values())
def test_what_torch_saves_reads_as_the_value_it_was(name):
    needs_torch("2.6" if name in ("unsigned", "jagged") else "2.4")
    value = unusual_values()[name]
    saved(value, "x.pt")
    assert cli("view", "x.pt").status == 0
    assert cli("compare", "x.pt", "x.pt").status == (2 if name == "empty" else 0)
    if name != "named tuple":  # Its field names are in its class, which is not imported.
        equal, message = compare_values([load_file("x.pt"), np.ones(1)], [value, np.ones(1)])
        assert equal, message


@given(
    arrays.arrays(
        st.one_of(arrays.scalar_dtypes(), arrays.unicode_string_dtypes(), arrays.array_dtypes()),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    ),
    st.sampled_from([(1, 0), (2, 0), (3, 0)]),
    st.booleans(),
)
def test_any_npy_reads_as_numpy_reads_it(array, version, fortran):
    array = np.asfortranarray(array) if fortran else array
    with open("x.npy", "wb") as file:
        np.lib.format.write_array(file, array, version if str(array.dtype).isascii() else (3, 0))
    found = load_file("x.npy")
    assert (found.dtype, found.shape, found.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert cli("view", "x.npy").status == 0
    assert cli("compare", "x.npy", "x.npy").status == (0 if array.size else 2)


PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=5)
    | st.binary(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=3) | st.integers(), inner, max_size=3)
    ),
    max_leaves=8,
)


@given(PLAIN, st.integers(0, 5))
def test_any_plain_pickle_reads_as_python_reads_it(value, protocol):
    Path("x.pkl").write_bytes(pickle.dumps([value], protocol))
    assert load_file("x.pkl") == [value]


def samples():
    from safetensors.torch import save

    state, files = {"w": numbers(4, 3), "n": torch.arange(3)}, [io.BytesIO() for _ in range(4)]
    torch.save(state, files[0])
    torch.save(state, files[1], _use_new_zipfile_serialization=False)
    np.save(files[2], np.arange(6.0))
    np.savez_compressed(files[3], a=np.arange(6))
    data = [
        *(file.getvalue() for file in files),
        save(state),
        pickle.dumps({"a": np.arange(3)}),
        b'{"a": [1, 2.5]}',
    ]
    return list(zip(["a.pt", "b.pt", "c.npy", "d.npz", "e.safetensors", "f.pkl", "g.json"], data))


@given(st.sampled_from(samples()), st.data())
def test_a_truncated_file_is_refused_in_one_line(sample, data):
    name, whole = sample
    Path(name).write_bytes(whole[: data.draw(st.integers(0, len(whole) - 1))])
    ran = cli("view", name)
    assert ran.status == 2 and ran.err.count("\n") == 1 and name in ran.err


@given(st.sampled_from(samples()), st.data())
def test_a_changed_byte_never_gives_a_traceback(sample, data):
    name, whole = sample
    changed = bytearray(whole)
    changed[data.draw(st.integers(0, len(whole) - 1))] = data.draw(st.integers(0, 255))
    Path(name).write_bytes(changed)
    ran = cli("view", name)
    assert (ran.status, ran.err.count("\n")) in ((0, 0), (2, 1))


def test_a_flipped_bit_in_a_torch_file_is_damage_and_not_a_difference():
    x = numbers(100)
    data = bytearray(Path(saved(x, "good.pt")).read_bytes())
    data[data.index(x.numpy().tobytes()) + 9] ^= 1
    Path("bad.pt").write_bytes(data)
    ran = cli("compare", "bad.pt", "good.pt")
    assert ran.status == 2 and "bad.pt" in ran.err and "CRC" in ran.err


def doubling(depth):
    value = [0]
    for _ in range(depth):
        value = [value, value]
    return pickle.dumps(value)


def huge_npy():
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("x.pt", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n", "Git LFS"),
        ("x.npy", huge_npy(), "claims"),
        ("x.safetensors", struct.pack("<Q", 2**40) + b'{"a":1}', "limit"),
        ("x.json", b"[" * 100_000, "nested"),
        ("x.pkl", doubling(60), "expand"),
        ("x.pkl", b"\x80\x04\x8e" + struct.pack("<Q", 2**40), "truncated"),
    ],
    ids=range(6),
)
def test_a_file_past_the_limits_is_refused_in_little_memory(name, data, cause):
    Path(name).write_bytes(data)
    tracemalloc.start()
    ran = cli("view", name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ran.status == 2 and cause in ran.err and peak < 30e6


def test_a_pickle_that_would_create_a_file_is_viewed_and_compared_without_running():
    Path("a.pkl").write_bytes(pickle.dumps({"x": Planted()}))
    np.save("a.npy", np.array([Planted()], object))
    for name in ("a.pkl", "a.npy", saved(Planted(), "a.pt")):
        assert "planted" in cli("view", name).out
        assert cli("compare", name, name).status == 0
        load_file(name)
    assert not os.path.exists("planted")
    load_file("a.pkl", allow_pickle=True)["x"].close()
    assert os.path.exists("planted")


def test_an_unknown_object_compares_field_by_field():
    a, b = (saved({"args": argparse.Namespace(lr=lr, name="x")}, f"{lr}.pt") for lr in (0.1, 0.2))
    assert cli("compare", a, b, "--json").json["first"]["leaf"] == "args.lr"
    assert "argparse.Namespace" in cli("view", a).out
    assert load_file(a)["args"].lr == 0.1


def test_a_pickle_of_cuda_tensors_opens_without_a_gpu():
    data = pickle.dumps({"x": torch.arange(3.0)}, 3)
    # The device is named inside the storage's own pickle, whose length stands before it.
    at = data.index(b"\x80\x02\x8a\n")
    length = (
        struct.pack("<I", struct.unpack("<I", data[at - 4 : at])[0] + 3) if data[at - 5 : at - 4] == b"B" else None
    )
    head = data[: at - 4] + length if length else data[: at - 1] + bytes([data[at - 1] + 3])
    Path("x.pkl").write_bytes(head + data[at:].replace(b"\x03\0\0\0cpu", b"\x06\0\0\0cuda:0"))
    assert load_file("x.pkl")["x"].tolist() == [0, 1, 2]
    assert "cuda:0" in cli("view", "x.pkl").out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_json_reads_as_people_save_it(encoding):
    Path("a.json").write_bytes('{"é": [NaN,\r\n -Infinity]}\r\n'.encode(encoding))
    Path("a.jsonl").write_bytes('{"é": 1}\r\n\r\n{"é": 2}'.encode(encoding))
    assert compare_values(load_file("a.json"), {"é": [math.nan, -math.inf]})[0]
    assert load_file("a.jsonl") == [{"é": 1}, {"é": 2}]


def test_view_shows_structure_statistics_and_sharing_and_escapes_control_characters():
    x = numbers(50)
    x[:3] = torch.tensor([math.nan, math.inf, math.nan])
    out = cli("view", saved({"a": {"x\x1b[2J": x, "part": x[10:]}, "note": "\x07"}, "a.pt")).out
    assert (
        "float32[50]" in out and "NaN 2  inf 1" in out and "█" in out and "shares storage with a.x\\x1b[2J" in out
    )
    assert "\x1b" not in out and "\x07" not in out
    assert "float32" not in cli("view", "a.pt", "--max-depth", "1").out


def test_view_expands_globs_and_goes_on_past_a_bad_file():
    saved(torch.ones(1), "a.pt"), Path("b.pt").write_bytes(b"PK\x03\x04"), saved(torch.ones(2), "c.pt")
    ran = cli("view", "*.pt", "-o", "out.txt")
    assert ran.status == 2 and "b.pt" in ran.err and "float32[2]" in Path("out.txt").read_text()
    assert cli("view", "a.pt", "-o", "a.pt").status == 2 and load_file("a.pt") == 1


def test_view_ends_quietly_on_a_closed_pipe():
    np.savez("many.npz", *[np.arange(20)] * 1500)
    with started("-m", "easy_debug.easy_view", "many.npz") as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(60) == 0 and process.stderr.read() == ""


def test_reading_imports_no_torch():
    saved({"x": numbers(3).bfloat16()}, "a.pt")
    code = "import sys; from easy_debug.cli.main import main; print(main(['compare', 'a.pt', 'a.pt']), 'torch' in sys.modules)"
    assert python("-c", code).stdout.endswith("0 False\n")
    assert python("-m", "easy_debug.easy_compare", "a.pt", "a.pt").stdout.startswith("IDENTICAL")
    with pytest.raises(ed.EasyDebugError, match="Did you mean 'a.pt'"):
        load_file("a.pth")
