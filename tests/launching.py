"""Starts real processes, under a time-out."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

PROJECT = Path(__file__).parent.parent
SCRIPTS = Path(__file__).parent / "multirank" / "scripts"
STARTUP = Path(__file__).parent / "startup"
TIME_OUT = 400


def common_environment():
    folders = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    return os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": folders}


def environment(**settings):
    return common_environment() | {"ENABLE_EASY_DUMP": "1"} | {key: str(value) for key, value in settings.items()}


def script(source, name="job.py"):
    Path(name).write_text(textwrap.dedent(source))
    return name


def torchrun(world, *flags):
    return ["-m", "torch.distributed.run", f"--nproc-per-node={world}", *(flags or ["--standalone"])]


@contextlib.contextmanager
def started(*arguments, cwd=None, executable=sys.executable, **settings):
    command = [executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(
        command, cwd=cwd, env=environment(**settings), text=True, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()  # Torchrun passes this on to its workers.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(40)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def finished(process, check=True):
    out, err = process.communicate(timeout=TIME_OUT)
    assert not check or process.returncode == 0, f"{out[-3000:]}\n{err[-6000:]}"
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def python(*arguments, check=True, cwd=None, **settings):
    with started(*arguments, cwd=cwd, **settings) as process:
        return finished(process, check)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result
