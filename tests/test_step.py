"""The parts of a training step beside the modules' calls: local gradients, moments, masters, the loss, results."""

import gc
import weakref

import numpy as np
import pytest
import torch
from recording import mlp, needs_torch, numbers, record, recording, train, where
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import easy_debug as ed
from easy_debug.schema.events import OptimizerFacts
from easy_debug.tensors import fingerprint, samples

pytestmark = pytest.mark.usefixtures("each_device")

NEW_PHASES = ("local_grad", "optimizer_state", "loss", "result")
LABELS = torch.arange(6) % 4


def job(rank=0, steps=3, labels=LABELS, between=lambda step, model, optimizer: None, **options):
    """Two micro-batches a step, clipped."""
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    with ed.watch(model, optimizer, **options):
        for step in range(steps):
            for micro in range(2):
                nn.functional.cross_entropy(model(numbers(6, 8, seed=2 * step + micro)), labels).backward()
            between(step, model, optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return model, optimizer


def leaf_of(view, path=""):
    return next(leaf for leaf in view.stored.leaves if leaf.path == path)


def test_a_new_phase_is_listed_only_when_it_is_named():
    run = ed.open_run(record("run", job))
    listed = run.records()
    assert {found.phase for found in listed}.isdisjoint(NEW_PHASES) and len(listed) == len(list(listed))
    assert listed[-1].line == list(listed)[-1].line and run.records("loss") == []
    assert all(run.records(phase=phase) for phase in NEW_PHASES)


def test_local_gradients_are_the_terms_of_the_gradient_before_clipping():
    sums = {}
    with recording("run") as run:
        job(between=lambda step, model, _: sums.update({step: model[0].weight.grad.clone()}))
    terms = ed.open_run(run).records("0.weight", 1, phase="local_grad")
    assert [(term.line.get("micro", 0), term.line["level"]) for term in terms] == [
        (0, "fingerprint"),
        (1, "fingerprint"),
    ]
    decoded = [samples.decode(leaf_of(term)) for term in terms]
    np.testing.assert_allclose(decoded[0][1] + decoded[1][1], sums[1].flatten()[decoded[0][0]], atol=1e-7)
    with recording("sum") as other:
        ed.easy_dump(sums[1], "sum", level="fingerprint")
    total = fingerprint.decode_sketch(leaf_of(ed.open_run(other).records()[0]))
    np.testing.assert_allclose(sum(fingerprint.decode_sketch(leaf_of(term)) for term in terms), total, atol=1e-5)


def test_moments_are_fingerprints_unless_their_phase_is_named():
    held = {}

    def keep(step, model, optimizer):
        held[step] = optimizer.state.get(model[2].bias, {}).get("exp_avg", torch.zeros(1)).clone()

    default = ed.open_run(record("default", lambda rank: job(between=keep)))
    (found,) = default.records("2.bias", 2, phase="optimizer_state")
    assert found.line["level"] == "fingerprint" and leaf_of(found, "step").value == "2.0"
    assert samples.decode(leaf_of(found, "exp_avg"))[1].tolist() == held[2].tolist()
    named = ed.open_run(record("named", lambda rank: job(phases="optimizer_state")))
    assert named.records("2.bias", 2, phase="optimizer_state")[0].load()["exp_avg"].equal(held[2])


def test_lost_moments_are_named_at_their_step():
    lost = record(
        "lost", lambda rank: job(between=lambda step, _, optimizer: step == 1 and optimizer.state.clear())
    )
    first = ed.compare_runs(lost, record("kept", job)).first
    assert (first.phase, first.kind, first.step) == ("optimizer_state", "missing", 1)

    def halve(step, model, optimizer):
        if step == 2:
            optimizer.state[model[2].weight]["exp_avg_sq"].mul_(0.5)

    report = ed.compare_runs(record("halved", lambda rank: job(between=halve)), "logs/kept")
    assert (report.first.phase, *where(report)[1:4]) == ("optimizer_state", "2.weight", "exp_avg_sq", 2)


def test_the_loss_and_its_targets_are_recorded_and_other_targets_are_named():
    needs_torch("2.8")
    run = ed.open_run(record("run", job))
    assert run.records("target", 0, phase="loss")[0].load().equal(LABELS)
    expected = nn.functional.cross_entropy(mlp()(numbers(6, 8, seed=1)), LABELS)
    assert run.records("loss", 0, phase="loss")[1].load().equal(expected)
    first = ed.compare_runs(record("other", lambda rank: job(labels=LABELS.roll(1))), run).first
    assert (first.phase, first.name, first.cause, first.step) == ("loss", "target", "loss", 0)


def test_a_target_behind_the_jobs_own_hooks_is_left_alone():
    unpacked, model = [], mlp()
    with recording("run") as run, ed.watch(model):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: unpacked.append(x) or x):
            loss = nn.functional.cross_entropy(model(numbers(6, 8)), LABELS)
        loss.backward()
    assert sum(each is LABELS for each in unpacked) == 1
    assert [found.name for found in ed.open_run(run).records(phase="loss")] == ["loss"]


