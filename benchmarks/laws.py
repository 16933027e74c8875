"""What the laws of a training step add to `check`. As a script, it is the job that is checked."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from timing import peak_megabytes, ratio, show

import easy_debug as ed
from easy_debug.analysis.engine import registry
from easy_debug.analysis.engine.law_rule import LawRule

STEPS = 1000


def _train() -> None:
    sys.path.append(str(Path(__file__).resolve().parent.parent / "distributed"))
    import torch
    from jobs import Ddp

    class Clipped(Ddp):
        steps = int(sys.argv[1])

        def update(self, step: int) -> None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            super().update(step)

    torch.distributed.init_process_group("gloo")
    Clipped().run()
    torch.distributed.destroy_process_group()


def _record(steps: int) -> str:
    settings = {"ENABLE_EASY_DUMP": "1", "EASY_DUMP_LEVEL": "fingerprint", "EASY_DUMP_PATH": str(steps)}
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    subprocess.run([*launcher, __file__, str(steps)], env=os.environ | settings, check=True, capture_output=True)
    return f"logs/{steps}"


def laws() -> None:
    short, long = _record(STEPS // 4), _record(STEPS)
    others = {code: rule for code, rule in registry.all_rules().items() if not issubclass(rule, LawRule)}

    def without_laws() -> None:
        with mock.patch.object(registry, "all_rules", lambda: others):
            ed.check(long).assert_ok()

    name = f"`check` on {STEPS:,} steps of two ranks, against the same without the laws"
    ratio(name, 1.5, lambda: ed.check(long, strict=True).assert_ok(), without_laws, 3)
    peaks = [peak_megabytes("check", run) for run in (short, long)]
    show(
        f"Its peak memory at {STEPS // 4} and at {STEPS:,} steps", f"{peaks[0]:.0f} and {peaks[1]:.0f} MB", "flat"
    )


if __name__ == "__main__":
    _train()
