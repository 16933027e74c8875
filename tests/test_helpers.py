import io
import logging
import warnings

import pytest
import torch
from recording import mlp, needs_torch, numbers

import easy_debug as ed


def test_the_console_works_in_one_process(capsys):
    ed.rank_print("a", "b", sep="-")
    ed.rank_print("never", dst=1)
    ed.print_in_order("c")
    ed.print_summary(torch.tensor([1.0, 3.0, torch.nan]), "x")
    ed.assert_in_sync(mlp())
    lines = capsys.readouterr().out.splitlines()
    assert lines[:3] == ["a-b", "c", "x"] and lines[4].split() == [
        "0",
        "[3]",
        "float32",
        "1",
        "3",
        "2",
        "3.16228",
        "1",
    ]


def test_log_lines_carry_level_file_line_and_rank(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    monkeypatch.setenv("RANK", "3")
    ed.configure_logging()
    ed.configure_logging()
    ed.rank_log("loss %.1f", 0.5, dst=[3])
    ed.rank_log("never")
    (line,) = capsys.readouterr().err.splitlines()
    assert "INFO test_helpers.py:" in line and line.endswith("[rank 3] loss 0.5")


def test_validate_correctness_checks_each_call_against_a_reference():
    x = numbers(4, 4)
    assert ed.validate_correctness(lambda x: x.mul_(2.01), lambda x: x * 2)(x.clone()).equal(x * 2.01)
    for wrong, said in (
        (lambda x: x * 3, "worst is at"),
        (lambda x: x[0], "shape"),
        (lambda x: x * torch.nan, "16 of 16"),
    ):
        with pytest.raises(ValueError, match=said):
            ed.validate_correctness(wrong, lambda x: x * 2)(x)
    # Small values may be far apart in relative terms.
    assert ed.validate_correctness(lambda: torch.tensor(1e-3), lambda: torch.tensor(4e-3))() == 1e-3


def test_the_default_reference_is_the_function_in_float64_and_leaves_no_trace():
    with pytest.raises(ValueError, match="differs"):
        ed.validate_correctness(lambda x: (x + 1e8) - 1e8)(torch.ones(3))
    model = mlp().append(torch.nn.BatchNorm1d(4))
    out = ed.validate_correctness(model)(numbers(6, 8))
    assert out.requires_grad and model[3].num_batches_tracked == 1 and model[0].weight.dtype == torch.float32


def described(thing):
    text = io.StringIO()
    ed.debug_info(thing, text)
    return text.getvalue()


def wave(x):
    return x.sin() + 1


def test_debug_info_shows_traced_scripted_exported_and_fx_graphs():
    x = numbers(2, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        traced, scripted = torch.jit.trace(mlp(), x), torch.jit.script(wave)
    assert (
        "float32[2, 8]" in described(traced)
        and "aten::tanh" in described(traced)
        and "aten::sin" in described(scripted)
    )
    assert "float32[2, 8]" in described(torch.export.export(mlp(), (x,)))
    assert "x.sin()" in described(torch.fx.symbolic_trace(wave)) and "holds no trace" in described(mlp())


def test_debug_info_shows_each_compiled_variant_and_the_graph_breaks():
    needs_torch("2.13")

    def broken(x):
        x = x.sin()
        print(end="")
        return x.cos()

    torch.compiler.reset()
    compiled = torch.compile(broken, backend="eager", dynamic=False)
    assert "call it first" in described(compiled)
    compiled(numbers(3)), compiled(numbers(4, 2))
    text = described(compiled)
    assert all(
        word in text
        for word in (
            "variant 2 of 2",
            "size=[3]",
            "size=[4, 2]",
            ".sin()",
            ".cos()",
            "1 graph break",
            "test_helpers.py",
        )
    )
    model = torch.compile(mlp(), backend="eager")
    model(numbers(2, 8))
    assert "tanh" in described(model)
