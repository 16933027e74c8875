"""Correct and subtly wrong uses of collectives, each as a run of its own."""

import os
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import easy_debug as ed

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()


def everything():
    x = torch.arange(6.0) * (rank + 1.1)
    parts = [torch.empty(6) for _ in range(world)]
    dist.all_reduce(x.clone(), dist.ReduceOp.MAX, async_op=True).wait()
    dist.all_reduce(x.long())
    dist.reduce(x.clone(), 1)
    dist.all_gather(parts, x)
    dist.all_gather_into_tensor(torch.empty(6 * world), x)
    dist.reduce_scatter_tensor(torch.empty(2), x)
    dist.gather(x, parts if rank == 2 else None, 2)
    dist.scatter(torch.empty(6), parts if rank == 0 else None, 0)
    dist.all_to_all_single(torch.empty(6), x)
    dist.all_gather_object([None] * world, "x" * rank)
    functional.all_reduce(x, "sum", dist.group.WORLD).sum()
    functional.reduce_scatter_tensor(x, "sum", 0, dist.group.WORLD).sum()
    ring = [dist.P2POp(dist.isend, x, (rank + 1) % world), dist.P2POp(dist.irecv, parts[0], (rank - 1) % world)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    dist.send(x, 0, tag=5) if rank else [dist.recv(x, tag=5) for _ in range(world - 1)]
    if rank == 0:
        dist.broadcast(x, 0)
    else:
        dist.broadcast(x, 0)
    dist.monitored_barrier()


def scrambled():
    x = torch.arange(6.0).view(2, 3).t() if rank == 0 else torch.empty(3, 2)
    dist.broadcast(x, 0)


def strided_sum():
    dist.all_reduce(torch.arange(8.0)[::2])


def straggler():
    for _ in range(12):
        time.sleep(0.15 * (rank == 2))
        dist.all_reduce(torch.ones(1))


for job, level in (
    (everything, "tensor"),
    (everything, "fingerprint"),
    (scrambled, "fingerprint"),
    (strided_sum, "tensor"),
    (straggler, None),
):
    os.environ["EASY_DUMP_PATH"] = f"{job.__name__}-{level}"
    with ed.watch_collectives(level=level):
        job()
    ed.reset_run_id()
dist.barrier()
dist.destroy_process_group()
