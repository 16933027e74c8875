"""Exit status 0 needs evidence: a whole run, a job that ended well, and filters that let something through."""

import json
import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from building import build, first, is_quiet, values
from launching import python, script, torchrun
from recording import cli, record, recording

import easy_debug as ed
from easy_debug import easy_dump
from easy_debug.easy_compare import compare_values
from easy_debug.schema.events import End, ModelFacts, OptimizerFacts
from easy_debug.schema.layouts import MeshShard, Replicated
from easy_debug.store.runs import collective_log


def job(rank=0, **how):
    for step in range(4):
        easy_dump(values(8, seed=step), "x", step, **how)


def verdict(*command):
    ran = cli(*command)
    return ran.status, (ran.out + ran.err).splitlines()[0]


def is_refused(cause, *command):
    status, line = verdict(*command)
    assert status == 2 and cause in line, line
    return True


# Ranks


def test_ranks_that_one_side_lacks_rule_out_a_pass_unless_they_are_not_asked_for():
    part, single = record("part", job, 8, [0]), record("single", job)
    assert is_refused("the source lacks ranks 1-7 of 8. Merge in", "compare", part, single)
    assert is_refused("the baseline lacks ranks 1-7 of 8", "compare", single, part)
    assert verdict("compare", part, single, "--ranks", "0") == (0, "IDENTICAL  no difference  [with --ranks 0]")
    assert ed.compare_runs(record("all", job, 8), single).ok


def test_a_recording_filter_excuses_absent_ranks_only_if_both_sides_have_it():
    def filtered(name, world):
        for rank in range(world):
            with recording(name, rank, world) as folder:
                os.environ["EASY_DUMP_RANKS"] = "0"
                job()
        return folder

    assert ed.compare_runs(filtered("four", 4), filtered("two", 2)).ok
    assert is_refused("Record them too, or pass --ranks 0", "compare", "logs/four", record("single", job))
    meant = [record(f"meant{world}", lambda rank: job(ranks=[0]), world) for world in (4, 1)]
    assert ed.compare_runs(*meant).ok


# Ends


def crashing(at, step=None):
    def run(process):
        if process.step <= at:
            process.record("dump", "x", values(4, seed=process.step))
        if process.step == at:
            process.writer.end(End(step, "MemoryError", "train.py:9"))

    return run


@pytest.mark.parametrize(("counted", "finished"), [(0, "0-1"), (2, "0-1"), (3, "0-2")])
def test_a_crash_rules_out_a_pass_but_for_the_steps_that_were_finished(counted, finished):
    a, b = (build(name, crashing(2, counted), 2, 4) for name in "ab")
    whole = build("whole", crashing(9), 2, 4)
    for command in (["compare", a, b], ["compare", whole, a], ["check", a], ["compare", "--across-ranks", a]):
        assert is_refused("ended on MemoryError at train.py:9", *command)
        assert is_refused(f"pass --steps {finished} for what it finished", *command)
        assert cli(*command, "--steps", finished).status == 0
        assert [cli(*command, "--steps", steps).status for steps in ("0-3", "1-", "*/2")] == [2, 2, 2]


def test_a_difference_before_a_crash_is_still_a_finding():
    other = build("other", lambda process: process.record("dump", "x", values(4, seed=9)), steps=4)
    assert first(ed.compare_runs(build("a", crashing(2), steps=4), other))[0] == "value-mismatch"


def test_a_job_without_an_end_compares_only_while_it_may_be_running(monkeypatch):
    def unended(process):
        process.record("dump", "x", 1)
        process.kill()

    a, b = (build(name, unended, steps=2) for name in "ab")
    report = ed.compare_runs(a, b)
    assert report.ok and "still running" in report.warnings[0]
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 86400)
    assert is_refused("killed", "compare", a, b) and cli("compare", a, b, "--steps", "0").status == 0


ENDINGS = """
    import atexit, os, sys, easy_debug as ed
    from easy_debug import easy_dump

    if sys.argv[1] != "early":
        easy_dump(1.5, "x")
        atexit.register(easy_dump, 2.5, "late")
    eval(sys.argv[2])
"""


def ended(ending, when="late", **settings):
    return python("-m", "easy_debug", "run", script(ENDINGS), when, ending, check=False, **settings).returncode


@pytest.mark.parametrize(
    ("ending", "status", "cause"),
    [
        ("sys.exit('diverged')", 1, "SystemExit: diverged at"),
        ("sys.exit(3)", 3, "SystemExit: 3 at"),
        ("atexit.unregister(easy_dump), ed.reset_run_id(), sys.exit(4)", 4, "SystemExit: 4 at"),
        ("os.kill(os.getpid(), 9)", -9, "killed"),
        ("sys.exit(0)", 0, None),
    ],
)
def test_a_job_that_does_not_exit_with_0_never_passes(ending, status, cause):
    assert ended(ending, EASY_DUMP_RUN_ID="a") == status
    run = "logs/default/a"
    for command in (["check", run], ["compare", run, shutil.copytree(run, "b", dirs_exist_ok=True)]):
        assert is_refused(cause, *command) if cause else cli(*command).status == 0


