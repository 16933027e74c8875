"""Runs the gallery of faults and of correct jobs.

python distributed/gallery.py                      list them
python distributed/gallery.py bias-added-twice     run one, and show the report
python distributed/gallery.py score                run all: faults located, and false alarms
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import faults
import jobs
import torch
import torch.distributed as dist
from jobs import Job
from laws import BROKEN_LAWS
from unusual_loops import UNUSUAL

import easy_debug as ed

PRECISIONS, OPTIMIZERS = ("float32", "bfloat16", "autocast"), ("SGD", "AdamW")
FAULTS, CORRECT = faults.FAULTS | BROKEN_LAWS, jobs.CORRECT | UNUSUAL

# The faults that lie in the data, its generators, the loss, a metric or the schedule, which `verify` takes from the job.
OUTSIDE_VERIFY = {
    *(
        "same-data",
        "no-set-epoch",
        "epoch-reset",
        "epoch-skipped",
        "repeated-batch",
        "same-dropout",
        "one-generator",
    ),
    *("mean-of-means", "mixed-metrics", "spike"),
}
# Where `verify` finds the cause of what a law sees later or elsewhere.
CAUSES = {
    "no-gradient": ("grad", "blocks.0.inner.norm1.weight", 0),
    "not-optimized": ("update", "embed.weight", 0),
    "stale-master": ("update", "embed.weight", 0),
    "dead-layer": ("update", "blocks.1.mlp.up.bias", 1),
}


class Case(NamedTuple):
    """`role` is "correct", "faulty", or "baseline" for the job that the named one must equal."""

    name: str
    role: str
    precision: str
    optimizer: str

    @property
    def job(self) -> Any:
        job = CORRECT.get(self.name) or FAULTS[self.name].job
        return job.single if self.role == "baseline" else job

    @property
    def folder(self) -> str:
        stem = self.job.__qualname__ if self.role == "baseline" else f"{self.name}-{self.role}"
        return f"{stem}-{self.precision}-{self.optimizer}"

    @property
    def baselines(self) -> list[Case]:
        """The single process in the same precision, and for a correct run that in float32 too."""
        precisions = {self.precision, "float32" if self.role == "correct" else self.precision}
        return [self._replace(role="baseline", precision=p) for p in sorted(precisions) if self.job.single]


def train(root: str, cases: list[Case]) -> None:
    """Run cases one after another in this process. With a root, each records into a folder of its own."""
    torch.set_num_threads(1)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        dist.init_process_group("gloo")
    for case in cases:
        os.environ.update(EASY_DUMP_ROOT=root, EASY_DUMP_PATH=case.folder)
        ed.reset_run_id()
        ed.set_step(0)
        job: Job = case.job(case.precision, case.optimizer, case.role == "faulty")
        job.run()
        # A digest of the trained weights, to show that recording changed nothing.
        weights = [
            getattr(p.data, "_local_tensor", p.data).float().numpy().tobytes() for p in job.model.parameters()
        ]
        with open(f"{root}/{case.folder}.rank{job.rank}.weights", "w") as file:
            file.write(hashlib.sha256(b"".join(weights)).hexdigest())
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def record(root: str, cases: Iterable[Case], level: str | None = "tensor") -> None:
    """Launch the cases and their baselines, one torchrun for each world size. With no level, record nothing."""
    unique = {its.folder: its for case in cases for its in (case, *case.baselines)}.values()
    os.makedirs(root, exist_ok=True)
    environment = os.environ | {
        "ENABLE_EASY_DUMP": str(int(bool(level))),
        "EASY_DUMP_LEVEL": level or "",
        "OMP_NUM_THREADS": "1",
    }
    for world in sorted({case.job.world for case in unique}):
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={world}"] * (world > 1)
        plan = json.dumps([case for case in unique if case.job.world == world])
        command = [sys.executable, *launcher, __file__, "train", "--folder", root, "--plan", plan]
        subprocess.run(command, env=environment, check=True, timeout=1500)


def reports(root: str, case: Case) -> list[Any]:
    """Return the report of `check`, and that against each baseline."""
    run = f"{root}/{case.folder}"
    return [ed.check(run), *(ed.compare_runs(run, f"{root}/{baseline.folder}") for baseline in case.baselines)]


def verified(root: str, case: Case) -> Any:
    """Return the report of `verify`, against the job without its fault, in one process and from another seed."""
    return ed.verify(f"{root}/{case.folder}", *case.job("float32", case.optimizer).reference())


def diagnosis(root: str, case: Case) -> Any:
    run = f"{root}/{case.folder}"
    return ed.check(run) if FAULTS[case.name].alone else ed.compare_runs(run, f"{root}/{case.baselines[0].folder}")


def is_located(name: str, report: Any) -> bool:
    fault, first = FAULTS[name], report.first
    if fault.phase == "warning":
        return any(fault.name in warning for warning in report.warnings)
    if fault.is_suspicion:
        first = None if first else next((each for each in report.suspicions if each.code == name), None)
    if first is not None and name in BROKEN_LAWS and first.code != name:
        return False
    return first is not None and (first.phase, first.name, first.step) == (fault.phase, fault.name, fault.step)


def is_located_by_verify(name: str, report: Any) -> bool:
    fault = FAULTS[name]
    first = report.first or next(iter(report.suspicions if fault.is_suspicion else ()), None)
    place = CAUSES.get(name, (fault.phase, fault.name, fault.step))
    return first is not None and (first.phase, first.name, first.step) == place


def is_quiet(case: Case, report: Any) -> bool:
    is_suspected = case.job.is_plain and bool(report.suspicions)
    return report.ok and not is_suspected and not any("same generator state" in each for each in report.warnings)


def fault_cases(role: str, names: Iterable[str] = FAULTS) -> list[Case]:
    return [Case(name, role, FAULTS[name].precision, "AdamW") for name in names]


def unusual_cases() -> list[Case]:
    return [Case(name, "correct", "float32", "AdamW") for name in UNUSUAL]


def correct_cases() -> list[Case]:
    return [
        Case(name, "correct", *rest) for name, *rest in itertools.product(jobs.CORRECT, PRECISIONS, OPTIMIZERS)
    ]


def found_alone(root: str, case: Case) -> str:
    """Return what `check` makes of a fault with no baseline, or "" if nothing."""
    report = ed.check(f"{root}/{case.folder}")
    if report.findings or report.suspicions:
        return "finding" if report.findings else "suspicion"
    return "warning" if is_located(case.name, report) else ""


def score(root: str, level: str) -> int:
    faulty, correct = fault_cases("faulty"), fault_cases("correct") + correct_cases() + unusual_cases()
    record(root, faulty + correct, level)
    located, alone = 0, Counter()
    for case in faulty:
        report = diagnosis(root, case)
        located += is_located(case.name, report)
        alone[found := found_alone(root, case)] += 1
        first = next(iter([*report.findings, *report.suspicions]), None)
        said = first.headline if first else "; ".join(report.warnings)[:100]
        print(f"{'located' if is_located(case.name, report) else 'MISSED':8} {case.name:22} {found:10} {said}")
    alarms = [(case, report) for case in correct for report in reports(root, case) if not is_quiet(case, report)]
    for case, report in alarms:
        print(f"\nfalse alarm on {case.folder}:\n{report}")
    print(
        f"\nlevel {level}: {located} of {len(faulty)} faults located; {len(alarms)} false alarms on {len(correct)} correct runs"
    )
    print(
        f"with no baseline, check finds {len(faulty) - alone['']} of the {len(faulty)}: "
        + ", ".join(f"{alone[kind]} as a {kind}" for kind in ("finding", "suspicion", "warning"))
    )
    has_verify_failed = level == "tensor" and score_verify(root, faulty, correct)
    return int(located < len(faulty) or bool(alarms) or has_verify_failed)


def score_verify(root: str, faulty: list[Case], correct: list[Case]) -> bool:
    """Return whether it missed a fault or raised a false alarm."""
    inside = [case for case in faulty if case.name not in OUTSIDE_VERIFY]
    missed = [case for case in inside if not is_located_by_verify(case.name, verified(root, case))]
    alarms = [case for case in correct if not is_quiet(case, verified(root, case))]
    for case in missed + alarms:
        print(f"\nverify is wrong on {case.folder}:\n{verified(root, case)}")
    print(
        f"verify locates {len(inside) - len(missed)} of the {len(inside)} faults in modules, state, reductions and updates; "
        f"{len(alarms)} false alarms on {len(correct)} correct runs"
    )
    return bool(missed or alarms)


def show(root: str, arguments: argparse.Namespace) -> int:
    name = arguments.name
    role = "faulty" if name in FAULTS and not arguments.twin else "correct"
    case = Case(
        name,
        role,
        arguments.precision or (FAULTS[name].precision if name in FAULTS else "float32"),
        arguments.optimizer,
    )
    record(root, [case], arguments.level)
    print(f"\n{name}: {case.job.__doc__ or 'a correct run'}")
    commands = [
        f"check {root}/{case.folder}",
        *(f"compare {root}/{case.folder} {root}/{b.folder}" for b in case.baselines),
    ]
    for command, report in zip(commands, reports(root, case)):
        print(f"\n$ easy-debug {command}\n{report}")
    if arguments.level == "tensor":
        print(f"\n>>> ed.verify({f'{root}/{case.folder}'!r}, model, optimizer)\n{verified(root, case)}")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", nargs="?", choices=[*FAULTS, *CORRECT, "score", "train"], metavar="NAME")
    parser.add_argument("--twin", action="store_true", help="run a fault's job without the fault")
    parser.add_argument("--level", default="tensor", choices=("tensor", "fingerprint", "auto"))
    parser.add_argument("--precision", choices=PRECISIONS)
    parser.add_argument("--optimizer", default="AdamW", choices=OPTIMIZERS)
    parser.add_argument("--folder", help="keep the runs here; by default logs/gallery, and nowhere for the score")
    parser.add_argument("--plan", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.name is None:
        print("\n".join(f"{name:22} {fault.job.__doc__}" for name, fault in FAULTS.items()))
        print(f"\ncorrect: {', '.join(CORRECT)}")
    elif arguments.name == "train":
        train(arguments.folder, [Case(*case) for case in json.loads(arguments.plan)])
    elif arguments.name == "score":
        with tempfile.TemporaryDirectory() as scratch:
            return score(arguments.folder or scratch, arguments.level)
    else:
        return show(arguments.folder or "logs/gallery", arguments)
    return 0


if __name__ == "__main__":
    sys.exit(main())