def test_a_loss_whose_terms_cancel_is_no_false_alarm():
    def cancelling(order):
        model = mlp()
        with ed.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1)):
            scores, advantages = model(numbers(6, 8)).sum(1), numbers(6, seed=1)
            ((scores - scores.detach()).exp() * (advantages - advantages.mean()))[order].mean().backward()
            optimizer.step()

    runs = [
        record(name, lambda rank, o=order: cancelling(o))
        for name, order in (("a", [0, 1, 2, 3, 4, 5]), ("b", [4, 2, 5, 0, 3, 1]))
    ]
    a, b = (ed.open_run(run).records(phase="loss")[0].load() for run in runs)
    assert a != b and ed.compare_runs(*runs).verdict == "close"


def test_the_weights_after_the_last_update_are_a_result_and_a_wrong_last_update_is_named():
    with recording("run") as run:
        model, _ = job()
    (found,) = ed.open_run(run).records("2.bias", phase="result")
    assert found.step == 2 and found.load().equal(model[2].bias)

    def spoil(step, model, optimizer):
        if step == 2:
            optimizer.register_step_post_hook(lambda *_: model[2].bias.data.mul_(1.5) is None or None)

    first = ed.compare_runs(record("spoilt", lambda rank: job(between=spoil)), run).first
    assert (first.phase, first.name, first.step) == ("result", "2.bias", 2)
    assert ed.compare_runs(record("shorter", lambda rank: job(steps=2)), run, steps="0-1").verdict == "identical"


@pytest.mark.parametrize("in_cycle", [False, True])
def test_a_model_that_is_dropped_leaves_its_last_weights_and_nothing_else(in_cycle):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.itself = [model] if in_cycle else None
    with recording("run", strict=1) as run:
        ed.watch(model, optimizer)
        train(model, optimizer)
        last, memory = model[2].bias.detach().clone(), weakref.ref(model[2].bias.untyped_storage())
        del model, optimizer
        for _ in range(2 * in_cycle):
            gc.collect()
        assert memory() is None
    assert ed.open_run(run).records("2.bias", phase="result")[0].load().equal(last)


def test_weights_that_one_rank_loads_after_training_are_no_fault():
    def loading(rank):
        model = mlp()
        with ed.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1)):
            train(model, optimizer)
            if rank == 0:
                model[0].weight.data.copy_(mlp()[0].weight)

    assert ed.check(record("run", loading, 2)).verdict == "identical"


def mixed_precision(keep, stale=False):
    """`keep` returns what the optimizer holds, and a view of it for each parameter."""
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8)).bfloat16()
    groups, views = keep([parameter.detach().float() * (2 if stale else 1) for parameter in model.parameters()])
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], 1e-2)
    with recording("run", strict=1) as run, ed.watch(model, optimizer, phases=["grad", "optimizer_state"]):
        model(numbers(6, 8).bfloat16())[:, 0].sum().backward()
        for held in (held for group in groups for held in group):
            held.grad = torch.zeros_like(held)
        for parameter, view in zip(model.parameters(), views):
            view(lambda held: held.grad).copy_(parameter.grad)
        expected = {
            name: (view(lambda held: held).clone(), parameter.grad.float())
            for (name, parameter), view in zip(model.named_parameters(), views)
        }
        model.zero_grad()
        optimizer.step()
    return ed.open_run(run), expected


def one_each(masters):
    return [masters], [lambda pick, master=master: pick(master) for master in masters]


def in_groups(masters):
    groups = [[master for master in masters if master.dim() == dims] for dims in (1, 2)]
    return groups, one_each(masters)[1]


def flat(masters):
    whole, sizes = torch.cat([master.flatten() for master in masters]), [master.numel() for master in masters]
    return [[whole]], [
        lambda pick, n=n: pick(whole).split(sizes)[n].view_as(masters[n]) for n in range(len(masters))
    ]