def test_a_job_that_dies_before_its_first_record_does_not_leave_an_older_run_to_be_passed():
    assert ended("0") == 0 and cli("check", "logs/default").status == 0
    good = shutil.copytree(next(Path("logs/default").iterdir()), "good")
    assert ended("1 / 0", "early") == 1
    for command in (["check", "logs/default"], ["compare", "logs/default", good]):
        assert is_refused("ZeroDivisionError", *command) and is_refused("last recorded: nothing", *command)


# Indexes and logs


def watched(process):
    process.record("output", "layer", values(8, seed=process.step))


def test_a_lost_index_is_damage_where_its_files_show_it():
    a, b = (build(name, watched, 2, 2) for name in "ab")
    assert ed.compare_runs(a, b).ok
    next(Path(a).glob("rank_00001/index-*")).unlink()
    for command in (["check", a], ["compare", a, b], ["compare", b, a], ["compare", a, shutil.copytree(a, "c")]):
        assert is_refused("is missing, though files of it are there", *command)
    next(Path(a).glob("rank_00000/index-*")).unlink()
    assert is_refused("is missing, though", "check", a) and is_refused("is missing, though", "compare", a, b)


def test_dumps_without_an_index_cannot_be_checked_and_plain_files_can():
    old = record("old", job)
    time.sleep(0.02)  # Files are dated by a coarser clock than runs.
    new = record("new", job)
    next(new.glob("index-*")).unlink()
    assert is_refused("has dumps but no index", "check", new)
    assert is_refused("the newest run there, has no index", "check", "logs") and ed.check(old).ok
    os.mkdir("plain")
    np.save("plain/x.npy", values(3))
    assert ed.check("plain").ok


def test_any_changed_digit_of_an_index_is_damage():
    run, baseline = (record(name, lambda rank: easy_dump(1.5, "x", 3)) for name in "ab")
    index = next(run.glob("index-*"))
    good = index.read_bytes()
    assert all(json.loads(line)["sum"] for line in good.splitlines()) and b'\n{"step":3,' in good
    for at in [at for at, byte in enumerate(good) if chr(byte).isdigit()][::3]:
        index.write_bytes(good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :])
        assert cli("compare", run, baseline).status == 2, good[at - 20 : at + 1]
    index.write_bytes(good)
    assert ed.compare_runs(run, baseline).ok


@pytest.mark.parametrize("harm", ["delete", "cut", "delete the last"])
def test_a_lost_log_of_collectives_is_damage_and_no_hang(harm, monkeypatch):
    def calls(process):
        process.record("dump", "x", 1)
        process.call()

    monkeypatch.setattr(collective_log, "SEGMENT_BYTES", 600)
    a, b = (build(name, calls, 2, 30) for name in "ab")
    assert is_quiet(ed.check(a)) and ed.compare_runs(a, b).ok
    logs = sorted(Path(a).glob("rank_00001/collectives-*"), key=lambda path: (len(path.name), path.name))
    if harm == "cut":
        logs[-1].write_bytes(b"".join(logs[-1].read_bytes().splitlines(keepends=True)[:-2]))
    else:
        logs[0 if harm == "delete" else -1].unlink()
    for command in (["check", a], ["compare", a, b]):
        assert is_refused("the log of rank 1's collectives", *command)


def test_a_rank_that_made_no_call_has_not_lost_its_log():
    assert is_quiet(
        ed.check(build("run", lambda process: (process.open_log(), process.record("dump", "x", 1)), 2))
    )


# Filters


@pytest.mark.parametrize(
    ("flag", "nothing", "something"),
    [("--include", "zzz", "x"), ("--exclude", ".", "zzz"), ("--steps", "9", "1"), ("--ranks", "5", "0-5")],
)
def test_a_filter_that_lets_nothing_through_is_named(flag, nothing, something):
    def calls(process):
        process.record("dump", "x", 1)
        process.call()

    a, b, single = (build(name, calls, world, 2) for name, world in (("a", 2), ("b", 2), ("single", 1)))
    for command in (["check", a], ["compare", a, b], ["compare", a, single], ["compare", "--across-ranks", a]):
        assert is_refused(f"INCONCLUSIVE  {flag} {nothing} ", *command, flag, nothing)
        status, line = verdict(*command, flag, something)
        assert status == 0 and line.endswith(f"[with {flag} {something}]")


