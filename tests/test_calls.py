"""What is recorded of a call beside its tensors: arguments, the generator, producers, and torch's settings."""

from typing import NamedTuple

import pytest
import torch
from recording import cli, mlp, numbers, record, recording, train
from torch import nn

import easy_debug as ed
from easy_debug.capture.recording import launch
from easy_debug.store.runs.record_view import RecordView

pytestmark = pytest.mark.usefixtures("each_device")


class Pair(NamedTuple):
    values: torch.Tensor
    weight: float


class Scaled(nn.Module):
    def forward(self, x, scale=1.0, **others):
        return x * scale


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.out = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.unused = nn.Linear(8, 8, bias=False)

    def forward(self, x, mask):
        left, right = self.left(x), self.right(x)
        self.unused(x)
        return x + self.out((left * right).masked_fill(mask, 0))


def test_a_calls_arguments_keep_their_structure_and_plain_values():
    model, x = Scaled(), numbers(2)
    with recording("run", strict=1) as run, ed.watch(model):
        model(
            x, 2, options={"pair": Pair(x, float("inf")), 3: [None, (True, "a")]}, dtype=torch.half, cache=object()
        )
    (found,) = ed.open_run(run).records(phase="input")
    pair = {
        "type": f"{__name__}.Pair",
        "items": [["values", {"tensor": "options.pair.values"}], ["weight", {"float": "inf"}]],
    }
    assert found.line["arguments"] == {
        "args": [{"tensor": "0"}, 2],
        "kwargs": {
            "options": {"type": "builtins.dict", "items": [["pair", pair], [3, [None, {"tuple": [True, "a"]}]]]},
            "dtype": {"dtype": "float16"},
            "cache": {"object": "builtins.object"},
        },
    }
    assert list(found.load()) == ["0", "options.pair.values"]


def test_another_plain_argument_is_given_as_the_reason():
    def job(scale):
        with ed.watch(model := Scaled()):
            model(numbers(4), scale=scale)

    first = ed.compare_runs(record("a", lambda rank: job(0.5)), record("b", lambda rank: job(1.0))).first
    assert first.details[-1] == "this module got equal tensors, but was called with scale 0.5 against 1.0"


def test_each_call_of_the_model_can_be_made_again_with_its_dropout():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    with recording("run") as folder, ed.watch(model, torch.optim.SGD(model.parameters(), 0.1)):
        for _ in range(3):
            model(torch.randn(4, 8))
    run = ed.open_run(folder)
    states = [RecordView(*stored) for stored in run.select().stored() if stored.record.role == "rng"]
    calls = list(zip(states, run.records("", phase="input"), run.records("", phase="output")))
    assert len(calls) == 3
    for state, batch, output in reversed(calls):
        torch.set_rng_state(state.load())
        assert model(batch.load()).equal(output.load())


class Descents:
    def __init__(self, folder):
        leaves = [(record, leaf) for record, _ in ed.open_run(folder).select().stored() for leaf in record.leaves]
        self.names = {
            leaf.id: " ".join(filter(None, (record.role.value, record.name, leaf.path))) for record, leaf in leaves
        }
        self.leaves = {self.names[leaf.id]: leaf for _, leaf in leaves if leaf.id}

    def producers(self, name):
        return {self.names[number] for number in self.leaves[name].producers}

    def maybe(self, name):
        return {self.names[number] for number in self.leaves[name].maybe}

    def ancestors(self, name):
        direct = self.producers(name) | self.maybe(name)
        return direct.union(*map(self.ancestors, direct))


def test_producers_follow_the_graph_forward_and_backward():
    model = Block()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with recording("run") as run, ed.watch(model, optimizer):
        model(numbers(4, 8).requires_grad_(), numbers(4, 8) > 0).square().sum().backward()
        optimizer.step()
    found = Descents(run)
    assert found.producers("input right 0") == {"input 0"}
    assert found.producers("output right") == {"input right 0", "param right.weight"}
    assert (found.producers("input out 0"), found.maybe("input out 0")) == (
        {"output left", "output right"},
        {"input 1"},
    )
    assert found.producers("output") == {"input 0", "output out"}
    assert "output unused" not in found.ancestors("loss loss")
    assert {"grad_output out", "param out.weight"} <= found.producers("grad_output left")
    assert "grad_output right" not in found.ancestors("grad_output left")
    assert {"grad_output left", "input left 0"} <= found.producers("local_grad left.weight")
    assert found.producers("grad left.weight") == {"local_grad left.weight"}
    assert "loss loss" in found.producers("grad_output")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_a_graph_no_true_producer_is_left_out(mode):
    model = Block()
    with recording("run", strict=1) as run, ed.watch(model), mode():
        model(numbers(4, 8), numbers(4, 8) > 0)
    found = Descents(run)
    assert found.producers("input right 0") == {"input 0"}
    assert found.producers("output right") == {"input right 0", "param right.weight"}
    assert {"output left", "output right", "input 1"} <= found.maybe("input out 0")
    assert {"input 0", "output out", "param left.weight"} <= found.ancestors("output")


