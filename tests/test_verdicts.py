"""Faults that hide below a tolerance, each beside a correct twin, in real training loops."""

import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recording import cli, needs_torch, numbers, record
from torch import nn
from torch.nn import functional

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.easy_compare import compare_values

pytestmark = pytest.mark.usefixtures("no_earlier_models")


class Attention(nn.Module):
    """The gradient of its keys' bias is all rounding, and its ReLU is no module."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(50, 32), nn.LayerNorm(32), nn.Linear(32, 50)
        self.q, self.k, self.v, self.up = (nn.Linear(32, 32) for _ in range(4))

    def forward(self, tokens):
        x = self.norm(self.embed(tokens))
        x = x + functional.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x), is_causal=True)
        return self.head(x + functional.relu(self.up(x)))


OPTIMIZERS = {
    "AdamW": lambda parameters: torch.optim.AdamW(parameters, 1e-3),
    "amsgrad": lambda parameters: torch.optim.Adam(parameters, 1e-3, weight_decay=0.1, amsgrad=True),
    "nesterov": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, nesterov=True),
    "RMSprop": lambda parameters: torch.optim.RMSprop(parameters, 1e-3),
    "NAdam": lambda parameters: torch.optim.NAdam(parameters, 1e-3),
}


def trained(name, precision="float32", optimizer="AdamW", parts=1, fault=None, dump=None, clip=None, **settings):
    """`fault` is given a parameter and its value before the update of step 1, and `clip` the model before each.

    With `dump`, nothing is watched.
    """

    def script(rank):
        model = Attention().to(torch.bfloat16 if precision == "bfloat16" else torch.float32)
        stepper = OPTIMIZERS[optimizer](model.parameters())
        watcher = None if dump else ed.watch(model, stepper)
        for step in range(3):
            for part in torch.randint(50, (8, 17), generator=torch.Generator().manual_seed(step)).chunk(parts):
                with torch.autocast("cpu", torch.bfloat16, enabled=precision == "autocast"):
                    logits = model(part[:, :-1])
                loss = functional.cross_entropy(logits.float().flatten(0, 1), part[:, 1:].flatten())
                (loss / parts).backward()
            if dump:
                easy_dump(dump(model), "x", step)
            if clip:
                clip(model)
            before = {key: value.clone() for key, value in model.state_dict().items()}
            stepper.step()
            stepper.zero_grad()
            if fault and step == 1:
                fault[1](model.get_parameter(fault[0]).data, before[fault[0]])
        if watcher:
            watcher.close()

    return record(name, script, **settings)


def skip(now, before):
    now.copy_(before)


def halve(now, before):
    now.lerp_(before, 0.5)


def place(report):
    assert report.first is not None, str(report)
    return report.first.phase, report.first.name, report.first.step


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(("precision", "level"), [("float32", "fingerprint"), ("bfloat16", "tensor")])
def test_a_skipped_update_is_found_whatever_the_optimizer(optimizer, precision, level):
    baseline = trained("baseline", optimizer=optimizer, level=level)
    ed.compare_runs(trained("twin", precision, optimizer, 2, level=level), baseline).assert_ok()
    faulty = trained("faulty", precision, optimizer, 2, ("head.weight", skip), level=level)
    assert place(ed.compare_runs(faulty, baseline)) == ("param", "head.weight", 2)


@pytest.mark.parametrize(
    ("precision", "fault", "said"),
    [
        ("float32", ("v.bias", skip), "the source's does not: it made 0% of that move"),
        ("float32", ("up.weight", lambda now, _: now.mul_(0.999)), "the source is scaled: 0.999"),
        ("bfloat16", ("embed.weight", lambda now, _: now.mul_(1.02)), "the source is scaled: 1.02"),
        ("bfloat16", ("q.weight", halve), "the source's does not: it made"),
        ("autocast", ("q.weight", lambda now, _: now.copy_(now.bfloat16())), "the source's does not"),
    ],
)
def test_an_update_is_held_to_its_own_gradient_and_moments(precision, fault, said):
    faulty, baseline = trained("faulty", precision, parts=2, fault=fault), trained("baseline", precision)
    report = ed.compare_runs(faulty, baseline)
    assert place(report) == ("param", fault[0], 2) and said in report.first.message
    assert "the baseline's does not" in ed.compare_runs(baseline, faulty).first.message


CLIPPINGS = {
    "none": lambda model: None,
    "by the global norm": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.1),
    "by layer": lambda model: [nn.utils.clip_grad_norm_(layer.parameters(), 0.1) for layer in model.children()],
    "by parameter": lambda model: [nn.utils.clip_grad_norm_(each, 0.15) for each in model.parameters()],
    "by a small norm": lambda model: [nn.utils.clip_grad_norm_(each, 0.0066) for each in model.parameters()],
    "by value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.001),
    "by a value below most elements": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.0001),
}


@pytest.mark.parametrize("level", ["tensor", "fingerprint"])
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
@pytest.mark.parametrize("clipping", ["none", "by the global norm"])
def test_a_gradient_is_held_to_the_sum_of_its_own_terms(precision, level, clipping):
    def scale_one(model):
        CLIPPINGS[clipping](model)
        model.norm.weight.grad.mul_(1.02)

    baseline = trained("baseline", precision, clip=CLIPPINGS[clipping], level=level)
    faulty = trained("faulty", precision, parts=2, clip=scale_one, level=level)
    report = ed.compare_runs(faulty, baseline)
    assert place(report) == ("grad", "norm.weight", 0)
    assert "after the backward pass, the source scaled it by 1.02" in report.first.message
    assert "the baseline scaled it by 1.02" in ed.compare_runs(baseline, faulty).first.message


@pytest.mark.parametrize("clipping", CLIPPINGS)
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_clipping_on_both_sides_is_no_wrong_scale(precision, clipping):
    twin = trained("twin", precision, parts=2, clip=CLIPPINGS[clipping])
    for other in (precision, "float32"):
        ed.compare_runs(twin, trained(other, other, clip=CLIPPINGS[clipping])).assert_ok()


@pytest.mark.parametrize("clipping", ["by a small norm", "by value"])
def test_a_wrong_scale_is_found_behind_clipping(clipping):
    def scale_one(model):
        CLIPPINGS[clipping](model)
        model.head.weight.grad.mul_(1.03)

    faulty = trained("faulty", "bfloat16", parts=2, clip=scale_one)
    report = ed.compare_runs(faulty, trained("baseline", "bfloat16", clip=CLIPPINGS[clipping]))
    assert place(report) == ("grad", "head.weight", 0)


def gradients(copy):
    return lambda model: {str(number): copy(each.grad) for number, each in enumerate(model.parameters())}


@pytest.mark.parametrize("precision", ["float32", "autocast"])
@pytest.mark.parametrize("copy", [lambda grad: grad, torch.clone, lambda grad: grad.double().numpy().astype("f")])
def test_a_dumped_gradient_is_known_by_its_values_and_not_by_its_name(precision, copy):
    needs_torch("2.6" if precision == "autocast" else "2.4")
    baseline = trained("baseline", dump=gradients(copy))
    assert {leaf["role"] for leaf in ed.open_run(baseline).records()[0].leaves} == {"gradient"}
    ed.compare_runs(trained("twin", precision, parts=2, dump=gradients(copy)), baseline).assert_ok()
    faulty = trained("faulty", precision, parts=2, dump=gradients(lambda grad: copy(grad.mul_(1.03))))
    assert ed.compare_runs(faulty, baseline).verdict == "different"


def test_dumped_weights_are_judged_by_their_updates():
    def weights(model):
        return list(model.state_dict().values())

    baseline = trained("baseline", dump=weights)
    ed.compare_runs(trained("twin", parts=2, dump=weights), baseline).assert_ok()
    first = ed.compare_runs(trained("faulty", parts=2, dump=weights, fault=("v.bias", skip)), baseline).first
    assert first.step == 2 and "moved it 0 times as far" in first.message


def test_a_role_says_what_a_value_does_not_tell():
    def run(name, error, **role):
        value = numbers(64, 64) + error * numbers(64, 64, seed=1)
        return record(name, lambda rank: easy_dump(value, "grad", **role))

    first = ed.compare_runs(run("plain", 6e-5), run("baseline", 0)).first
    assert 'dump it with role="gradient"' in first.message
    assert ed.compare_runs(run("told", 6e-5, role="gradient"), "logs/baseline").ok
    assert not ed.compare_runs(run("faulty", 6e-4, role="gradient"), "logs/baseline").ok
    with pytest.raises(ed.EasyDebugError, match="unknown role 'grad'"):
        easy_dump(1.0, role="grad")


def test_a_dump_inherits_only_the_errors_of_its_own_graph():
    needs_torch("2.6")

    def run(name, dtype, error=0.0):
        def script(rank):
            left, right, x = nn.Linear(64, 64).to(dtype), nn.Linear(64, 64), numbers(32, 64)
            easy_dump(hidden := left(x.to(dtype)), "left")
            easy_dump(hidden.float().tanh(), "after left")
            easy_dump(right(x) + error * numbers(32, 64, seed=1), "right")

        return record(name, script)

    baseline = run("baseline", torch.float32)
    ed.compare_runs(run("twin", torch.bfloat16), baseline).assert_ok()
    assert ed.compare_runs(run("faulty", torch.bfloat16, 1e-3), baseline).first.name == "right"


def test_a_number_that_fits_bfloat16_is_rounded_only_in_a_job_that_computes_in_it():
    def run(name, dtype):
        def script(rank):
            loss = nn.Linear(64, 64).to(dtype)(numbers(8, 64, seed=3).to(dtype)).square().mean()
            easy_dump(loss.bfloat16().item() if name == "rounded" else loss.item(), "loss")

        return record(name, script)

    needs_torch("2.6")
    rounded, baseline = run("rounded", torch.float32), run("baseline", torch.float32)
    assert "values all fit bfloat16" in ed.compare_runs(rounded, baseline).first.message
    ed.compare_runs(run("half", torch.bfloat16), baseline).assert_ok()


def test_a_cause_is_given_only_if_all_that_the_module_got_was_compared():
    def run(name, factor):
        def script(rank):
            model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
            model[1].register_forward_hook(lambda *seen: seen[2] * factor)
            with ed.watch(model):
                model(numbers(4, 8))

        return record(name, script)

    runs = run("faulty", 2), run("baseline", 1)
    assert [ed.compare_runs(*runs, exclude=name).first.cause for name in ("0.bias", "1.bias")] == ["module", None]


# Masks and shards


def dumped(name, value, level, world=1, dim=0):
    return record(name, lambda rank: easy_dump(value.chunk(world, dim)[rank], "x"), world, level=level)


@pytest.mark.parametrize("mask", [-math.inf, math.nan, -1e4, torch.finfo(torch.bfloat16).min])
@pytest.mark.parametrize(("level", "world"), [("tensor", 1), ("fingerprint", 1), ("fingerprint", 2)])
@pytest.mark.parametrize("baseline_level", ["tensor", "fingerprint"])
def test_a_mask_is_judged_by_its_places_and_hides_nothing_between_them(mask, level, world, baseline_level):
    hidden = torch.ones(256, 256, dtype=torch.bool).triu(1)
    moved = hidden.clone()
    moved[3, 4], moved[200, 9] = False, True
    for number, scores in enumerate((torch.zeros(256, 256), numbers(256, 256))):
        baseline = dumped(f"baseline{number}", scores.masked_fill(hidden, mask).bfloat16(), baseline_level)

        def compare(name, scores, hidden, baseline=baseline, number=number):
            source = dumped(f"{name}{number}", scores.masked_fill(hidden, mask).bfloat16(), level, world)
            return ed.compare_runs(source, baseline).verdict

        assert compare("twin", scores * (1 + 1e-4), hidden) in ("identical", "close")
        assert compare("moved", scores, moved) == compare("shifted", scores + 0.5, hidden) == "different"


@pytest.mark.parametrize("fault", [torch.neg, lambda x: x.flip(0), lambda x: numbers(64, 64, seed=1) * x.std()])
def test_shards_of_the_last_dim_are_judged_by_their_rows_sums(fault):
    x = numbers(64, 64)
    baseline = dumped("whole", x, "fingerprint")
    assert ed.compare_runs(dumped("twin", x, "fingerprint", 2, 1), baseline).ok
    assert ed.compare_runs(dumped("faulty", fault(x), "fingerprint", 2, 1), baseline).verdict == "different"


def test_runs_of_nothing_but_empty_tensors_are_no_pass():
    run = record("run", lambda rank: easy_dump({"weight": torch.empty(0), "step": 1}, "x"), 2)
    for report in (ed.compare_runs(run, run), ed.check(run)):
        assert report.exit_status == 2 and "every tensor is empty" in str(report)


# Checkpoints

W = numbers(64, 64)


def nudged(tensor, ulps):
    tensor = tensor.clone()
    tensor.view(torch.int16).view(-1)[int(tensor.abs().argmin())] += ulps
    return tensor


@pytest.mark.parametrize(
    ("source", "baseline", "is_close"),
    [
        (W.bfloat16(), W, True),
        (W.half(), W.bfloat16(), True),
        ((W * 1e-6).half(), W * 1e-6, True),
        ((W * (1 + 1e-6)).bfloat16(), W.bfloat16(), True),
        (torch.full([64], 1.0039).bfloat16(), torch.full([64], 1.0039), True),
        ((W + 2e-3 * numbers(64, 64, seed=1)).bfloat16(), W.bfloat16(), False),
        ((W * 1.006).bfloat16(), W, False),
        (nudged((W.abs() + 0.5).bfloat16(), 3), (W.abs() + 0.5).bfloat16(), False),
    ],
)
def test_a_checkpoints_tensor_may_differ_by_one_rounding(source, baseline, is_close):
    is_equal, said = compare_values({"w": source}, {"w": baseline})
    assert is_equal == is_close, said


def test_outputs_of_one_batch_may_inherit_errors_and_weights_may_not():
    def trees(shape):
        values = [numbers(*shape, seed=depth) for depth in range(3)]
        noisy = [value + 2e-5 * 2**depth * numbers(*shape, seed=9) for depth, value in enumerate(values)]
        return dict(enumerate(noisy)), dict(enumerate(values))

    is_equal, said = compare_values(*trees((2, 32, 64)))
    assert is_equal and "outputs of one batch" in said and not compare_values(*trees((64, 64)))[0]


WORDS = ["weight", "bias", "grad", "upgrade", "ReLU", "exp_avg", "master", "step", "loss", "mask", "lr", "x"]
NAMES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=3).map(".".join)
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
# Relative errors around each dtype's limits, as a scale or as noise.
ERRORS = st.tuples(st.sampled_from([0, 1e-6, 2e-5, 5e-5, 2e-4, 2e-3, 6e-3, 2e-2, 1]), st.booleans())
TENSORS = st.lists(
    st.tuples(st.sampled_from([(48, 48), (48,), (48, 4, 3), ()]), st.sampled_from([1, 1e-3]), DTYPES, ERRORS),
    min_size=1,
    max_size=5,
)


def sides(tensors):
    pairs = []
    for seed, (shape, size, dtype, (error, is_scale)) in enumerate(tensors):
        value = size * numbers(shape, seed=seed)
        change = value if is_scale else size * numbers(shape, seed=seed + 99)
        pairs.append(((value + error * change).to(dtype), value.to(dtype)))
    return pairs


def distinct_names(data, count):
    return data.draw(st.lists(NAMES, min_size=count, max_size=count, unique=True))


@given(TENSORS, st.data())
def test_renaming_or_shuffling_a_checkpoints_keys_changes_no_verdict(tensors, data):
    pairs = [(W[0], W[0]), *sides(tensors)]

    def verdict(names, pairs):
        trees = ({name: pair[side] for name, pair in zip(names, pairs)} for side in (0, 1))
        return compare_values(*trees)[1].split()[0]

    plain = verdict([f"t{number}" for number in range(len(pairs))], pairs)
    assert verdict(distinct_names(data, len(pairs)), data.draw(st.permutations(pairs))) == plain


@given(TENSORS, st.data())
def test_renaming_every_dump_changes_no_verdict(tensors, data):
    pairs = sides(tensors)

    def verdict(names):
        def run(side):
            return lambda rank: [
                easy_dump(pair[side if step else 1], name, step)
                for step in (0, 1)
                for name, pair in zip(names, pairs)
            ]

        shutil.rmtree("logs", ignore_errors=True)
        return ed.compare_runs(record("source", run(0)), record("baseline", run(1))).verdict

    assert verdict(distinct_names(data, len(pairs))) == verdict([f"t{number}" for number in range(len(pairs))])


@given(st.data(), st.sampled_from([1e-5, 1e-4, 1e-2]), st.integers(0, 2))
def test_renaming_every_module_and_its_class_changes_no_verdict(data, error, faulty):
    def verdict(names):
        def run(error):
            def script(rank):
                model = nn.Sequential()
                for number, name in enumerate(names):
                    model.add_module(f"{name}{number}", layer := type(name, (nn.Linear,), {})(32, 32))
                    noise = error * (number == faulty) * numbers(32, 32, seed=1)
                    layer.weight.register_hook(lambda grad, noise=noise: grad + noise * grad.std())
                with ed.watch(model, optimizer := torch.optim.AdamW(model.parameters())):
                    model(numbers(8, 32)).square().mean().backward()
                    optimizer.step()

            return script

        shutil.rmtree("logs", ignore_errors=True)
        return ed.compare_runs(record("source", run(error)), record("baseline", run(0))).verdict

    assert verdict(data.draw(st.lists(st.sampled_from(WORDS), min_size=3, max_size=3))) == verdict(list("abc"))


def test_a_saved_dump_of_a_computed_value_is_no_checkpoint():
    x, w = numbers(32, 64), numbers(64, 64, seed=1)
    torch.save(x.bfloat16() @ w.bfloat16(), "half.pt")
    np.save("full.npy", (x @ w).numpy())
    assert cli("compare", "half.pt", "full.npy").status == 0


# What looking for a dump's facts must not do


def test_a_dump_leaves_the_jobs_parameters_free_to_be_swapped():
    model, other = nn.Linear(3, 3), nn.Linear(3, 3)
    run = record("run", lambda rank: easy_dump(model.weight.detach().clone(), "x"))
    torch.utils.swap_tensors(model.weight, other.weight)
    assert ed.open_run(run).records()[0].leaves[0]["role"] == "weight"


def test_odd_tensors_elsewhere_in_the_job_lose_no_dump():
    model, lazy = nn.Linear(4, 4), nn.LazyLinear(4)
    stale = model.weight.chunk(2)
    with torch.no_grad():
        model.weight.mul_(2)
    run = record("run", lambda rank: easy_dump([model.weight.data.clone(), 1e308], "x"), strict=1)
    assert ed.open_run(run).records()[0].leaves[0]["role"] == "weight" and stale and lazy


def test_a_float64_norm_that_overflows_hides_nothing():
    huge = np.full(8, 1e308)
    assert not compare_values(huge / 2, huge)[0] and compare_values(huge * (1 - 1e-15), huge)[0]


def test_stacked_experts_are_no_outputs_of_one_batch():
    def trees(order):
        shapes = {"router": (8, 64), "up": (8, 96, 64), "gate": (8, 96, 64), "down": (8, 64, 96)}
        baseline = {name: numbers(*shapes[name]) for name in order}
        errors = {"router": 0, "up": 2e-5, "gate": 6e-5, "down": 15e-5}
        return {name: x + errors[name] * numbers(*x.shape, seed=1) for name, x in baseline.items()}, baseline

    assert not compare_values(*trees(["router", "up", "gate", "down"]))[0]


def test_a_comparison_that_starts_late_in_half_precision_blames_no_drift_and_still_finds_a_fault():
    baseline = trained("baseline", "autocast")
    late = ed.compare_runs(trained("twin", "autocast", parts=2), baseline, steps="1-")
    assert late.verdict == "inconclusive" and "differs when it is first compared" in late.warnings[0]
    faulty = trained("faulty", "autocast", parts=2, fault=("head.weight", skip))
    assert place(ed.compare_runs(faulty, baseline, steps="1-")) == ("param", "head.weight", 2)


def test_leaving_out_the_activations_leaves_their_kinks_in():
    report = ed.compare_runs(trained("twin", "autocast", parts=2), trained("baseline"), include="weight|bias")
    assert report.ok, report


def test_the_source_cannot_be_its_own_noise():
    ran = cli("compare", source := dumped("a", W * 2, "tensor"), dumped("b", W, "tensor"), "--noise", source)
    assert ran.status == 2 and "is the source itself" in ran.err