def test_the_filters_in_force_are_in_the_json_and_on_the_page():
    a, b = record("a", job), record("b", job)
    report = ed.compare_runs(a, b, steps="1-2", include=["x", "y"], exclude="z", rtol=0.5, html="page.html")
    assert report.to_json()["filters"] == {"steps": "1-2", "include": ["x", "y"], "exclude": ["z"], "rtol": 0.5}
    assert "[with --steps 1-2 --include x --include y --exclude z --rtol 0.5]" in Path("page.html").read_text()
    assert "--exclude z left nothing out" in str(report)
    assert ed.compare_runs(a, b).to_json()["filters"] == {} and "[with" not in str(ed.compare_runs(a, b))


def test_one_line_says_which_checks_were_skipped_of_those_that_could_apply():
    (line,) = [
        line for line in str(ed.check(record("two", job, 2))).splitlines() if line.startswith("not checked")
    ]
    assert "hang" in line and "(no collective was logged)" in line and "replica-mismatch" not in line
    one = str(ed.check(record("one", job)))
    assert "not checked: recompute-mismatch (" in one and "hang" not in one and "replica" not in one
    assert "not checked" not in compare_values(1, 1)[1]


@pytest.mark.parametrize("as_leaves", [False, True])
def test_a_rename_that_collides_is_refused(as_leaves):
    def dumps(**named):
        return lambda rank: easy_dump(named, "all") if as_leaves else [easy_dump(named[key], key) for key in named]

    source, baseline = record("source", dumps(p=1.0, q=1.0)), record("baseline", dumps(q=1.0))
    assert is_refused("gives both 'p' and 'q' of the source", "compare", source, baseline, "--rename", "^p$=q")
    assert ed.compare_runs(source, record("other", dumps(r=1.0, q=1.0)), rename="^p$=r").ok


# Replicas

IN_GROUP, ON_ALL = Replicated(group="0-2"), Replicated()


def training(lacks=lambda process: False, layout=IN_GROUP, holds=lambda rank: True):
    def run(process):
        process.event(OptimizerFacts(0, 0, "SGD", "", [["w"] if holds(process.rank) else []], [{}]))
        process.record("param", "w", values(4), layout=layout)
        if not lacks(process):
            process.record("grad", "w", values(4, seed=1), layout=layout)

    return run


def on_rank_1(process):
    return process.rank == 1


def test_a_gradient_that_one_replica_lacks_is_a_finding():
    faulty, single = build("faulty", training(on_rank_1), 3), build("single", training(layout=None))
    again = build("again", training(on_rank_1), 3)
    for report in (ed.check(faulty), ed.compare_runs(faulty, single), ed.compare_runs(faulty, again)):
        assert first(report) == ("missing-on-rank", "w", 0, [1])
        assert "grad of w is missing on rank 1" in str(report) and "it is there on ranks 0,2" in str(report)
    assert is_quiet(ed.check(build("correct", training(), 3))) and ed.compare_runs("correct", single).ok


@pytest.mark.parametrize(
    "correct",
    [
        training(on_rank_1, layout=None),
        lambda process: training(on_rank_1, Replicated(group="1" if on_rank_1(process) else "0,2"))(process),
        training(on_rank_1, holds=lambda rank: rank != 1),
        lambda process: on_rank_1(process) or (process.event(ModelFacts(ranks="0,2")), training()(process)),
    ],
    ids=["undeclared", "another group", "updated elsewhere", "not watched"],
)
def test_a_gradient_that_a_rank_need_not_have_is_no_finding(correct):
    a, b = (build(name, correct, 3, 2) for name in "ab")
    assert ed.check(a).first is None and ed.compare_runs(a, b).ok


@pytest.mark.parametrize(("lacking", "at_fault"), [({3}, [3]), ({1, 3}, None)])
def test_the_replicas_of_a_shards_gradient_are_those_of_the_shard(lacking, at_fault):
    def run(process):
        placed = MeshShard((8,), ("R", "S:0"), (2, 2), "0-3", divmod(process.rank, 2))
        for phase in ("param",) if process.rank in lacking else ("param", "grad"):
            process.record(phase, "w", values(4, seed=process.rank % 2), placed)

    finding = ed.check(build("run", run, 4)).first
    assert (finding and finding.ranks) == at_fault


def split(odd=lambda process: process.rank == 2 and process.step > 0, layout=ON_ALL, name="w", **scales):
    def run(process):
        process.record("dump", "before", values(64) * scales.get("before", 1) ** process.step)
        weight = values(64, seed=1) * scales.get("weight", 1) ** process.step
        weight.view(np.int32)[5] ^= odd(process)
        process.record("dump", name, weight, layout=layout)
        process.record("dump", "after", values(64) * scales.get("after", 1) ** process.step)

    return run


