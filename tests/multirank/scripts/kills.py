"""Kills writers and merges at seeded moments, and checks what is left. Forks, as starting Python is slow."""

import contextlib
import io
import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import numpy as np

import easy_debug as ed
import easy_debug.capture.probes.dump
import easy_debug.cli.merge
from easy_debug.cli.main import main

KILLS = 110
dice = random.Random(0)


def value(number):
    return np.full(1 + number % 3 * 40_000, number)


def killed(work, seconds):
    """Return whether `work` was still running, and the bytes that it acknowledged with."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        work(lambda: os.write(writing, b"."))
        os._exit(0)
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        first = pipe.read(1)
        time.sleep(dice.uniform(0, seconds))
        os.kill(pid, signal.SIGKILL)
        return os.WIFSIGNALED(os.waitpid(pid, 0)[1]), len(first + pipe.read())


def write(acknowledge, count=10**6):
    for number in range(count):
        ed.easy_dump(value(number), "x", number)
        acknowledge()


def whole_records(folder):
    records = ed.open_run(folder).records()
    assert all(np.array_equal(record.load(), value(record.step)) for record in records)
    return len(records)


def merge(acknowledge=int):
    acknowledge()
    with contextlib.redirect_stdout(io.StringIO()):
        return main(["merge", "logs/default/source", "-o", "merged"])


counts = {"writers killed": 0, "merges killed": 0, "records": 0}
for number in range(KILLS):
    os.environ["EASY_DUMP_RUN_ID"] = str(number)
    died, acknowledged = killed(write, 0.015)
    assert acknowledged <= whole_records(f"logs/default/{number}") <= acknowledged + 1
    assert not any("damaged" in warning for warning in ed.check(f"logs/default/{number}").warnings)
    counts["writers killed"] += died
    counts["records"] += acknowledged
    shutil.rmtree(f"logs/default/{number}")

os.environ["EASY_DUMP_RUN_ID"] = "source"
write(int, 30)
ed.reset_run_id()
start = time.monotonic()
merge()
duration = time.monotonic() - start
while counts["merges killed"] < KILLS:
    shutil.rmtree("merged")
    counts["merges killed"] += killed(merge, 1.5 * duration)[0]
    if list(Path().glob("merged/index-*")):
        whole_records("merged")
    assert merge() == 0 and whole_records("merged") == 30 and not list(Path().glob("merged/.*.tmp"))
print(json.dumps(counts))
