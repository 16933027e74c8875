import numpy as np
from launching import SCRIPTS, python, torchrun
from recording import needs_torch, where

import easy_debug as ed
from easy_debug.tensors import samples


def test_ranks_that_a_script_starts_are_recorded_and_each_of_their_models_is_a_replica():
    for name in ("good", "drift"):
        words = ["run", "--path", name, SCRIPTS / "subprocess_ranks.py", 0, f"{name}.store", name]
        python("-m", "easy_debug", *words, ENABLE_EASY_DUMP=0)
    run = ed.open_run("logs/good")
    assert [index.rank for index in run.indexes] == [0, 1] and run.steps == [0, 1, 2]
    assert ed.check(run).verdict == "identical"
    assert where(ed.check("logs/drift")) == ("replica", "idle.Linear.bias", "", 1, [0, 1])

    # The user's small call has its values, and neither DDP's nor that of an object has.
    (call,) = (found for found in run.records(rank=1, phase="collective") if found.leaves)
    assert {path: value.tolist() for path, value in call.load().items()} == {"in.0": [3, 2], "out.0": [6, 3]}


def test_the_step_is_the_same_under_each_way_to_shard_it_and_fsdp_names_its_modules():
    needs_torch("2.6")
    python(*torchrun(2), SCRIPTS / "sharded_step.py", EASY_DUMP_PATH=".", EASY_DUMP_STRICT=1)

    def sampled(layout, phase, path):
        found = ed.open_run(f"logs/{layout}").records("1.weight", 2, phase=phase)
        leaves = [leaf for each in found for leaf in each.stored.leaves if leaf.path == path and leaf.samples]
        pairs = {pair for leaf in leaves for pair in zip(*samples.decode(leaf))}
        return np.array(sorted(pairs))

    assert len(sampled("ddp", "local_grad", "")) == 2 * len(sampled("ddp", "optimizer_state", "exp_avg")) == 50
    for layout in ("fsdp2", "fsdp1", "fsdp1-orig", "redundancy"):
        assert ed.check(f"logs/{layout}").verdict == "identical", ed.check(f"logs/{layout}")
        assert ed.compare_runs(f"logs/{layout}", "logs/ddp").ok, ed.compare_runs(f"logs/{layout}", "logs/ddp")
        for what in (("local_grad", ""), ("optimizer_state", "exp_avg"), ("result", "")):
            np.testing.assert_allclose(sampled(layout, *what), sampled("ddp", *what), atol=1e-6)

    first = ed.check("logs/skip").first
    assert (
        first.code == "collective-mismatch"
        and "by FSDP for 1 " in first.message
        and "by FSDP for 2 " in first.message
    )