@pytest.mark.parametrize(
    ("keep", "stale"), [(one_each, False), (one_each, True), (in_groups, False), (flat, False), (flat, True)]
)
def test_master_weights_pair_with_their_parameters(keep, stale):
    run, expected = mixed_precision(keep, stale)
    for name, (master, gradient) in expected.items():
        assert run.records(name, phase="optimizer_state")[0].load().equal(master), name
        assert run.records(name, phase="grad")[0].load().equal(gradient), name
    assert ed.check(run).warnings == []


def test_the_run_says_who_trains_and_in_which_mode():
    model = mlp()
    model[0].bias.requires_grad_(False)
    model[1].eval()
    optimizers = [
        torch.optim.SGD([model[0].weight], 0.1, 0.9, nesterov=True),
        torch.optim.Adam(model[2].parameters()),
    ]
    with recording("run") as folder, ed.watch(model, optimizers):
        model(numbers(6, 8)).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    run = ed.open_run(folder)
    assert [found.name for found in run.records(phase="param") if found.line.get("frozen")] == ["0.bias"]
    assert [found.name for found in run.records(phase="output") if found.line.get("eval_mode")] == ["1"]
    sgd, adam = run.indexes[0].events(OptimizerFacts)
    assert (sgd.type, sgd.groups, sgd.flags[0]["nesterov"]) == ("SGD", [["0.weight"]], True)
    assert (adam.type, adam.groups, adam.number) == ("Adam", [["2.weight", "2.bias"]], sgd.number + 1)


def test_a_step_on_zeros_without_a_pass_is_no_step():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    with recording("run") as run, ed.watch(model, optimizer):
        get_state_dict(model, optimizer)
        assert optimizer.state
        train(model, optimizer)
    assert ed.open_run(run).steps == [0, 1] and len(ed.open_run(run).records("0.bias", phase="grad")) == 2


def test_a_model_that_a_step_does_not_call_has_its_weights_recorded():
    def with_average(rank, rate):
        model, average = mlp(), mlp().requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with ed.watch(model, optimizer), ed.watch({"average": average}):
            for _ in range(2):
                train(model, optimizer, 1)
                average[0].bias.lerp_(model[0].bias.detach(), rate)

    stale, good = (record(str(rate), lambda rank, rate=rate: with_average(rank, rate)) for rate in (0.0, 0.5))
    assert where(ed.compare_runs(stale, good))[:4] == ("value", "average.0.bias", "", 1)


def test_a_gradient_that_is_wrong_before_clipping_is_named_and_not_those_that_clipping_scaled():
    def double(step, model, optimizer):
        model[2].bias.grad[:2] *= 2

    for level in ("tensor", "fingerprint"):
        faulty = record(f"faulty-{level}", lambda rank: job(between=double), level=level)
        first = ed.compare_runs(faulty, record(f"good-{level}", job, level=level)).first
        assert (first.phase, first.name, first.step) == (
            "grad",
            "2.bias",
            0,
        ) and "3 other gradients" in first.message
        ranks = record(f"ranks-{level}", lambda rank: job(between=double) if rank == 2 else job(), 3, level=level)
        assert where(ed.check(ranks)) == ("replica", "2.bias", "", 0, [2])


def test_without_an_optimizer_a_wrong_local_gradient_is_named():
    def backward(factor):
        model = mlp()
        model[0].weight.register_hook(lambda gradient: gradient * factor)
        with ed.watch(model):
            model(numbers(6, 8)).sum().backward()

    good, again, faulty = (
        record(name, lambda rank, factor=factor: backward(factor))
        for name, factor in (("a", 1), ("b", 1), ("c", 2))
    )
    assert ed.compare_runs(again, good, exact=True).verdict == "identical"
    assert (ed.compare_runs(faulty, good).first.phase, ed.compare_runs(faulty, good).first.name) == (
        "local_grad",
        "0.weight",
    )


def test_a_phase_that_one_run_did_not_ask_for_is_not_compared():
    older = ["param", "buffer", "rng", "input", "output", "grad_output", "grad", "optimizer"]
    report = ed.compare_runs(record("all", job), record("older", lambda rank: job(phases=older)))
    assert report.ok and "not compared: loss, optimizer_state, result (one run did not record this phase)" in str(
        report
    )


