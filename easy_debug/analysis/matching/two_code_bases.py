"""Under --by-value, gives the baseline the source's names, and says what only one of them has."""

from __future__ import annotations

from easy_debug.analysis.by_value import recorded_weights
from easy_debug.analysis.by_value.modules import first_calls
from easy_debug.analysis.by_value.translation import Translation
from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.matching.compared_run import ComparedRun
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import some
from easy_debug.schema.roles import Role


def translation(runs: tuple[ComparedRun, ComparedRun], steps: list[int], outcome: Outcome) -> Translation:
    """It goes by the first step that both runs have."""
    step = next((step for step in steps if all(step - run.offset in run.run.steps for run in runs)), steps[0])
    source, baseline = (list(run.reader.read(step - run.offset)) for run in runs)
    other = recorded_weights.unsharded(baseline, runs[1].run.path, "Give the run of one process as the baseline.")
    target = recorded_weights.joined(source, runs[0].run.path, {whole.shape for whole in other.values()})
    calls = [first_calls(record for _, records in writers for record in records) for writers in (source, baseline)]
    found = Translation(target, other, (calls[0], calls[1]))
    if not found.weights.origins:
        raise EasyDebugError(
            f"no weight of {runs[0].run.path} equals one of {runs[1].run.path} at step {step}. "
            "--by-value needs both to start from the same checkpoint."
        )
    outcome.weight_map = found.weights.describe()
    lone = []
    alone = found.weights.only_in_target(), found.weights.only_in_other()
    for which, names, writers in zip(Which, alone, (source, baseline)):
        trained = {record.name for _, records in writers for record in records if record.role is Role.PARAM}
        if names := [name for name in names if name in trained]:
            lone.append(f"only the {which.noun} has the values of {some(names, 5)}")
    for text in lone:
        outcome.warn(text)
    # A head that only one side has explains other outputs. Nothing else does.
    if not found.pairs_outputs and len(lone) != 1:
        outcome.cannot_judge(
            "the two models return nothing of the same shape, so their last steps were not compared"
        )
    return found
