"""Two code bases, paired by the values of their weights."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import PROJECT, python
from recording import cli, numbers, recording
from safetensors.torch import save_file
from texts import named
from torch import nn

import easy_debug as ed
from easy_debug.analysis.resharding.assembly import Whole

WIDTH, HEADS = 16, 2
IDS = torch.randint(30, (3, 7), generator=torch.Generator().manual_seed(0))
# Within each head, the even features and then the odd ones, as converters for rotary embeddings order them.
BY_HALVES = torch.arange(WIDTH).view(HEADS, -1, 2).transpose(1, 2).flatten()
_runs = itertools.count()


def attend(q, k, v):
    q, k, v = (each.unflatten(-1, (HEADS, -1)).transpose(1, 2) for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


class Turned(nn.Module):
    """A linear layer that has a column for each output."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(inputs, outputs) / 4), nn.Parameter(torch.zeros(outputs))

    def forward(self, x):
        return x @ self.weight + self.bias


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.ln_1, self.qkv, self.proj = nn.LayerNorm(WIDTH), Turned(WIDTH, 3 * WIDTH), Turned(WIDTH, WIDTH)
        self.ln_2, self.mlp = nn.LayerNorm(WIDTH), nn.Sequential(Turned(WIDTH, 24), nn.GELU(), Turned(24, WIDTH))

    def forward(self, x):
        x = x + self.proj(attend(*self.qkv(self.ln_1(x)).chunk(3, -1)))
        return x + self.mlp(self.ln_2(x))