@pytest.fixture
def cudnn():
    with torch.backends.cudnn.flags(enabled=True):
        yield torch.backends.cudnn


def test_settings_count_as_they_are_when_a_value_is_made(cudnn):
    def job(benchmark, autocast=False):
        cudnn.benchmark = False
        ed.watch_collectives().close()  # With several ranks, this writes the header.
        model = mlp()
        with ed.watch(model, phases="param"), torch.autocast("cpu", enabled=autocast):
            cudnn.benchmark = benchmark
            model(numbers(2, 8))

    plain, tuned = record("plain", lambda rank: job(False)), record("tuned", lambda rank: job(True, autocast=True))
    assert ed.compare_runs(tuned, plain).warnings == [
        "settings differ: autocast bfloat16 against off, cudnn_benchmark True against False"
    ]
    assert ed.check(record("ranks", lambda rank: job(rank == 2), 3)).warnings == [
        "settings differ between rank 2 and ranks 0-1: cudnn_benchmark True against False"
    ]


def test_ranks_and_runs_that_differ_in_variables_packages_or_arguments_are_told(monkeypatch):
    def job(rank, is_odd):
        monkeypatch.setenv("NCCL_ALGO", "Tree" if is_odd else "Ring")
        monkeypatch.setattr(pytest, "__version__", "2" if is_odd else "1")
        monkeypatch.setattr("sys.argv", ["train.py", f"--local_rank={rank}", "--lr", "2" if is_odd else "1"])
        ed.easy_dump(torch.ones(1), "x")

    usual, odd = (
        record(name, lambda rank, is_odd=name == "odd": job(rank, is_odd), 2) for name in ("usual", "odd")
    )
    assert ed.check(usual).warnings == []
    report = ed.compare_runs(odd, usual)
    assert report.warnings == ["environments differ: pytest 2 against 1, NCCL_ALGO Tree against Ring"]
    assert "the commands differ: arguments `--lr 2` against `--lr 1`" in str(report)
    (warning,) = ed.check(record("mixed", lambda rank: job(rank, rank == 1), 3)).warnings
    assert all(
        text in warning for text in ("between rank 1 and ranks 0", "pytest 2", "NCCL_ALGO Tree", "`--lr 2`")
    )


def test_no_secret_is_stored(monkeypatch):
    secret = "s3cr3t-" + "x" * 20
    for name in ("HF_TOKEN", "NCCL_API_KEY", "TORCH_PASSWORD", "OTHER"):
        monkeypatch.setenv(name, f"{name}{secret}")
    hidden = ["--hub_token", secret, f"--api-key={secret}", f"wandb.apiKey={secret}", f"s3://me:{secret}@bucket/x"]
    hidden += [f'{{"password": "{secret}"}}', f"hf_{secret}", f"--note=HF_TOKEN{secret}"]
    kept = ["train.py", "--max_tokens", "5", "--tokenizer=gpt2", "--use_auth_token", "--keys", "a"]
    monkeypatch.setattr("sys.argv", [*kept, *hidden])
    with recording("run") as run, ed.watch(model := mlp()):
        train(model, torch.optim.SGD(model.parameters(), 0.1), 1)
    assert [path.name for path in run.iterdir() if b"s3cr3t" in path.read_bytes()] == []
    assert launch.command()[: len(kept)] == kept


def test_the_json_says_which_checks_were_skipped_and_why():
    checks = cli("check", record("run", lambda rank: ed.easy_dump(torch.ones(2) * rank, "x"), 2), "--json").json[
        "checks"
    ]
    status = {check["code"]: (check["status"], check["reason"]) for check in checks}
    assert status["replica-mismatch"] == ("failed", None) and status["non-finite"] == ("passed", None)
    assert status["hang"] == ("skipped", "no collective was logged")
    assert status["duplicate-batch"] == ("skipped", "nothing that it looks at was recorded")
