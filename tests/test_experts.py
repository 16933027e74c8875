"""Mixtures of experts in one process. tests/multirank/test_alignment.py spreads them over ranks."""

import pytest
import torch
from texts import WIDTH, Model, dense, labelled, named, packed, padded, some_texts, trained
from torch import nn

import easy_debug as ed
from easy_debug.analysis.judging.budget import Allowance

TEXTS, EXPERTS = some_texts(30, 21, 26, 17), 4


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.change = nn.Linear(WIDTH, EXPERTS), lambda scores: scores

    def forward(self, x):
        scores = self.gate(x).float().softmax(-1)
        chosen = self.change(scores).topk(2).indices
        return scores.gather(1, chosen), chosen


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 4)

    def forward(self, rows, counts):
        return torch.cat([part @ weight for part, weight in zip(rows.split(counts.tolist()), self.weight)])


class Mixture(nn.Module):
    def __init__(self, is_list=True, unsorts=True):
        super().__init__()
        self.router, self.unsorts = Router(), unsorts
        self.experts = nn.ModuleList(dense() for _ in range(EXPERTS)) if is_list else Stacked()

    def forward(self, x):
        flat = x.flatten(0, 1)
        weights, chosen = self.router(flat)
        order, counts = chosen.flatten().argsort(stable=True), chosen.flatten().bincount(minlength=EXPERTS)
        rows = flat[order // 2]
        if isinstance(self.experts, Stacked):
            rows = self.experts(rows, counts)
        else:
            rows = torch.cat([expert(part) for expert, part in zip(self.experts, rows.split(counts.tolist()))])
        rows = rows[order.argsort()] if self.unsorts else rows
        return (rows.view(-1, 2, WIDTH) * weights[..., None].to(x.dtype)).sum(1).view_as(x)


def against_padded(name, model, baseline):
    return ed.compare_runs(
        trained(name, [labelled(packed(TEXTS[2:])), labelled(packed(TEXTS[:2]))], model), baseline
    )


@pytest.mark.parametrize("is_list", [True, False])
def test_routed_rows_may_come_in_any_order_but_must_go_back_to_their_tokens(is_list):
    def model(**how):
        return Model(lambda: Mixture(is_list, **how))

    baseline = trained("baseline", [labelled(padded(TEXTS))], model())
    report = against_padded("packed", model(), baseline)
    assert report.ok and not any("other experts" in text for text in report.warnings)
    assert named(against_padded("mixed up", model(unsorts=False), baseline)) == ("output", "blocks.0.mlp", "")
    faulty = model()
    experts = faulty.blocks[1].mlp.experts
    (experts[2][0] if is_list else experts).register_forward_hook(lambda module, args, output: output * 1.01)
    assert named(against_padded("scaled", faulty, baseline))[1] == (
        "blocks.1.mlp.experts.2.0" if is_list else "blocks.1.mlp"
    )


def tied(text, tips):
    """Return a model whose first router ties its second and third expert for some ids, and breaks that tie."""
    model, seen = Model(Mixture), {}
    model.embed.register_forward_pre_hook(lambda module, args: seen.update(ids=args[0].flatten()))

    def tie(module, args, scores):
        even = torch.tensor([2.0, 1.0, 1.0 + tips * 3e-7, 0.0]) + scores - scores.detach()
        return torch.where(torch.isin(seen["ids"], torch.tensor(text))[:, None], even, scores)

    model.blocks[0].mlp.router.gate.register_forward_hook(tie)
    return model


def test_a_token_at_a_near_tie_may_go_elsewhere_and_is_counted(monkeypatch):
    ids = TEXTS[0][3:4]
    baseline = trained("baseline", [labelled(padded(TEXTS))], tied(ids, 1))
    report = against_padded("tipped", tied(ids, -1), baseline)
    tokens = sum(text.count(ids[0]) for text in TEXTS)
    assert report.verdict == "close" and any(text.startswith(f"{tokens} token") for text in report.warnings), str(
        report
    )
    faulty = tied(ids, -1)
    faulty.blocks[0].mlp.experts[0][2].register_forward_hook(lambda module, args, output: output * 1.01)
    assert named(against_padded("faulty", faulty, baseline))[1] == "blocks.0.mlp.experts.0.2"
    monkeypatch.setattr(Allowance.REROUTED, "ceiling", 0.0)
    assert not ed.compare_runs("logs/tipped", baseline).ok


def test_too_many_such_tokens_are_a_finding():
    ids = list(range(20))
    report = against_padded("tipped", tied(ids, -1), trained("baseline", [labelled(padded(TEXTS))], tied(ids, 1)))
    assert named(report)[1] == "blocks.0.mlp.router" and "more than rounding explains" in str(report)


def test_a_token_that_goes_elsewhere_without_a_tie_is_a_finding():
    faulty = Model(Mixture)
    faulty.blocks[1].mlp.router.change = lambda scores: torch.cat([-scores[:1], scores[1:]])
    report = against_padded("faulty", faulty, trained("baseline", [labelled(padded(TEXTS))], Model(Mixture)))
    assert named(report)[1] == "blocks.1.mlp.router" and "though their scores were not tied" in str(report)


@pytest.mark.parametrize("is_list", [True, False])
def test_bfloat16_is_close_to_float32_though_tokens_go_elsewhere(is_list):
    texts = [labelled(padded(some_texts(*[60, 45] * 6)))]
    source, baseline = (
        trained(str(dtype), texts, Model(lambda: Mixture(is_list)).to(dtype))
        for dtype in (torch.bfloat16, torch.float32)
    )
    report = ed.compare_runs(source, baseline)
    assert report.ok and any("went to other experts" in text for text in report.warnings), str(report)


@pytest.mark.parametrize("seed", [2, 4])
def test_a_mixture_from_transformers_in_bfloat16(seed):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(
        vocab_size=200, num_hidden_layers=2, num_experts=16, num_experts_per_tok=4, initializer_range=0.1, **sizes
    )

    def run(dtype):
        torch.manual_seed(seed)
        model, ids = transformers.Qwen3MoeForCausalLM(config).bfloat16().to(dtype), torch.randint(200, (4, 48))
        return trained(str(dtype), [{"input_ids": ids, "labels": ids}], model)

    report = ed.compare_runs(run(torch.bfloat16), run(torch.float32))
    assert report.ok and any("went to other experts" in text for text in report.warnings), str(report)
