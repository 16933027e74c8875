"""Four ranks save one state in each way that leaves a file a rank. Rank 0 also saves it whole."""

import inspect
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._composable.fsdp import fully_shard
from torch.distributed._shard import shard_parameter
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.distributed._tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed._tensor.placement_types import Partial
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


def new_model():
    torch.manual_seed(0)
    # 3 rows leave the last of 4 ranks an empty shard.
    model = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 3))
    model.register_buffer("scale", torch.randn(5))
    return model


def save(name, state):
    os.makedirs(name, exist_ok=True)
    torch.save(state, f"{name}/model_world_size_4_rank_{rank}.pt")


def sharded_tensors():
    model = new_model()
    for dim, layer in enumerate(model):
        shard_parameter(layer, "weight", ChunkShardingSpec(dim, [f"rank:{n}/cpu" for n in (2, 0, 3, 1)]))
    return model.state_dict() | {f"{n}.weight": layer.weight for n, layer in enumerate(model)}


dist.init_process_group("gloo")
rank = dist.get_rank()
whole = new_model().state_dict()
if rank == 0:
    torch.save(whole, "whole.pt")
line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
fsdp = fully_shard(new_model(), mesh=line).state_dict()
hybrid = fully_shard(new_model(), mesh=grid).state_dict()
both = parallelize_module(new_model(), grid["tp"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
backwards = DeviceMesh("cpu", [3, 2, 1, 0])
terms = {
    key: DTensor.from_local(value / 2, grid, [Replicate(), Partial()], run_check=False)
    for key, value in whole.items()
}
stage = {key: value for key, value in whole.items() if key.startswith("1") == (rank >= 2)}

save("fsdp", fsdp)
save("hybrid", hybrid)
save("tensor_parallel", both.state_dict())
save("fsdp_over_tensor_parallel", fully_shard(both, mesh=grid["dp"]).state_dict())
save(
    "backwards",
    {
        k: DTensor.from_local(v.chunk(4, -1)[3 - rank].clone(), backwards, [Shard(1)]) if v.ndim == 2 else v
        for k, v in whole.items()
    },
)
save("partial", terms)
save("stages", {key: distribute_tensor(value, grid["tp"], [Shard(0)]) for key, value in stage.items()})
save("sharded_tensors", sharded_tensors())
save("tied", fsdp | {"head": fsdp["0.weight"].detach()})
drifted = {key: value.clone() for key, value in hybrid.items()}
if rank == 3:
    drifted["0.weight"].to_local()[0, 0] += 0.5
save("drifted", drifted)
save("own_buffers", fsdp | {"scale": whole["scale"] * (1 + 1e-7 * rank)})

if "use_collectives" in inspect.signature(dcp.save).parameters:
    for name, state in (("fsdp", fsdp), ("hybrid", hybrid)):
        dcp.save(state, checkpoint_id=f"no_collectives_{name}", use_collectives=False)
        dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(f"safetensors_{name}", save_distributed=True))
    dcp.save(drifted, checkpoint_id="no_collectives_drifted", use_collectives=False)
    files = {key: 1 + key.startswith("1") for key in whole}
    for name, options in {
        "safetensors_in_two": {"fqn_to_index_mapping": files},
        "safetensors_consolidated": {"enable_consolidation": True},
    }.items():
        dcp.save(fsdp, storage_writer=dcp.HuggingFaceStorageWriter(name, save_distributed=True, **options))
    if rank == 0:
        dcp.save(whole, storage_writer=dcp.HuggingFaceStorageWriter("safetensors_whole"), no_dist=True)
    from torch.distributed.checkpoint.filesystem import SerializationFormat

    writer = dcp.FileSystemWriter(
        "safetensors_with_metadata", serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save(fsdp, storage_writer=writer)
dist.barrier()
dist.destroy_process_group()
