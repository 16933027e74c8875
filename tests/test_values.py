import itertools
import math

import numpy as np
import pytest
import torch
from recording import cli, numbers

from easy_debug.easy_compare import compare_values

X = numbers(32, 32)


def changed(tensor, index, amount):
    tensor = tensor.clone()
    tensor[index] += amount
    return tensor


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (X, X.numpy()),
        (X.bfloat16(), X),
        (X.to(torch.float8_e4m3fn), X),
        (X * (1 + 1e-7), X),
        (torch.tensor([math.nan, math.inf]), torch.tensor([math.nan, math.inf])),
        (torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,)), torch.tensor([3.0, 0.0])),
        ([1, 2, 3], np.array([1, 2, 3])),
        (0.1 + 0.2, 0.3),
        (torch.tensor(2), 2),
        (torch.tensor([1e38, -1e38]), torch.tensor([1e38, -1e38])),
        ({"a": []}, {"a": []}),
    ],
)
def test_rounding_is_no_difference(a, b):
    equal, message = compare_values(a, b)
    assert equal, message


@pytest.mark.parametrize(
    ("a", "b", "said"),
    [
        (torch.ones(3, 1), torch.ones(3), "float32[3, 1] against float32[3]"),
        (torch.tensor([2**53 + 1]), torch.tensor([2**53]), "9007199254740993 against 9007199254740992"),
        (np.array([2**53 + 1]), np.array([2.0**53]), "differs"),
        (10**30 + 1, 10**30, "differs"),
        (torch.tensor([math.nan, 1]), torch.tensor([1, math.nan]), "NaN or infinity"),
        (torch.tensor([math.inf]), torch.tensor([-math.inf]), "inf against -inf"),
        (torch.tensor([1e-30]), torch.tensor([2e-30]), "differs"),
        (torch.tensor([3e38, 1]), torch.tensor([-3e38, 1]), "differs"),
        (changed(X, (5, 7), 1e-3), X, "1 of 1,024 elements differs; the largest is at [5, 7]"),
        (torch.arange(200.0) * 1.002, torch.arange(200.0), "scaled: 1.002×"),
        (X.bfloat16().float(), X, "one side's values all fit bfloat16"),
        ((X * 1.01).half(), X.half(), "tolerance 0.0029"),
        (X * 1.001, X, "relative error 0.001, tolerance 3e-05"),
        (X.T, X, "the baseline transposed"),
        (X[:8].T, X[:8], "the baseline transposed"),
        (X * 4, X, "exactly 4× the baseline"),
        (X / 2, X, "exactly 1/2 of the baseline"),
        (X + 0.5, X, "shifted by a constant, +0.5"),
        (X.roll(1, 1), X, "shifted by 1 along dim 1"),
        (changed(X, slice(8, 12), numbers(4, 32, seed=1)), X, "wrong only in rows 8-11 of 32"),
        (X * 0, X, "all zeros"),
        ({"a": 1}, {"a": 1, "b": 2}, "only in the baseline: b"),
        ({1: X}, {"1": X}, "the key 1 against the key '1'"),
        ({"a": {}}, {"a": None}, "differs"),
        ("one\ntwo" * 20, "one\ntwo" * 19 + "one\ntoo", "line 21"),
        (list(range(100)), list(range(99)), "another shape"),
        (np.array(["a", "b"]), np.array(["a", "c"]), "'b' against 'c'"),
        (torch.tensor([True, False]), torch.tensor([True, True]), "False against True"),
    ],
)
def test_a_difference_explains_itself(a, b, said):
    equal, message = compare_values(a, b)
    assert not equal and said in message


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min])
def test_a_finite_mask_does_not_hide_the_values_between(mask):
    scores = X + torch.full_like(X, mask).triu(1)
    assert compare_values(scores * (1 - 1e-7), scores)[0]
    assert not compare_values(scores + torch.full_like(X, 0.01).tril(), scores)[0]
    assert not compare_values(X + torch.full_like(X, mask / 1.05).triu(1), scores)[0]


def test_flags_set_the_tolerance():
    assert compare_values(X * 1.01, X, rtol=0.02)[0] and not compare_values(X * 1.01, X, rtol=0.005)[0]
    assert compare_values(X + 0.01, X, atol=0.02)[0]
    assert (
        not compare_values(X * (1 + 1e-7), X, exact=True)[0] and not compare_values(X.double(), X, exact=True)[0]
    )
    assert not compare_values(torch.tensor([5]), torch.tensor([6]), atol=2)[0]


def test_equal_nans_earn_a_warning():
    assert "NaN in the same places" in compare_values(torch.tensor([math.nan]), torch.tensor([math.nan]))[1]


def test_a_wrappers_prefix_is_recognised_and_said():
    equal, message = compare_values({"model": {"module.a": X, "module.b": X}}, {"model": {"a": X, "b": X}})
    assert equal and "'module.'" in message


def test_keys_and_patterns_pick_what_is_compared():
    torch.save({"model": {"a": X, "b": X}, "step": 1}, "a.pt")
    torch.save({"model": {"a": X, "b": X * 1.01}, "step": 2}, "b.pt")
    assert [f["leaf"] for f in cli("compare", "a.pt", "b.pt", "--json").json["findings"]] == ["model.b", "step"]
    assert cli("compare", "a.pt", "b.pt", "--keys", "model.a").status == 0
    assert cli("compare", "a.pt", "b.pt", "--keys", "model", "--tolerance", "b$=0.02").status == 0
    assert cli("compare", "a.pt", "b.pt", "--include", "nothing").status == 2
    ran = cli("compare", "a.pt", "b.pt", "--keys", "modle")
    assert ran.status == 2 and "Did you mean 'model'" in ran.err


def test_two_empty_files_are_no_pass():
    torch.save({}, "a.pt")
    assert cli("compare", "a.pt", "a.pt").status == 2


CORRECT = ["cpu_fp32", "cpu_bf16", "gpu_fp32", "gpu_bf16", "gpu_fp16"]
FAULTY = {
    "gpu_bf16_wrong_attention_scale": "model.layers.2.self_attn.o_proj",
    "gpu_bf16_wrong_activation": "model.layers.1.mlp.down_proj",
}


def test_a_llama_on_two_devices_in_three_dtypes_is_close_and_its_faults_are_located(shared):
    def compare(a, b, *flags):
        return cli("compare", *(shared / f"noise/llama/{name}.pt" for name in (a, b)), "--json", *flags).json

    for a, b in itertools.permutations(CORRECT, 2):
        assert compare(a, b)["verdict"] == "close", (a, b)
    for (faulty, leaf), correct in itertools.product(FAULTY.items(), CORRECT):
        assert compare(faulty, correct)["first"]["leaf"] == compare(correct, faulty)["first"]["leaf"] == leaf
    noise = ("--noise", shared / "noise/llama/cpu_bf16.pt")
    assert compare("gpu_bf16", "cpu_fp32", *noise)["verdict"] == "close"
    assert [compare(faulty, "cpu_fp32", *noise)["first"]["leaf"] for faulty in FAULTY] == list(FAULTY.values())
