"""One run id for all ranks of a job, without a collective."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import multiprocessing
import os
import re
import socket
import tempfile
import time
import zlib

from easy_debug.base.errors import warn
from easy_debug.base.interruptions import pass_on_interruption
from easy_debug.ranks.identity import Identity, is_in_slurm_step, process_group_module, spawn_index

_MPI_JOB = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_JOBID", "PMI_KVSNAME", "PALS_APID")
# Ranks that one hand starts on one host come up within this many seconds of each other.
_TOGETHER = 60


def _name(moment: float, number: int) -> str:
    return f"run_{time.strftime('%Y%m%d_%H%M%S', time.localtime(moment))}_{number % 0x1000000:06x}"


def fresh() -> str:
    return _name(time.time(), int.from_bytes(os.urandom(3), "little"))


def _start_time(pid: int) -> float | None:
    try:
        with open(f"/proc/{pid}/stat") as stat, open("/proc/stat") as system:
            ticks = int(stat.read().rpartition(")")[2].split()[19])
            booted = next(int(line.split()[1]) for line in system if line.startswith("btime"))
        return booted + ticks / os.sysconf("SC_CLK_TCK")
    except (OSError, ValueError, StopIteration) as error:
        pass_on_interruption(error)
        return None


def _from_agent(key: str) -> str | None:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    try:
        from torch.distributed import TCPStore

        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = TCPStore(address, port, is_master=False, timeout=datetime.timedelta(seconds=5))
        return store.compare_set(key, "", fresh()).decode()
    except Exception as error:
        pass_on_interruption(error)
        return None


def _from_group(key: str, proposal: str) -> str | None:
    dist = process_group_module()
    try:
        return dist and dist.distributed_c10d._get_default_store().compare_set(key, "", proposal).decode()
    except Exception as error:
        pass_on_interruption(error)
        return None


def _from_scheduler(generation: int) -> str | None:
    env = os.environ
    mpi = next((env[name] for name in _MPI_JOB if env.get(name)), None)
    if env.get("SLURM_JOB_ID") and (mpi is None or "OMPI_COMM_WORLD_RANK" not in env):
        name = f"slurm_{env['SLURM_JOB_ID']}_{env.get('SLURM_STEP_ID', 0)}"
    elif mpi:
        name = f"mpi_{mpi}"
    else:
        return None
    return "run_" + re.sub(r"\W+", "_", name)[:100] + (f"_{generation}" if generation else "")


def _step_is_the_job() -> bool:
    """A shell under `srun --pty`, or a step of one task, may start one job after another under its id."""
    tasks = os.environ.get("SLURM_STEP_NUM_TASKS") or os.environ.get("SLURM_NTASKS")
    return is_in_slurm_step() and tasks != "1" and "SLURM_PTY_PORT" not in os.environ


def _from_spawner(index: int, generation: int) -> str | None:
    """Derive the id from the process that called mp.spawn, and from which of its calls this is."""
    parent, process = multiprocessing.parent_process(), multiprocessing.current_process()
    started = _start_time(parent.pid) if parent and parent.pid else None
    if started is None or parent is None:
        return None
    batch = process._identity[-1] - index
    return _name(started, zlib.crc32(f"{socket.gethostname()} {parent.pid} {batch} {generation}".encode()))


def _link_once(path: str, text: str) -> str:
    """Return what the first process to come here said. A symbolic link is made whole or not at all."""
    with contextlib.suppress(FileExistsError):
        os.symlink(text, path)
    return os.readlink(path)


def _from_siblings(me: Identity, generation: int) -> str | None:
    """Agree through this host's temporary folder, for ranks that one parent started by hand."""
    env = os.environ
    job = (os.getppid(), env.get("MASTER_ADDR"), env.get("MASTER_PORT"), me.world_size, generation)
    started = _start_time(os.getpid()) or time.time()
    folder = os.path.join(tempfile.gettempdir(), f"easy-debug-{os.getuid()}")
    try:
        os.makedirs(folder, mode=0o700, exist_ok=True)
        if os.lstat(folder).st_uid != os.getuid():
            return None
        for number in itertools.count():
            stem = f"{folder}/{zlib.crc32(repr(job).encode()):08x}-{number}"
            run_id, since = _link_once(stem, f"{fresh()} {started}").split()
            mine = f"{os.getpid()} {started}"
            if abs(started - float(since)) < _TOGETHER and _link_once(f"{stem}-{me.rank}", mine) == mine:
                return run_id
    except (OSError, ValueError) as error:
        pass_on_interruption(error)
    return None


def agree(me: Identity, generation: int, earlier: str | None = None) -> tuple[str, bool]:
    """Return the id, and whether it is final. If not, ask again once the process group is up."""
    key = f"easy_debug/run_id/{generation}"
    if agreed := _from_agent(key):
        return agreed, True
    if me.world_size == 1:
        return earlier or fresh(), False
    index = spawn_index()
    if index is None and "RANK" not in os.environ and (scheduled := _from_scheduler(generation)):
        return scheduled, True
    local = earlier or (_from_siblings(me, generation) if index is None else _from_spawner(index, generation))
    if agreed := _from_group(key, local or fresh()):
        return agreed, True
    if earlier is None and index is None:
        # Not final, since a rank that first asks once the group is up proposes another.
        if _step_is_the_job() and (scheduled := _from_scheduler(generation)):
            return scheduled, me.told_by == "group"
        if local is None or not _is_one_host():
            warn(
                "the ranks have no way yet to agree on a run id, so each host may get its own folder. "
                "Set EASY_DUMP_RUN_ID, or join the folders with `easy-debug merge --run-id NAME`."
            )
    return local or fresh(), me.told_by == "group"


def _is_one_host() -> bool:
    address = os.environ.get("MASTER_ADDR", "")
    return address in ("localhost", "::1") or address.startswith("127.")
