"""Plants faults by program in five architectures, beside correct runs, and counts what is said of each.

python benchmarks/mutation.py                        all, with compare, at level tensor
python benchmarks/mutation.py --verify               with verify, against a model from another seed
python benchmarks/mutation.py gpt --keep FOLDER      record once, and judge again after each change to the judge
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
import transformers
from architectures import ARCHITECTURES
from mutants import LAYOUTS, OUTPUT_FAULTS, PARAMETER_FAULTS, Job, Place, Trainer, reference

import easy_debug as ed

SIZES = {"float32": (1e-4, 1e-3, 1e-2), "bfloat16": (5e-3, 1e-2, 2e-2, 5e-2, 0.2)}
SHARES_OF_UPDATE = (0.5, 1.0)
# bfloat16 is pure or under autocast, and is held against its own precision or float32.
PRECISIONS = {
    "float32": [("float32", "float32")],
    "bfloat16": [(own, other) for own in ("bfloat16", "autocast") for other in (own, "float32")],
}
OUTCOMES = ("located", "misplaced", "inconclusive", "passed")


class Trial(NamedTuple):
    dtype: str
    job: Job
    baseline: Job


def correct_trials(architecture: str, seeds: range) -> Iterator[Trial]:
    for seed, layout, dtype in itertools.product(seeds, LAYOUTS, PRECISIONS):
        for own, other in PRECISIONS[dtype]:
            job = Job(architecture, seed, own, layout, layout != "kernels")
            yield Trial(dtype, job, job.baseline(other))


def faulty_trials(architecture: str, seeds: range, draws: int) -> Iterator[Trial]:
    for dtype, fault, draw in itertools.product(SIZES, (*OUTPUT_FAULTS, *PARAMETER_FAULTS), range(draws)):
        for size in SHARES_OF_UPDATE if fault == "skipped update" else SIZES[dtype]:
            choose = random.Random(f"{architecture} {dtype} {fault} {size} {draw}").choice
            (own, other), layout = choose(PRECISIONS[dtype]), choose(LAYOUTS[:2])
            job = Job(architecture, choose(seeds), own, layout, layout != "kernels", fault, size, draw)
            yield Trial(dtype, job, job.baseline(other))


def record(root: Path, job: Job, level: str) -> Place | None:
    """Return where the fault lies, if there is one."""
    done = root / f"{job.folder}.json"
    if not done.exists():
        os.environ.update(ENABLE_EASY_DUMP="1", EASY_DUMP_ROOT=str(root), EASY_DUMP_PATH=".")
        ed.set_run_id(job.folder.replace(" ", "_"))
        ed.set_step(0)
        trainer = Trainer(job)
        trainer.train(level)
        ed.reset_run_id()
        if dist.is_initialized():
            dist.barrier()
        done.write_text(json.dumps(trainer.place))
        return trainer.place
    place = json.loads(done.read_text())
    return place and Place(*place)


def record_on_two_ranks(root: Path, jobs: set[Job], level: str) -> None:
    if lacking := sorted(job for job in jobs if not (root / f"{job.folder}.json").exists()):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", __file__]
        flags = ["--keep", str(root), "--level", level, "--plan", json.dumps(lacking)]
        subprocess.run([*launcher, *flags], check=True, timeout=1500, env=os.environ | {"OMP_NUM_THREADS": "1"})


def judge(root: Path, trial: Trial, arguments: argparse.Namespace) -> str | None:
    """Return the outcome. A correct run's is its exit status in words."""
    place = record(root, trial.job, arguments.level)
    source, baseline = (root / job.folder.replace(" ", "_") for job in (trial.job, trial.baseline))
    if arguments.verify:
        report, place = ed.verify(source, *reference(trial.job)), place and place.in_replay()
    else:
        record(root, trial.baseline, arguments.level)
        report = ed.compare_runs(source, baseline)
    if trial.job.fault and not arguments.keep:
        shutil.rmtree(source)
    if trial.job.fault and place is None:
        return None
    first = report.first
    outcome = "passed" if report.ok else "inconclusive" if first is None else "misplaced"
    if first is not None and (first.phase, first.name, first.step) == place:
        # With verify, any other finding is a false alarm.
        outcome = "misplaced" if arguments.verify and len(report.findings) > 1 else "located"
    if outcome != ("located" if place else "passed"):
        said = str(report).splitlines()[0][:150]
        print(f"{outcome}: {source.name} against {trial.baseline.precision}, {place}: {said}", file=sys.stderr)
    return outcome


def show(counts: Counter[tuple[bool, str, str, float, str]]) -> None:
    def cell(held_out: bool, *row: object) -> str:
        numbers = [counts[(held_out, *row, outcome)] for outcome in OUTCOMES]
        return " / ".join(map(str, numbers)) if any(numbers) else ""

    print(f"| Dtype | Fault | Size | Developed on: {' / '.join(OUTCOMES)} | Held out |\n|---|---|---|---|---|")
    for dtype, fault, size in sorted({key[1:4] for key in counts}):
        cells = " | ".join(cell(held_out, dtype, fault, size) for held_out in (False, True))
        print(f"| {dtype} | {fault or 'none'} | {size:.2%} | {cells} |")


def score(root: Path, arguments: argparse.Namespace) -> None:
    seeds, counts = range(arguments.first_seed, arguments.first_seed + arguments.seeds), Counter()
    for name in arguments.names or ARCHITECTURES:
        trials = [*correct_trials(name, seeds), *faulty_trials(name, seeds, arguments.draws)]
        if arguments.verify:  # It has no baseline whose precision could vary.
            trials = list({trial.job: trial for trial in trials}.values())
        trials = [trial for trial in trials if re.search(arguments.only, f"{trial.dtype} {trial.job.folder}")]
        record_on_two_ranks(root, {job for _, job, _ in trials if job.layout in LAYOUTS[2:]}, arguments.level)
        for trial in trials:
            if outcome := judge(root, trial, arguments):
                job = trial.job
                counts[ARCHITECTURES[name].is_held_out, trial.dtype, job.fault, job.size, outcome] += 1
    show(counts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="ARCHITECTURE", help=f"of {', '.join(ARCHITECTURES)}")
    parser.add_argument("--level", default="tensor", choices=("tensor", "fingerprint"))
    parser.add_argument("--seeds", type=int, default=3, help="of weights and data; each third trains with SGD")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--draws", type=int, default=3, help="places for each architecture, fault and size")
    parser.add_argument("--verify", action="store_true")
    parser.add_argument("--only", default="", metavar="PATTERN", help="such as 'bfloat16.*scale.*0.005'")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    parser.add_argument("--plan", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    if arguments.plan:
        dist.init_process_group("gloo")
        for job in json.loads(arguments.plan):
            record(arguments.keep, Job(*job), arguments.level)
        dist.destroy_process_group()
        return
    with tempfile.TemporaryDirectory() as scratch:
        root = (arguments.keep or Path(scratch)).resolve() / arguments.level
        root.mkdir(parents=True, exist_ok=True)
        score(root, arguments)


if __name__ == "__main__":
    main()