def test_replicas_that_differ_are_a_finding_in_either_run_or_in_both():
    faulty, again = (build(name, split(), 3, 3) for name in ("faulty", "again"))
    correct, single = (build(name, split(lambda _: False), world, 3) for name, world in (("ok", 3), ("one", 1)))
    for source, baseline, where in (
        (faulty, correct, "the source"),
        (single, faulty, "the baseline"),
        (faulty, again, "both runs"),
    ):
        report = ed.compare_runs(source, baseline, rtol=0.1)
        assert first(report) == ("replica-mismatch", "w", 1, [2]) and len(report.findings) == 1
        assert f"in {where}, rank 2 differs from ranks 0-1 at step 1" in str(report) and "at [5]" in str(report)
    assert ed.compare_runs(correct, single).verdict == "identical"
    for flags in ({"ignore": "replica-mismatch"}, {"steps": 0}, {"exclude": "w"}, {"layout": "w=local"}):
        assert ed.compare_runs(faulty, again, **flags).ok, flags


def test_dumps_that_nobody_declared_may_differ_across_ranks():
    a, b = (build(name, split(layout=None), 3, 2) for name in "ab")
    assert ed.compare_runs(a, b).verdict == "identical"
    assert ed.compare_runs(a, b, layout="w=replicated").first.code == "replica-mismatch"


@pytest.mark.parametrize(
    ("wrong", "expected"),
    [
        ("before", ("value-mismatch", "before")),
        ("weight", ("value-mismatch", "w")),
        ("after", ("replica-mismatch", "w")),
    ],
)
def test_replicas_that_differ_stand_in_the_order_of_execution(wrong, expected):
    report = ed.compare_runs(build("source", split(**{wrong: 2}), 3, 2), build("baseline", split(), 3, 2))
    assert first(report)[:2] == expected
    assert ("the baseline's own replicas differ" in str(report)) == (wrong != "after")


def test_replicas_that_differ_are_named_as_the_baseline_has_them():
    def later(process):
        process.step += 5
        split(lambda _: False)(process)

    source, baseline = build("source", split(name="old"), 3, 2), build("baseline", later, 3, 2)
    flags = {"rename": "old=w", "step_offset": 5, "include": "^w$"}
    assert first(ed.compare_runs(source, baseline, **flags)) == ("replica-mismatch", "w", 6, [2])
    assert ed.compare_runs(source, baseline, ignore="replica-mismatch=^w$", **flags).ok


@pytest.mark.parametrize(
    ("value", "said"),
    [(np.nan, "a NaN"), (np.inf, "an infinity"), (-np.inf, None), (1.0, None)],
)
def test_agreement_on_a_harmful_value_is_in_the_verdict(value, said):
    def run(process):
        process.record("dump", "scores", np.array([1, 2, value if process.step else 3], np.float32))

    a, b = (build(name, run, 2, 2) for name in "ab")
    expected = "IDENTICAL  no difference" + (f", but all hold {said} in scores at step 1" if said else "")
    assert verdict("compare", a, b)[1] == verdict("compare", "--across-ranks", a)[1] == expected


REAL = """
    import sys, torch, torch.distributed as dist, easy_debug as ed
    from torch.distributed.optim import ZeroRedundancyOptimizer

    dist.init_process_group("gloo")
    rank = dist.get_rank()

    class Branches(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(3))

        def forward(self, x):
            return self.experts[rank](x)

    for name in ("unused", "zero", "cleared", "exits"):
        ed.set_run_id(name)
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(Branches(), find_unused_parameters=True)
        if name == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        else:
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with ed.watch(model, optimizer):
            for step in range(2):
                model(torch.full((2, 4), rank + 1.0)).sum().backward()
                if (name, step, rank) == ("cleared", 1, 1):
                    model.module.experts[0].weight.grad = None
                optimizer.step()
                optimizer.zero_grad()
        dist.barrier()
        if name == "exits":
            dist.destroy_process_group()
            sys.exit(3)
        ed.reset_run_id()
"""


def test_real_ranks_that_lack_a_gradient_or_exit_with_an_error():
    assert python(*torchrun(2), "-m", "easy_debug", "run", script(REAL), check=False).returncode
    for name in ("unused", "zero"):
        ed.check(f"logs/default/{name}").assert_ok()
    ed.compare_runs("logs/default/zero", "logs/default/unused", exclude="optimizer").assert_ok()
    assert first(ed.check("logs/default/cleared")) == ("missing-on-rank", "experts.0.weight", 1, [1])
    assert is_refused("ended on SystemExit: 3", "compare", "logs/default/exits", "logs/default/unused")