class Original(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.wte, self.h, self.out = nn.Embedding(30, WIDTH), nn.Sequential(Layer(), Layer()), Turned(WIDTH, 30)

    def forward(self, ids):
        return self.out(self.h(self.wte(ids)))


def linear(turned, columns=slice(None)):
    weight = turned.weight[:, columns].T
    layer = nn.Linear(*weight.shape[::-1])
    layer.load_state_dict({"weight": weight, "bias": turned.bias[columns]})
    return layer


class FeedForward(nn.Module):
    """It adds the residual itself, so its output is not its counterpart's."""

    def __init__(self, mlp):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(WIDTH), linear(mlp[0]), nn.GELU(), linear(mlp[2])

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Block(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.ffn, self.norm, self.wo = FeedForward(layer.mlp), nn.LayerNorm(WIDTH), linear(layer.proj)
        self.wq, self.wk = linear(layer.qkv, BY_HALVES), linear(layer.qkv, WIDTH + BY_HALVES)
        self.wv = linear(layer.qkv, slice(2 * WIDTH, None))

    def forward(self, x):
        h = self.norm(x)
        return self.ffn(x + self.wo(attend(self.wq(h), self.wk(h), self.wv(h))))


class Port(nn.Module):
    def __init__(self):
        super().__init__()
        original = Original()
        self.head, self.tokens, self.blocks = (
            linear(original.out),
            original.wte,
            nn.Sequential(*map(Block, original.h)),
        )

    def forward(self, ids):
        return self.head(self.blocks(self.tokens(ids)))


def run(name, model, steps=2, **settings):
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    with recording(name, **settings) as folder, ed.watch(model, optimizer):
        for _ in range(steps):
            F.cross_entropy(model(IDS[:, :-1]).float().flatten(0, 1), IDS[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
    return folder


def test_a_port_trains_as_the_original_does_in_either_direction_and_in_bfloat16():
    port, original = run("port", Port()), run("original", Original())
    for source, baseline in (
        (port, original),
        (original, port),
        (run("half", Port().bfloat16(), 1), run("one", Original(), 1)),
    ):
        report = ed.compare_runs(source, baseline, by_value=True)
        assert (
            report.verdict == "close"
            and report.compared > 80
            and len(report.map) == len(list((Original() if source is original else Port()).parameters()))
        ), str(report)
    report = cli("compare", port, original, "--by-value")
    assert "blocks.*.wk.weight = h.*.qkv.weight, 16 columns, columns permuted, transposed" in report.out
    assert len(report.out.splitlines()) < 25
    assert ed.compare_runs(port, original).verdict == "different"


def untransposed(port):
    port.blocks[1].wo.weight.data = port.blocks[1].wo.weight.data.T.contiguous()


def other_activation(port):
    port.blocks[1].ffn.act = nn.GELU("tanh")


def one_changed_row(port):
    port.blocks[0].wv.weight.data[5] += 0.1


def scaled_weight(port):
    port.blocks[1].ffn.up.weight.data *= 1.1


def keys_not_permuted(port):
    port.blocks[0].wk = linear(Original().h[0].qkv, slice(WIDTH, 2 * WIDTH))


def halved_gradient(port):
    port.blocks[0].wq.weight.register_hook(lambda gradient: gradient / 2)


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        (untransposed, ("output", "blocks.1.wo")),
        (other_activation, ("output", "blocks.1.ffn.act")),
        (one_changed_row, ("param", "blocks.0.wv.weight")),
        (scaled_weight, ("output", "blocks.1.ffn.up")),
        (keys_not_permuted, ("input", "blocks.0.wo")),
        (halved_gradient, ("grad", "blocks.0.wq.weight")),
    ],
)
def test_a_fault_of_the_port_is_located_in_its_own_names(fault, place):
    port = Port()
    fault(port)
    report = ed.compare_runs(run("port", port, 1), run("original", Original(), 1), by_value=True)
    assert named(report)[:2] == place
    assert any("only the source has the values of blocks.1.ffn.up" in text for text in report.warnings) == (
        fault is scaled_weight
    )


def test_verify_replays_a_port_on_the_original():
    report = ed.verify(run("port", Port()), Original(), by_value=True)
    assert report.ok and report.compared > 80 and "h.0.qkv.weight" in report.map, str(report)
    for fault, place in ((untransposed, ("output", "h.1.proj")), (halved_gradient, ("grad", "h.0.qkv.weight"))):
        port = Port()
        fault(port)
        assert named(ed.verify(run(fault.__name__, port, 1), Original(), by_value=True))[:2] == place
    other = Original()
    other.wte.reset_parameters()
    with pytest.raises(ed.EasyDebugError, match="only the reference has the values of wte.weight"):
        ed.verify("logs/port", other, by_value=True)


def test_what_cannot_be_paired_by_value_gets_one_line():
    original, other = run("original", Original(), 1), copy.deepcopy(Original())
    for parameter in other.parameters():
        parameter.data.normal_()
    for source, flags, words in (
        (run("other", other, 1), [], "start from the same checkpoint"),
        (run("sketched", Port(), 1, level="fingerprint"), [], "--level tensor --steps 0"),
        (original, ["--rename", "a=b"], "leave out one of them"),
    ):
        ran = cli("compare", source, original, "--by-value", *flags)
        assert ran.status == 2 and words in ran.err and len(ran.err.splitlines()) == 1


def compared(source, baseline):
    name = f"file{next(_runs)}"
    save_file({key: value.contiguous() for key, value in source.items()}, f"{name}.safetensors")
    torch.save(baseline, f"{name}.pt")
    return cli("compare", f"{name}.safetensors", f"{name}.pt", "--by-value", "--json").json


def test_two_checkpoints():
    port, original = Port().state_dict(), Original().state_dict()
    assert compared(port, original)["verdict"] == compared(original, port)["verdict"] == "close"
    for key in ("blocks.1.wk.weight", "blocks.0.ffn.norm.weight"):
        lacking = {name: value for name, value in port.items() if name != key}
        assert compared(lacking, original)["first"]["kind"] == "missing"
    port["blocks.1.wq.weight"][3, 4] += 0.01
    first = compared(port, original)["first"]
    assert first["leaf"] == "blocks.1.wq.weight" and "[3, 4]" in first["message"]


def test_stacked_experts_pair_with_a_list():
    stacked = numbers(3, 8, 6)
    listed = {f"experts.{number}.weight": each.clone() for number, each in enumerate(stacked)}
    for source, baseline in (
        ({"w": stacked}, listed),
        ({"w": stacked.mT}, listed),
        (listed, {"w": stacked.mT.clone()}),
    ):
        assert compared(source, baseline)["verdict"] == "close"


@settings(max_examples=25)
@given(st.data())
def test_any_split_permutation_transposition_and_rounding_is_undone_and_a_changed_element_is_found(data):
    rows, columns = data.draw(st.integers(8, 40)), data.draw(st.integers(6, 20))
    whole, dtype = (
        numbers(rows, columns, seed=rows),
        data.draw(st.sampled_from([torch.float32, torch.float16, torch.bfloat16])),
    )
    order = torch.tensor(data.draw(st.permutations(range(rows))))
    parts = whole[order].tensor_split(data.draw(st.integers(1, 2)))
    pieces = {
        f"part{number}": (part.T if data.draw(st.booleans()) else part).to(dtype).clone()
        for number, part in enumerate(parts)
    }
    assert (
        compared(pieces, {"whole": whole})["verdict"] == compared({"whole": whole}, pieces)["verdict"] == "close"
    )
    pieces["part0"][data.draw(st.integers(0, 3)), data.draw(st.integers(0, 3))] += 1
    assert (
        compared(pieces, {"whole": whole})["verdict"]
        == compared({"whole": whole}, pieces)["verdict"]
        == "different"
    )


def test_each_tensor_is_read_a_bounded_number_of_times(monkeypatch):
    elements, read = [], Whole.read
    monkeypatch.setattr(
        Whole, "read", lambda whole, box: elements.append((values := read(whole, box)).size) or values
    )
    baseline = {f"a{number}": numbers(8, 6, seed=number) for number in range(200)}
    assert (
        compared({f"b{199 - number}": each.T for number, each in enumerate(baseline.values())}, baseline)[
            "verdict"
        ]
        == "close"
    )
    assert sum(elements) <= 2 * 2 * 200 * 48


def test_models_whose_outputs_do_not_pair_do_not_pass():
    port = Port()
    port.forward = lambda ids: F.pad(Port.forward(port, ids), (0, 1))
    assert not ed.compare_runs(
        run("port", port, 1), run("original", Original(), 1), by_value=True, include="^$|wq"
    ).ok


def test_the_map_shows_layers_in_another_order():
    port = Port()
    port.blocks = nn.Sequential(*port.blocks[::-1])
    report = ed.compare_runs(run("port", port, 1), run("original", Original(), 1), by_value=True)
    assert not report.ok and "blocks.0.wq.weight = h.1.qkv.weight" in str(report)


def test_verify_takes_the_original_from_a_script():
    example = PROJECT / "examples/port.py"
    python("-m", "easy_debug", "run", "--no-check", example, "port", "--fault")
    ran = python("-m", "easy_debug", "verify", "--by-value", "logs/default", example, "original", check=False)
    assert ran.returncode == 1 and ran.stdout.startswith("DIFFERENT  input of down")
