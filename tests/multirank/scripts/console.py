import os
import time

import torch
import torch.distributed as dist

import easy_debug as ed

if os.environ["RANK"] == "2":
    ed.easy_dump(1, "before init")
dist.init_process_group("gloo")
rank = dist.get_rank()
time.sleep(0.1 * (2 - rank))
ed.print_in_order(f"first of {rank}\nsecond of {rank}")
ed.print_summary(torch.ones(4) * (1 + (rank == 1)), "summary")
torch.manual_seed(0)
model = torch.nn.Linear(2, 2)
ed.assert_in_sync(model)
model.bias.data += rank == 2
try:
    ed.assert_in_sync(model, "model")
except AssertionError as error:
    ed.rank_print(f"caught: {error}", dst=None)
pair = dist.new_group([1, 2])
ed.assert_in_sync(int(rank > 0), group=pair)
os.environ["EASY_DUMP_WAIT_SECONDS"] = "1"
if rank != 1:
    try:
        ed.print_summary(1)
    except RuntimeError as error:
        ed.rank_print(f"caught: {error}", dst=None)
dist.barrier()
dist.destroy_process_group()
if rank == 1:
    ed.easy_dump(1, "after destroy")