def test_a_change_that_keeps_the_norm_and_the_version_is_seen_by_fingerprints():
    def wide(negate):
        model = nn.Sequential(nn.Linear(200, 200), nn.Identity())
        if negate == "activation":
            model[1].register_forward_pre_hook(lambda _, args: args[0].data.neg_() is None or None)
        with ed.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), level="fingerprint"):
            model(numbers(200, 200)).square().sum().backward()
            if negate == "gradient":
                model[0].weight.grad.data.neg_()
            optimizer.step()

    runs = {how: record(how, lambda rank, how=how: wide(how)) for how in ("none", "activation", "gradient")}
    assert [ed.compare_runs(runs[how], runs["none"]).first.phase for how in ("activation", "gradient")] == [
        "input",
        "grad",
    ]


def test_a_replaced_layer_and_what_hangs_on_its_weight_are_freed():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model[2].weight.main_grad = torch.zeros(4, 16)
    with recording("run"), ed.watch(model, optimizer):
        train(model, optimizer)
        memory = [weakref.ref(tensor.untyped_storage()) for tensor in (model[2].weight, model[2].weight.main_grad)]
        del optimizer
        model[2] = nn.Linear(16, 2)
        assert [each() for each in memory] == [None, None]


def test_a_vector_that_is_trained_beside_the_model_is_no_master():
    model, steering = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), torch.zeros(8, requires_grad=True)
    with recording("run") as run, ed.watch(model, optimizer := torch.optim.Adam([steering])):
        model(numbers(2, 8) + steering)[:, 0].sum().backward()
        optimizer.step()
    assert ed.open_run(run).records("optimizer.outside.0", phase="grad")[0].load().equal(steering.grad)


def test_an_optimizer_that_needs_no_gradients_counts_steps_and_one_without_any_pass_does_not():
    model = mlp().eval()
    with recording("run") as run, ed.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1)):
        optimizer.step()
        for _ in range(3):
            with torch.no_grad():
                model(numbers(2, 8))
            optimizer.step()
    assert [found.step for found in ed.open_run(run).records("", phase="output")] == [0, 1, 2]


def test_what_autograd_only_returns_is_no_term_of_the_gradient():
    model = mlp()
    with recording("run") as run, ed.watch(model):
        loss = model(numbers(2, 8)).sum()
        torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
        loss.backward()
    assert len(ed.open_run(run).records("0.bias", phase="local_grad")) == 1


def test_a_weight_that_changes_before_a_validation_is_named_and_not_the_validations_output():
    def validating(factor):
        model = mlp()
        with ed.watch(model, optimizer := torch.optim.SGD(model.parameters(), 0.1)):
            train(model, optimizer, 1)
            model[2].weight.data.mul_(factor)
            with torch.no_grad():
                model.eval()(numbers(2, 8))
            train(model.train(), optimizer, 1)

    first = ed.compare_runs(
        record("faulty", lambda rank: validating(1.1)), record("good", lambda rank: validating(1))
    ).first
    assert (first.phase, first.name, first.step) == ("param", "2.weight", 1)


def test_moments_that_one_rank_loses_are_named_at_that_step():
    def forgetful(rank, loser=1):
        job(
            between=lambda step, _, optimizer: (step, rank) == (1, loser) and optimizer.state.clear(),
            layouts={".": "replicated"},
            phases="param,grad,optimizer_state",
        )

    faulty, twin, single = (
        record("faulty", forgetful, 2),
        record("twin", lambda rank: forgetful(0), 2),
        record("single", forgetful),
    )
    for report in (ed.check(faulty), ed.compare_runs(faulty, twin), ed.compare_runs(faulty, single)):
        assert (report.first.phase, report.first.step, report.first.ranks) == ("optimizer_state", 1, [1]), report
    assert ed.check(twin).ok and ed.compare_runs(twin, single).ok


def test_ranks_that_share_out_the_parameters_among_their_optimizers_lose_no_moments():
    def sharing(rank, is_shared):
        model = mlp()
        held = model[2 * rank].parameters() if is_shared else model.parameters()
        with ed.watch(model, optimizer := torch.optim.Adam(held, lr=0), phases="optimizer_state"):
            for _ in range(2):
                model.zero_grad()
                train(model, optimizer, 1)

    shared, whole = (record(str(how), lambda rank, how=how: sharing(rank, how), 2) for how in (True, False))
    assert ed.compare_runs(shared, whole).verdict == "identical"
