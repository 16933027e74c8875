import shutil
from pathlib import Path

import pytest
import torch
from launching import SCRIPTS, python, torchrun
from recording import cli, needs_torch

from easy_debug import EasyDebugError
from easy_debug.easy_compare import compare_values, load_file

SAVED_BY_EACH_RANK = [
    "fsdp",
    "hybrid",
    "tensor_parallel",
    "fsdp_over_tensor_parallel",
    "backwards",
    "partial",
    "stages",
    "sharded_tensors",
    "no_collectives_fsdp",
    "no_collectives_hybrid",
]
AS_SAFETENSORS = [
    f"safetensors_{name}" for name in ("fsdp", "hybrid", "in_two", "consolidated", "whole", "with_metadata")
]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    needs_torch("2.9")  # The script saves in ways that came with it.
    folder = tmp_path_factory.mktemp("rank_files")
    python(*torchrun(4), SCRIPTS / "rank_files.py", cwd=folder)
    return folder


@pytest.fixture
def saved(launched):
    """Copies a checkpoint into the test's folder, beside the whole state."""
    shutil.copy(launched / "whole.pt", ".")

    def copy(name, to=None):
        if not (launched / name).exists():
            pytest.skip("this torch cannot save it")
        return Path(shutil.copytree(launched / name, to or name))

    return copy


@pytest.mark.parametrize("name", SAVED_BY_EACH_RANK + AS_SAFETENSORS)
def test_shards_join_to_the_whole(saved, name):
    folder, whole = saved(name), torch.load("whole.pt")
    assert cli("compare", folder, "whole.pt", "--json").json["verdict"] == "identical"
    assert cli("compare", folder, saved("hybrid", "other")).status == 0
    assert "float32[12, 8]" in cli("view", folder).out
    assert compare_values(load_file(folder), whole, exact=True)[0]
    torch.save(whole | {"0.weight": whole["0.weight"].roll(3, 0)}, "swapped.pt")
    assert cli("compare", folder, "swapped.pt", "--json").json["first"]["leaf"] == "0.weight"


@pytest.mark.parametrize("name", SAVED_BY_EACH_RANK)
@pytest.mark.parametrize("rank", range(4))
def test_a_missing_file_is_no_pass_even_if_both_sides_lack_it(saved, name, rank):
    folder = saved(name)
    next(path for path in folder.iterdir() if path.name.endswith((f"_{rank}.pt", f"_{rank}.metadata"))).unlink()
    for other in ("whole.pt", folder):
        ran = cli("compare", folder, other)
        assert ran.status == 2 and (f"rank {rank}" in ran.err or f"__{rank}.metadata" in ran.err)


def test_a_missing_stage_is_no_pass(saved):
    folder = saved("stages")
    for path in folder.glob("*rank_[23].pt"):
        path.unlink()
    assert "ranks 2" in cli("compare", folder, folder).err


@pytest.mark.parametrize("shard", range(1, 5))
def test_a_missing_shard_of_safetensors_is_no_pass(saved, shard):
    folder = saved("safetensors_fsdp")
    next(folder.glob(f"shard-0000{shard}-*")).unlink()
    assert cli("compare", folder, "whole.pt").status != 0


def test_a_damaged_or_copied_file_is_no_pass(saved):
    first, second, *_ = sorted(saved("fsdp").iterdir())
    shutil.copy(first, second)
    assert cli("compare", "fsdp", "fsdp").status == 2
    second.write_bytes(first.read_bytes()[:100])
    ran = cli("compare", "fsdp", "whole.pt")
    assert ran.status == 2 and second.name in ran.err and "truncated" in ran.err


@pytest.mark.parametrize("name", ["drifted", "no_collectives_drifted"])
def test_a_replica_that_drifted_is_found_and_named(saved, name):
    folder = saved(name)
    for sides in ((folder, "whole.pt"), ("whole.pt", folder), (folder, folder)):
        ran = cli("compare", *sides)
        assert ran.status == 1 and "at [6, 0]" in ran.out and "disagree" in ran.out
    assert "disagree on 0.weight" in cli("view", folder).out
    with pytest.raises(EasyDebugError, match="disagree"):
        load_file(folder)


def test_replicas_that_disagree_by_rounding_are_no_pass_unless_left_out(saved):
    ran = cli("compare", saved("own_buffers"), "whole.pt")
    assert ran.status == 2 and "scale: the replicas in" in ran.out
    assert cli("compare", "own_buffers", "whole.pt", "--exclude", "scale").status == 0


def test_shards_of_a_tied_weight_stay_tied(saved):
    from safetensors.torch import save_file

    save_file(torch.load("whole.pt"), "whole.safetensors")
    ran = cli("compare", saved("tied"), "whole.safetensors")
    assert ran.status == 0 and "head is an alias of 0.weight" in ran.out


def test_several_checkpoints_and_other_files_in_one_folder_are_all_compared(saved):
    folder = saved("fsdp")
    for path in saved("hybrid").iterdir():
        path.rename(folder / path.name.replace("model", "ema"))
    (folder / "config.json").write_text('{"lr": 1}')
    ran = cli("compare", folder, "whole.pt", "--keys", "model_world_size_N_rank_N")
    assert ran.status == 0 and "config.json" in ran.out
    other = Path(shutil.copytree(folder, "other"))
    assert cli("compare", folder, other, "--json").json["compared"] == 11
    (other / "config.json").write_text('{"lr": 2}')
    assert cli("compare", folder, other, "--json").json["first"]["leaf"] == "config.json.lr"


def test_files_of_two_steps_and_files_in_rank_folders_join(saved):
    for rank, path in enumerate(sorted(saved("fsdp").iterdir())):
        for name in (f"steps/step1_{rank}.pt", f"steps/step2_{rank}.pt", f"folders/rank_{rank}/model.pt"):
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, name)
    assert cli("compare", "steps", "steps", "--json").json["compared"] == 10
    assert cli("compare", "folders", "whole.pt").status == 0


def test_joining_imports_no_torch(saved):
    code = "import sys; from easy_debug.cli.main import main; print(main(sys.argv[1:]), 'torch' in sys.modules)"
    assert python("-c", code, "compare", saved("sharded_tensors"), saved("hybrid")).stdout.endswith("0 False\n")
