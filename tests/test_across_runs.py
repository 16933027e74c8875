import collections
import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recording import cli, mlp, numbers, record, train, where
from torch import nn

import easy_debug as ed
from easy_debug import easy_dump


def job(scale=1.0, skip=None, steps=range(3)):
    def run(rank):
        for step in steps:
            for name in ("zeta", "alpha"):
                if (step, name) != skip:
                    easy_dump(numbers(16, seed=step) * (scale if step and rank == 1 else 1), name, step)

    return run


def test_verdicts_and_exit_statuses():
    baseline = record("baseline", job(), 2)
    for scale, verdict, status in ((1, "identical", 0), (1 + 1e-6, "close", 0), (1.01, "different", 1)):
        ran = cli(
            "compare",
            "--mode=folder",
            "--source",
            record(verdict, job(scale), 2),
            "--baseline",
            baseline,
            "--json",
        )
        assert (ran.status, ran.json["verdict"], ran.json["compared"]) == (status, verdict, 12)
    first = ran.json["first"]
    assert (first["kind"], first["name"], first["step"], first["ranks"], first["phase"]) == (
        "value",
        "zeta",
        1,
        [1],
        "dump",
    )
    assert first["rel_error"] == pytest.approx(0.01, 1e-3) and first["source"].startswith("test_across_runs.py:")
    assert "no longer identical from zeta at step 1" in cli("compare", "logs/close", baseline).out
    assert cli("compare", "logs/close", baseline, "--exact").status == 1
    with pytest.raises(AssertionError, match="zeta differs on rank 1 at step 1"):
        ed.compare_runs("logs/different", baseline).assert_ok()
    for flags in ({"ranks": 0}, {"steps": 0}, {"tolerance": {".": 0.02}}, {"rtol": 0.02}):
        ed.compare_runs("logs/different", baseline, **flags).assert_ok()


def test_a_record_a_step_or_a_rank_on_one_side_only_is_missing():
    baseline = record("baseline", job(), 2)
    assert where(ed.compare_runs(record("a", job(skip=(1, "zeta")), 2), baseline)) == (
        "missing",
        "zeta",
        "",
        1,
        [0, 1],
    )
    assert where(ed.compare_runs(record("b", job(steps=[0]), 2), baseline)) == ("missing", "zeta", "", 1, [0, 1])
    lacking = ed.compare_runs(record("c", job(), 2, ranks=[0]), baseline)
    assert lacking.exit_status == 2 and "the source lacks rank 1 of 2" in lacking.warnings[0]
    both = ed.compare_runs("logs/c", record("d", job(), 2, ranks=[0]))
    assert both.ok and "lacks rank 1" in both.warnings[0]


def test_a_resumed_run_is_judged_from_where_it_starts():
    report = ed.compare_runs(record("resumed", job(2.0, steps=[1, 2]), 2), record("whole", job(), 2))
    assert where(report) == ("value", "zeta", "", 1, [1]) and report.findings[-1].kind == "missing"


def test_a_skipped_call_does_not_shift_later_ones():
    def run(skip, scale):
        return lambda rank: [easy_dump(numbers(8, seed=n) * (n + 1) * scale, "x") for n in range(5) if n != skip]

    report = ed.compare_runs(record("a", run(1, 1 + 1e-6)), record("b", run(None, 1)))
    assert [finding.kind for finding in report.findings] == ["missing"] and report.compared == 4


def test_an_experiment_stands_for_its_newest_run():
    for name, scale in (("zzz", 2.0), ("aaa", 1.0)):
        record(name, job(scale), 2, root="experiment")
    ran = cli("compare", "experiment", record("baseline", job(), 2))
    assert ran.status == 0 and "experiment/aaa, the newest" in ran.out


def test_folders_without_an_index_pair_by_name():
    runs = [record(name, job(scale), 2) for name, scale in (("a", 2.0), ("b", 1.0))]
    for run in runs:
        for index in run.glob("*/index-*"):
            index.unlink()
        assert cli("compare", "--across-ranks", run).status == (run.name == "a")
        (run / "notes.json").write_text('{"lr": 0.1}')
    first = ed.compare_runs(*runs).first
    assert (first.step, first.ranks) == (1, [1])
    assert ed.compare_runs(runs[1], runs[1]).compared == 13


