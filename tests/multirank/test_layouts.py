import sys

import pytest
import torch
from launching import PROJECT, SCRIPTS, python, script, torchrun
from recording import cli, needs_torch, record, where

import easy_debug as ed
from easy_debug.easy_compare import load_file

sys.path.append(str(PROJECT / "distributed"))


def test_real_dtensors_on_a_3_by_2_mesh_and_the_other_fsdp_wrappers():
    needs_torch("2.6")
    from jobs import Job

    python(*torchrun(6), SCRIPTS / "shards.py", EASY_DUMP_STRICT=1)
    names = list(dict.fromkeys(found.name for found in ed.open_run("logs/good").records()))
    wholes = {rows: torch.arange(rows * 5.0).view(rows, 5).sin() for rows in (2, 7, 10, 13)}
    whole = record(
        "whole",
        lambda rank: [ed.easy_dump(tensor, name, rows) for rows, tensor in wholes.items() for name in names],
    )
    for name in ("good", "fingerprint"):
        report = ed.compare_runs(f"logs/{name}", whole)
        assert report.ok and report.compared == 24 and report.warnings == [] and ed.check(f"logs/{name}").ok
    for baseline in (whole, "logs/good"):
        for rows in wholes:
            for name in names:
                first = ed.compare_runs(
                    "logs/bad", baseline, steps=rows, include=f"^{name.replace('(', '.').replace(')', '.')}$"
                ).first
                assert f"at [{rows - 2}, 3]" in first.message and len(first.ranks) <= (
                    6 if name == "partial" else 3
                )
    assert all(tensor.equal(wholes[13]) for tensor in load_file("checkpoint").values())
    assert (
        "float32[3, 5]  (DTensor shard of [13, 5], StridedShard(0, 2), Shard(0))" in cli("view", "shard0.pt").out
    )

    single = record("single", lambda rank: Job().run())
    for name in ("fsdp1-False", "fsdp1-True", "hsdp"):
        ed.check(f"logs/{name}").assert_ok()
        ed.compare_runs(f"logs/{name}", single).assert_ok()


def test_an_infinity_on_one_of_three_ranks_is_traced_to_its_rank_step_and_layer():
    job = """
        import os, torch, torch.distributed as dist
        from torch import nn
        import easy_debug as ed

        dist.init_process_group("gloo")
        for name in ("modules", "ops"):
            os.environ["EASY_DUMP_PATH"] = name
            model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
            ddp, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.1)
            model[1].register_forward_pre_hook(lambda _, x: x[0] / (0 if (step, dist.get_rank()) == (2, 1) else 1))
            with ed.watch(model, optimizer) if name == "modules" else ed.watch_ops():
                for step in range(4):
                    ddp(torch.rand(2, 4) + dist.get_rank()).sum().backward()
                    optimizer.step()
                    optimizer.zero_grad()
            ed.reset_run_id(), ed.set_step(0)
        dist.destroy_process_group()
    """
    python(*torchrun(3), script(job))
    assert where(ed.check("logs/modules")) == ("nonfinite", "1", "0", 2, [1])
    assert where(ed.check("logs/ops")) == ("nonfinite", "aten.div.Tensor", "", 2, [1])


def test_a_llama_on_a_2_by_2_mesh_is_close_to_one_process_and_a_fault_names_its_rank():
    pytest.importorskip("transformers")
    python(SCRIPTS / "llama.py")
    python(*torchrun(4), SCRIPTS / "llama.py")
    for precision in ("float32", "bfloat16"):
        report = ed.compare_runs(f"logs/mesh-{precision}", "logs/single")
        assert report.verdict == "close" and "steps 0-4" in str(report), report
        ed.check(f"logs/mesh-{precision}").assert_ok()
    assert where(ed.compare_runs("logs/faulty", "logs/single")) == (
        "value",
        "model.layers.1.mlp.up_proj",
        "",
        3,
        [2],
    )
