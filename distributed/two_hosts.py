"""One job on two hosts that share no disk, played by two torchrun agents with a dump root each.

Runs ddp_job.py with a fault on rank 3 and without, merges the hosts' folders, and names the fault both ways.
"""

import argparse
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

JOB = str(Path(__file__).with_name("ddp_job.py"))
HOSTS = ("host_a", "host_b")


def launch(folder: str, experiment: str, *arguments: str) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    agents = []
    for number, host in enumerate(HOSTS):
        settings = {"ENABLE_EASY_DUMP": "1", "EASY_DUMP_ROOT": f"{folder}/{host}", "EASY_DUMP_PATH": experiment}
        torchrun = f"torch.distributed.run --nnodes 2 --nproc-per-node 2 --node-rank {number} --master-port {port}"
        command = [sys.executable, "-m", *torchrun.split(), JOB, *arguments]
        agents.append(subprocess.Popen(command, env=os.environ | settings | {"OMP_NUM_THREADS": "1"}))
    try:
        if any(agent.wait(300) for agent in agents):
            sys.exit("the job failed")
    finally:
        for agent in agents:
            agent.terminate()


def easy_debug(expected: int, *arguments: str) -> None:
    print(f"\n$ easy-debug {shlex.join(arguments)}", flush=True)
    if (status := subprocess.run([sys.executable, "-m", "easy_debug", *arguments]).returncode) != expected:
        sys.exit(f"the command ended with status {status}, not {expected}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=time.strftime("logs/demo_%Y%m%d_%H%M%S"))
    folder = parser.parse_args().folder
    for experiment, arguments in (("baseline", ()), ("faulty", ("--fault-rank", "3"))):
        print(f"\n# The {experiment} job: 4 ranks on 2 hosts", flush=True)
        launch(folder, experiment, *arguments)
        easy_debug(
            0, "merge", *(f"{folder}/{host}/{experiment}" for host in HOSTS), "-o", f"{folder}/{experiment}"
        )
    easy_debug(1, "compare", "--across-ranks", f"{folder}/faulty")
    easy_debug(1, "compare", f"{folder}/faulty", f"{folder}/baseline", "--html", f"{folder}/report.html")
    print(f"\nThe same report as a page: {folder}/report.html")


if __name__ == "__main__":
    main()