@pytest.mark.parametrize(
    "arguments",
    [
        ("compare", "nowhere", "empty"),
        ("compare", "empty", "empty"),
        ("check", "empty"),
        ("compare", "empty"),
        ("check", "empty", "--steps", "x"),
        ("check", "empty", "--detaild"),
        ("chek",),
    ],
)
def test_bad_input_gets_one_line_and_still_json(arguments):
    os.mkdir("empty")
    ran = cli(*arguments, "--json")
    assert (
        ran.status == 2
        and ran.err.count("\n") == 1
        and ran.json["verdict"] == "inconclusive"
        and ran.json["first"] is None
    )


def test_statistics_alone_never_pass_different_bits():
    a, b = (
        record(name, lambda rank, flip=flip: easy_dump(torch.arange(9.0).roll(flip), "x"), level="stats")
        for name, flip in (("a", 0), ("b", 1))
    )
    assert ed.compare_runs(a, b).verdict == "inconclusive"


@given(
    st.integers(2, 4),
    st.sampled_from(["cat", "deal", "blocks", "sum", "same", "declared"]),
    st.integers(0, 1),
    st.integers(4, 9),
    st.data(),
)
def test_any_sharding_equals_the_whole_and_one_changed_element_is_found_at_its_global_index(
    world, how, dim, size, data
):
    shape = [5, 5]
    shape[dim] = 3 * world * 2 if how == "blocks" else size + world
    whole, index = numbers(*shape), [data.draw(st.integers(0, n - 1)) for n in shape]

    def shards(tensor):
        pieces = {
            "deal": lambda rank: tensor.movedim(dim, 0)[rank::world].movedim(0, dim),
            "blocks": lambda rank: torch.cat(
                [block.chunk(world, dim)[rank] for block in tensor.chunk(3, dim)], dim
            ),
            "sum": lambda rank: (
                numbers(*shape, seed=rank)
                if rank
                else tensor - sum(numbers(*shape, seed=r) for r in range(1, world))
            ),
            "same": lambda rank: tensor,
        }.get(how, lambda rank: tensor.tensor_split(world, dim)[rank])
        return lambda rank: easy_dump(pieces(rank), "x", layout=f"Shard({dim})" if how == "declared" else None)

    shutil.rmtree("logs", ignore_errors=True)
    baseline, faulty = record("whole", lambda rank: easy_dump(whole, "x")), whole.clone()
    faulty[tuple(index)] += 0.5
    good = ed.compare_runs(record("good", shards(whole), world), baseline)
    assert good.ok and any("inferred" in warning for warning in good.warnings) == (how not in ("same", "declared"))
    assert ed.compare_runs(baseline, "logs/good").ok
    first = ed.compare_runs(record("bad", shards(faulty), world), baseline).first
    assert f"at {index}" in first.message and len(first.ranks) == (world if how in ("sum", "same") else 1)


