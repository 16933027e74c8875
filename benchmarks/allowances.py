"""Measures what each allowance of the judge has to explain in correct runs.

python benchmarks/allowances.py FOLDER     of the runs that `mutation.py --keep FOLDER` has left
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

from architectures import ARCHITECTURES
from mutation import correct_trials

import easy_debug as ed
from easy_debug.analysis.judging import holding
from easy_debug.analysis.judging.budget import Allowance, Budget
from easy_debug.analysis.judging.judge import Judge
from easy_debug.analysis.judging.step_context import StepContext

# Those whose runs are absent are skipped.
_SEEDS = range(100)
needed: Counter[Allowance] = Counter()
largest: dict[Allowance, float] = {}


def note(error: float, budget: Budget) -> None:
    """An allowance is needed where the others do not explain an error that has passed."""
    for allowance, amount in budget.parts.items() if error <= budget.limit else ():
        others = (budget.limit / budget.margin) ** 2 - amount**2
        if (left := (error / budget.margin) ** 2 - others) > 0:
            needed[allowance] += 1
            largest[allowance] = max(largest.get(allowance, 0.0), math.sqrt(left))


def noting_rule(judge: Judge, *arguments: Any, rule: Any = Judge.rule) -> Any:
    ruling = rule(judge, *arguments)
    if not ruling.drifted:
        note(ruling.error, ruling.budget)
    return ruling


def noting_slope(
    ruling: Any, measured: Any, budget: Budget, *more: Any, test: Any = holding.by_slope, **flags: Any
) -> Any:
    ruling = test(ruling, measured, budget, *more, **flags)
    note(abs(measured.difference.slope), budget)
    return ruling


def column(comparisons: list[dict[str, Path]]) -> dict[Allowance, str]:
    needed.clear()
    largest.clear()
    with mock.patch.object(Judge, "rule", noting_rule), mock.patch.object(holding, "by_slope", noting_slope):
        for runs in comparisons:
            ed.compare_runs(**runs)
    return {allowance: f"{largest[allowance]:.2g} ({count:,})" for allowance, count in needed.items()}


def main(root: Path) -> None:
    trials = [trial for name in ARCHITECTURES for trial in correct_trials(name, _SEEDS)]
    kept = [(level, job, baseline) for level in root.iterdir() for _, job, baseline in trials]
    plain, with_third = [], []
    for level, job, baseline in kept:
        if (level / job.folder).exists():
            plain.append({"source": level / job.folder, "baseline": level / baseline.folder})
            if job.layout == "micro-batches":
                with_third.append(plain[-1] | {"noise": level / job._replace(layout="fsdp2").folder})
    columns = [column(plain), column(with_third)]
    with mock.patch.object(StepContext, "incoming", lambda *_: None):
        columns.append(column(plain))
    print("The largest error that each allowance explained, and how many values needed it.\n")
    print("| Allowance | As recorded | With --noise | With the producers withheld |\n|---|---|---|---|")
    for allowance in Allowance:
        print(f"| {allowance.words} | {' | '.join(cells.get(allowance, '') for cells in columns)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
