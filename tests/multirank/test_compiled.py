import json
import re

from launching import PROJECT, SCRIPTS, python, torchrun
from recording import needs_torch, where

import easy_debug as ed


def test_every_order_of_compile_ddp_and_fsdp2_is_recorded_by_run_and_by_watch():
    needs_torch("2.8")
    job = SCRIPTS / "compiled.py"
    expected = json.loads(python(*torchrun(2), job, ENABLE_EASY_DUMP=0).stdout)
    assert len(expected) == 16
    for root, words in (("run", ["-m", "easy_debug", "run", job]), ("watch", [job, "watch"])):
        done = python(*torchrun(2), *words, EASY_DUMP_ROOT=root, EASY_DUMP_STRICT=1, TORCH_LOGS="dynamo")
        assert json.loads(done.stdout) == expected
        traced = re.findall(r"start tracing \S+ (\S+):", done.stderr)
        assert str(job) in traced and not [file for file in traced if file.startswith(str(PROJECT / "easy_debug"))]
        for name in expected:
            run = ed.open_run(f"{root}/{name}")
            recorded = {(record.step, record.phase) for record in run.records("blocks.1.linear.weight")}
            assert recorded == {(step, phase) for step in (0, 1) for phase in ("param", "grad")}, (root, name)
            assert ed.check(run, steps=0).ok, (root, name, ed.check(run, steps=0))
            # In step 1 both ranks were given the same batch.
            assert where(ed.check(run)) == ("duplicate", "", "0", 1, [0, 1]), (root, name)