def test_a_grid_of_ranks_is_inferred_from_plain_dumps():
    whole = numbers(6, 8)
    grid = record("grid", lambda rank: easy_dump(whole.chunk(3)[rank // 2].chunk(2, 1)[rank % 2], "x"), 6)
    assert ed.compare_runs(grid, record("whole", lambda rank: easy_dump(whole, "x"))).verdict == "identical"


def test_an_unreduced_gradient_never_passes_as_a_sum():
    parts = [numbers(8, seed=rank) for rank in range(2)]
    source = record("source", lambda rank: easy_dump(parts[rank], "norm.grad"), 2)
    baseline = record("baseline", lambda rank: easy_dump(sum(parts), "norm.grad"))
    assert ed.compare_runs(source, baseline).verdict == "different"
    assert cli("compare", source, baseline, "--layout", "grad=Partial()").status == 0


def test_a_constant_factor_is_named():
    report = ed.compare_runs(
        record("a", lambda rank: easy_dump(numbers(9) * 4, "grad"), 4),
        record("b", lambda rank: easy_dump(numbers(9), "grad")),
    )
    assert "exactly 4× the baseline, which is the world size" in report.first.message


def test_what_cannot_be_aligned_is_neither_passed_nor_dropped():
    def run(size):
        return lambda rank: (easy_dump(1, "fine"), easy_dump(numbers(size, seed=rank), "odd"))

    report = ed.compare_runs(record("a", run(3), 2), record("b", run(7)))
    assert report.verdict == "inconclusive" and "odd: cannot be aligned" in report.warnings[0]


def test_dumps_of_micro_batches_join_into_the_batch():
    x = numbers(8, 4)

    def run(parts):
        return lambda rank: [
            (easy_dump(part, "hidden"), easy_dump(part.mean().item(), "loss")) for part in x.chunk(parts)
        ]

    assert ed.compare_runs(record("a", run(4)), record("b", run(1))).ok


def watched(
    name, change=lambda model, optimizer: None, batch=lambda step: numbers(6, 8, seed=step), build=mlp, **settings
):
    def run(rank):
        model = build()
        optimizer = torch.optim.AdamW(model.parameters())
        with ed.watch(model, optimizer):
            train(model, optimizer, 1, batch)
            change(model, optimizer)
            train(model, optimizer, 2, lambda step: batch(step + 1))

    return record(name, run, **settings)


@pytest.mark.parametrize(
    ("cause", "phase", "name", "fault"),
    [
        ("data", "input", "", {"batch": lambda step: numbers(6, 8, seed=2 * step)}),
        ("weights", "param", "2.bias", {"change": lambda model, _: model[2].bias.data.add_(0.01)}),
        (
            "learning_rate",
            "optimizer",
            "optimizer",
            {"change": lambda _, optimizer: optimizer.param_groups[0].update(lr=0.002)},
        ),
        (
            "module",
            "output",
            "1",
            {"change": lambda model, _: model[1].register_forward_hook(lambda *seen: seen[2] * 1.01)},
        ),
        (
            "gradient",
            "grad",
            "0.weight",
            {"change": lambda model, _: model[0].weight.register_hook(lambda grad: grad * 2)},
        ),
    ],
)
@pytest.mark.parametrize("level", ["tensor", "fingerprint"])
def test_the_first_finding_says_its_cause_and_consequences_are_only_counted(cause, phase, name, fault, level):
    report = ed.compare_runs(watched("faulty", **fault, level=level), watched("baseline", level=level))
    assert (report.first.cause, report.first.phase, report.first.name, report.first.step) == (
        cause,
        phase,
        name,
        1,
    )
    assert len(report.findings) == 1 and report.to_json()["differences"] > 5 and len(str(report).splitlines()) < 24


def test_a_generator_counts_only_if_the_model_draws_from_it():
    def with_dropout():
        return mlp().append(nn.Dropout())

    def reseed(*_):
        torch.manual_seed(5)

    assert ed.compare_runs(watched("a", reseed), watched("b")).ok
    assert (
        ed.compare_runs(watched("c", reseed, build=with_dropout), watched("d", build=with_dropout)).first.cause
        == "generator"
    )


def test_rename_pairs_two_code_bases():
    def other():
        model = mlp()
        return nn.Sequential(collections.OrderedDict(fc=model[0], act=model[1], out=model[2]))

    source, baseline = watched("source", build=other), watched("baseline")
    assert cli("compare", source, baseline).status == 1
    assert (
        cli("compare", source, baseline, "--rename", "^fc=0", "--rename", "^act=1", "--rename", "^out=2").status
        == 0
    )


@pytest.mark.parametrize("rows", [[0, 1, 2, 3, 4, 5], [0, 2, 4, 1, 3, 5], [5, 0, 3, 1, 4, 2]])
def test_any_split_into_micro_batches_is_close(rows):
    def run(rank):
        model = mlp()
        optimizer = torch.optim.AdamW(model.parameters())
        with ed.watch(model, optimizer):
            for step in range(3):
                for part in numbers(6, 8, seed=step)[rows].chunk(3):
                    (model(part).square().mean() / 3).backward()
                optimizer.step()
                optimizer.zero_grad()

    ed.compare_runs(record("source", run), watched("baseline")).assert_ok()


def test_a_third_run_measures_noise_that_the_dtype_does_not_show():
    def run(seed, size):
        return lambda rank: easy_dump(numbers(500) + size * numbers(500, seed=seed), "x")

    baseline, noise = record("baseline", run(1, 0)), record("noise", run(2, 1e-3))
    assert not ed.compare_runs(record("noisy", run(3, 1e-3)), baseline).ok
    assert ed.compare_runs("logs/noisy", baseline, noise=noise).verdict == "close"
    assert not ed.compare_runs(record("faulty", run(3, 1e-2)), baseline, noise=noise).ok


def test_drift_that_could_hide_a_fault_is_inconclusive():
    def run(size):
        return lambda rank: [
            easy_dump(numbers(500) + size * 2**step * numbers(500, seed=1), "x", step) for step in range(16)
        ]

    report = ed.compare_runs(record("a", run(1e-5)), record("b", run(0)))
    assert report.verdict == "inconclusive" and "could be judged" in report.warnings[0]


def test_a_difference_in_settings_is_shown_beside_the_finding():
    baseline = record("baseline", job(), 2)
    torch.use_deterministic_algorithms(True)
    try:
        source = record("source", job(2.0), 2)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "deterministic True against False" in ed.compare_runs(source, baseline).first.message


def test_workers_give_the_same_report():
    runs = watched("a", lambda model, _: model[2].bias.data.add_(0.01)), watched("b")
    assert cli("compare", *runs, "--json", "--workers", 2).json == cli("compare", *runs, "--json").json


def test_a_dask_cluster_gives_the_same_report_and_may_lose_a_worker():
    distributed = pytest.importorskip("dask.distributed")
    runs = [
        Path(run).resolve() for run in (watched("a", lambda model, _: model[2].bias.data.add_(0.01)), watched("b"))
    ]
    marker = str(Path("died").resolve())

    class DiesOnce(distributed.WorkerPlugin):
        def transition(self, key, start, finish, **_):
            if finish == "executing" and not os.path.exists(marker):
                Path(marker).touch()
                os._exit(1)

    cluster = distributed.LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        client.register_plugin(DiesOnce())
        ran = cli("compare", *runs, "--json", "--dask", cluster.scheduler_address)
    assert os.path.exists(marker) and ran.json == cli("compare", *runs, "--json").json


def test_an_equal_bfloat16_dump_does_not_excuse_a_float32_one():
    def run(scale):
        return lambda rank: (easy_dump(numbers(9).bfloat16(), "other"), easy_dump(numbers(99) * scale, "x"))

    assert where(ed.compare_runs(record("a", run(1.008), 2), record("b", run(1))))[:2] == ("value", "x")


def test_damage_is_named_across_layouts_too():
    source = record("a", lambda rank: easy_dump(torch.tensor(1.0 + rank), "loss"), 2)
    next(source.glob("rank_00001/*.pt")).unlink()
    report = ed.compare_runs(source, record("b", lambda rank: easy_dump(torch.tensor(1.5), "loss")))
    assert report.verdict == "inconclusive" and "is missing" in report.warnings[0]


def test_calls_that_only_one_rank_makes_pair_with_those_of_one_process():
    def run(rank):
        model = mlp().eval()
        optimizer = torch.optim.SGD(model.parameters())
        with ed.watch(model, optimizer), torch.no_grad():
            for token in range(3 * (rank == 0)):
                model(numbers(1, 8, seed=token))
        easy_dump(1, "done")

    ed.compare_runs(record("a", run, 2), record("b", run)).assert_ok()


def test_a_halved_gradient_is_not_close_however_noisy_those_before_it():
    def run(errors):
        return lambda rank: [
            easy_dump((numbers(64, 64) + error * numbers(64, 64, seed=1)).bfloat16(), f"g{n}", role="gradient")
            for n, error in enumerate(errors)
        ]

    errors, baseline = [0.025, 0.07, 0.19, 0.5], record("b", run([0] * 4))
    assert ed.compare_runs(record("a", run(errors)), baseline).verdict == "inconclusive"
    assert ed.compare_runs("logs/a", baseline, exclude="g3").ok
