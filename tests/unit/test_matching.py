"""Which records pair, and how their pieces fit."""

import itertools

import numpy as np
import pytest
from building import build, first, is_quiet, values
from hypothesis import given
from hypothesis import strategies as st

import easy_debug as ed
from easy_debug.analysis.timeline.order import execution_order, match_calls, merge_orders
from easy_debug.schema.events import ModelFacts
from easy_debug.schema.layouts import Axis, FlatShard, MeshShard, Partial, Shard
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role

X = values(12, 12)
_names = itertools.count()


def against_whole(script, world, phase="output", whole=X):
    baseline = build(f"whole{next(_names)}", lambda process: process.record(phase, "x", whole))
    return ed.compare_runs(build(f"parts{next(_names)}", script, world), baseline)


@given(st.lists(st.sets(st.integers(0, 20)), max_size=4))
def test_merged_orders_hold_each_item_once_and_keep_the_first_sequences_order(chosen):
    sequences = [sorted(items) for items in chosen]
    merged = merge_orders(sequences)
    assert sorted(merged) == sorted(set().union(*chosen))
    assert all([item for item in merged if item in sequence] == sequence for sequence in sequences[:1])


@given(st.integers(1, 12).flatmap(lambda more: st.tuples(st.just(more), st.sets(st.integers(0, more - 1)))))
def test_skipped_calls_shift_no_other(case):
    more, kept = case[0], sorted(case[1])
    assert match_calls(len(kept), more, lambda own, other: kept[own] != other) == kept


def test_passes_go_up_the_stages_and_come_down_again():
    sites = [Site(role, "") for role in (Role.PARAM, Role.OUTPUT, Role.GRAD_OUTPUT, Role.GRAD)]
    order = [f"{site.role.value}{stage}" for stage, site in execution_order([(1, sites), (0, sites)])]
    assert order == ["param0", "param1", "output0", "output1", "grad_output1", "grad_output0", "grad0", "grad1"]


CUTS = {
    "rows": lambda x, rank: np.split(x, 2)[rank],
    "columns": lambda x, rank: np.split(x, 2, 1)[rank],
    "interleaved": lambda x, rank: x[rank::2],
    "three blocks": lambda x, rank: np.concatenate([np.split(block, 2)[rank] for block in np.split(x, 3)]),
}


@pytest.mark.parametrize("cut", CUTS.values(), ids=CUTS)
def test_undeclared_shards_are_fitted_and_a_wrong_one_is_named_by_rank(cut):
    report = against_whole(lambda process: process.record("param", "x", cut(X, process.rank)), 2, "param")
    assert report.verdict == "identical" and "inferred to be" in report.warnings[0]
    wrong = against_whole(
        lambda process: process.record("param", "x", cut(X, process.rank) + process.rank / 99), 2, "param"
    )
    assert first(wrong) == ("value-mismatch", "x", 0, [1])


def test_a_guessed_sum_is_never_identical_and_a_gradient_is_never_guessed_to_be_one():
    def halves(phase, **fields):
        return lambda process: process.record(
            phase, "x", X * np.eye(2, dtype=np.float32)[process.rank].repeat(6), **fields
        )

    assert against_whole(halves("output"), 2).verdict == "close"
    assert against_whole(halves("output", layout=Partial("sum")), 2).verdict == "identical"
    assert against_whole(halves("grad"), 2, "grad").verdict == "different"


def test_declared_shards_lie_in_the_order_of_their_group():
    def script(group):
        return lambda process: process.record(
            "dump", "x", np.split(X, 2)[1 - process.rank], layout=Shard(0, group=group)
        )

    assert is_quiet(against_whole(script("1,0"), 2, "dump"))
    assert not against_whole(script("0,1"), 2, "dump").ok


def test_shards_that_say_where_they_lie_need_no_guess():
    def on_mesh(process):
        row, column = divmod(process.rank, 2)
        placed = MeshShard((12, 12), ("S:0", "S:1"), (2, 2), "0-3", (row, column))
        process.record("param", "x", np.split(np.split(X, 2)[row], 2, 1)[column], placed)

    def flat(process):
        start, stop = [(0, 50), (50, 144)][process.rank]
        process.record("param", "x", X.ravel()[start:stop], FlatShard((12, 12), start))

    assert is_quiet(against_whole(on_mesh, 4, "param")) and is_quiet(against_whole(flat, 2, "param"))


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (np.arange(12).reshape(2, 2, 3), "rank by rank"),
        (np.arange(12).reshape(2, 3, 2).transpose(2, 0, 1), "dealt to the ranks in turn"),
        (np.arange(12).reshape(2, 2, 3).transpose(1, 0, 2), "micro-batch by micro-batch"),
        (np.random.default_rng(0).permutation(12).reshape(2, 2, 3), "with its rows in another order"),
    ],
)
def test_the_input_shows_how_the_batch_was_split_and_the_output_must_follow(rows, said):
    def job(rows, output_rows):
        def script(process):
            process.event(ModelFacts({Axis.DATA: f"0-{process.world - 1}"}))
            for micro, own in enumerate(rows[process.rank]):
                process.record("input", "", X[own], micro=micro)
                process.record("output", "", 2 * X[output_rows[process.rank][micro]], micro=micro)

        return script

    whole = build("whole", job(*[np.arange(12).reshape(1, 1, 12)] * 2))
    report = ed.compare_runs(build("correct", job(rows, rows), 2), whole)
    assert report.verdict == "identical" and report.warnings[0].endswith(said)
    assert ed.compare_runs(build("faulty", job(rows, rows[::-1]), 2), whole).first.phase == "output"


def test_a_layout_that_held_once_is_not_traded_for_a_sum_later():
    def script(process):
        process.record("dump", "x", X if process.step < 2 else X / 2)

    whole = build("whole", lambda process: process.record("dump", "x", X), steps=3)
    assert first(ed.compare_runs(build("parts", script, 2, steps=3), whole))[2] == 2


def test_a_tied_parameter_pairs_under_any_of_its_names():
    def tied(process):
        process.event(ModelFacts(aliases={"embed": ["head"]}))
        process.record("param", "embed", X)

    def stages(process):
        process.event(ModelFacts(stage=process.rank))
        process.record("param", ("embed", "head")[process.rank], X)

    assert is_quiet(ed.compare_runs(build("stages", stages, 2), build("tied", tied)))


def test_pieces_that_fit_in_no_way_are_not_judged():
    report = against_whole(lambda process: process.record("output", "x", values(5, 7, seed=process.rank)), 2)
    assert report.verdict == "inconclusive" and "cannot be aligned" in report.warnings[0]


@pytest.mark.parametrize(
    ("rows", "padding", "verdict"), [(50, 1, "close"), (20, 0, "close"), (20, 1, "inconclusive")]
)
def test_shards_are_taken_as_padded_if_most_of_them_is_real_or_the_rest_is_zero(rows, padding, verdict):
    whole = values(64, 8)
    whole[rows:] *= padding
    source = build(
        "source", lambda process: process.record("param", "w", whole[32 * process.rank :][:32]), world=2
    )
    baseline = build("baseline", lambda process: process.record("param", "w", whole[:rows]))
    assert ed.compare_runs(source, baseline).verdict == verdict
