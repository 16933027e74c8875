"""Runs in each job that a test starts. It makes the start quicker, and keeps a race in torch from failing the test.

A gloo worker drops a collective's tensors after `wait()` has returned, and takes the GIL to do so. If Python is
finalizing by then, the process aborts with "terminate called without an active exception".
`destroy_process_group()` does not join the workers while anything, such as DDP, still holds the group.
"""

import atexit
import contextlib
import gc
import sys
import time
from pathlib import Path

# A quarter of importing torch is the collector going through what the import makes.
gc.set_threshold(100_000)
# As much again is the last collection. A job's own end is under test, and its launcher's is not.
if "torch.distributed.run" in sys.orig_argv:
    atexit.register(gc.freeze)


def _states_of_gloo_workers():
    for stat in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # The thread has ended.
            name, _, fields = stat.read_text().rpartition(") ")
            if name.endswith("pt_gloo_runloop"):
                yield fields[0]


@atexit.register
def _let_gloo_workers_finish():
    deadline = time.monotonic() + 5
    busy = any(_states_of_gloo_workers())
    while busy and time.monotonic() < deadline:
        time.sleep(0.02)
        busy = "R" in _states_of_gloo_workers()
