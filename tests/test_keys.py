"""Which keys of two files pair, and what is no evidence."""

from pathlib import Path

import pytest
import torch
from recording import cli, numbers
from safetensors.torch import save_file, save_model
from torch import nn

from easy_debug.easy_compare import compare_values

A, B = numbers(4, 4), numbers(4, 4, seed=1)


def compared(source, baseline, *flags):
    torch.save(source, "source.pt")
    torch.save(baseline, "baseline.pt")
    return cli("compare", "source.pt", "baseline.pt", *flags)


def tied():
    model = nn.ModuleDict(
        {"words": nn.Embedding(5, 4), "mix": nn.Linear(4, 4), "head": nn.Linear(4, 5, bias=False)}
    )
    model["head"].weight = model["words"].weight
    return model


def test_a_name_that_save_model_dropped_is_an_alias_and_is_compared():
    model = tied()
    save_model(model, "model.safetensors")
    state = {key: value.clone() for key, value in model.state_dict().items()}
    torch.save({"module": state}, "copies.pt")
    for sides in (("model.safetensors", "copies.pt"), ("copies.pt", "model.safetensors")):
        ran = cli("compare", *sides)
        assert ran.status == 0 and "words.weight is an alias of head.weight" in ran.out
    assert "alias: words.weight" in cli("view", "model.safetensors").out
    torch.save(state | {"words.weight": state["words.weight"] * 2}, "untied.pt")
    assert cli("compare", "model.safetensors", "untied.pt", "--json").json["first"]["kind"] == "value"


def test_a_name_dropped_without_a_note_is_an_alias_only_if_the_other_side_shows_the_tie():
    model = tied()
    state = model.state_dict()
    kept = {key: value for key, value in state.items() if key != "head.weight"}
    save_file(kept, "kept.safetensors")
    save_model(model, "other_name.safetensors")
    torch.save(state, "tied.pt")
    for other in ("tied.pt", "other_name.safetensors"):
        ran = cli("compare", "kept.safetensors", other)
        assert ran.status == 0 and "head.weight is an alias of words.weight" in ran.out
    torch.save(state | {"head.weight": state["head.weight"].clone()}, "equal.pt")
    ran = cli("compare", "kept.safetensors", "equal.pt")
    assert ran.status == 1 and "may be an alias" in ran.out
    torch.save(state | {"head.weight": numbers(5, 4, seed=2)}, "untied.pt")
    ran = cli("compare", "kept.safetensors", "untied.pt")
    assert ran.status == 1 and "alias" not in ran.out
    assert compared(kept, state).status == 1


@pytest.mark.parametrize("key", ["model", "model.module", "model.module.fc", "fc"])
def test_keys_see_through_a_prefix_on_either_side(key):
    wrapped = {"step": 3, "model": {"module.fc.a": A, "module.fc.b": B}}
    for order in (1, -1):
        assert compared(*[wrapped, {"fc.a": A, "fc.b": B}][::order], "--keys", key).status == 0
        assert compared(*[wrapped, {"fc.a": A, "fc.b": A}][::order], "--keys", key).status == 1
        assert compared(*[wrapped, {"fc.a": A, "fc.b": B, "fc.c": B}][::order], "--keys", key).status == 1


def test_keys_say_which_of_two_prefixes_is_meant():
    both = {"ema": {"w": B}, "model": {"w": A}}
    assert compared(both, {"w": A}, "--keys", "model").status == 0
    assert compared(both, {"w": A}, "--keys", "ema").status == 1


def test_a_rename_that_collides_is_refused():
    ran = compared({"a": A, "b": B}, {"b": B}, "--rename", "a=b")
    assert ran.status == 2 and "both 'a' and 'b'" in ran.err
    assert compared({"a": A, "b": B}, {"c": A, "b": B}, "--rename", "a=c").status == 0


@pytest.mark.parametrize("flags", [("--include", "c"), ("--exclude", "."), ("--keys", "a", "--include", "b")])
def test_filters_that_match_nothing_are_the_cause(flags):
    ran = compared({"a": A, "b": B}, {"a": A, "b": B}, *flags)
    assert ran.status == 2 and "the filters match nothing" in ran.out


def test_only_empty_tensors_are_no_pass_and_some_are_a_warning():
    hollow = {"w": torch.empty(0), "b": torch.empty(0), "step": 3}
    ran = compared(hollow, hollow)
    assert ran.status == 2 and "every tensor is empty" in ran.out
    assert not compare_values(hollow, hollow)[0]
    assert "warning: 2 empty tensors of 2: w, b" in cli("view", "source.pt").out
    ran = compared(hollow | {"w": A}, hollow | {"w": A})
    assert ran.status == 0 and "b: empty on both sides" in ran.out
    assert compared(hollow | {"w": A}, hollow | {"w": A}, "--keys", "b").status == 2
    assert "warning" not in (compared({"w": A}, {"w": A}).out + cli("view", "source.pt").out)


def test_a_repr_that_the_first_release_wrote_is_no_pass():
    old = {"w": A, "p": {"__class__": "builtins.generator", "repr": "<generator object f>"}}
    assert compared(old, old).status == 2
    assert compared(old, old, "--keys", "w").status == 0
    Path("p.txt").write_text("<generator object Module.parameters>")
    assert "only a repr" in cli("compare", "p.txt", "p.txt").out
