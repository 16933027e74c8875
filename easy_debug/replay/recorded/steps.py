"""The steps of a run that can be replayed, one after another, and why a run has none."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from easy_debug.analysis.by_value.translation import Translation
from easy_debug.analysis.laws.ledger import Ledger, Update
from easy_debug.analysis.laws.process_step import ProcessStep
from easy_debug.analysis.matching.compared_run import chosen_attempt
from easy_debug.analysis.options import Options
from easy_debug.analysis.timeline import completeness
from easy_debug.analysis.timeline.kept_step import jobs_command, kept_steps, why_not_replayable
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import selects
from easy_debug.replay.recorded.mixing import Mixing
from easy_debug.replay.recorded.model_step import ModelStep, RecordedModel
from easy_debug.replay.recorded.models import RecordedModels
from easy_debug.schema.levels import WHOLE_STEPS, Level
from easy_debug.schema.roles import Role
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.step_reader import StepReader, Writers


class Step(NamedTuple):
    number: int
    models: list[ModelStep]
    # What each model began its next training with, and what the laws make of this step's gradients.
    following: dict[RecordedModel, ModelStep]
    updates: list[Update]


def is_whole(step: ModelStep) -> bool:
    """Whether the run has the values of its weights and of its calls' inputs."""
    weights = [stored for records in step.held[Role.PARAM].values() for stored in records]
    entries = [stored for each in step.passes for stored in each.entry.records]
    return bool(weights and entries) and all(
        stored.stored(leaf).has_value and not stored.origin.was_dropped(stored.record)
        for stored in (*weights, *entries)
        for leaf in stored.leaves
        if leaf.size
    )


def how_to_record(run: Run) -> str:
    launcher = f"torchrun --nproc-per-node {run.world_size} -m easy_debug" if run.world_size > 1 else "easy-debug"
    return f"{launcher} run --level tensor --steps 0-1 {jobs_command(run)}"


class Steps:
    def __init__(self, run: Run, options: Options):
        self.attempt = chosen_attempt(run, options)
        run = run.only(self.attempt)
        self.run, self._options = run, options
        self.numbers = [step for step in run.steps_with_extras if selects(options.steps, step)]
        if message := completeness.why_no_step_matches(run.steps_with_extras, options.steps):
            raise EasyDebugError(message)
        self.kept = [step for step in kept_steps(run)[:1] if selects(options.steps, step)]
        # Those of them that cannot be replayed, and why.
        self.obstacles = {step: reason for step in self.kept if (reason := why_not_replayable(run, step))}
        if any(index.facts.auto for index in run.indexes):
            # No later step is whole, and there may be very many.
            first = run.steps_with_extras[:WHOLE_STEPS]
            asked = options.steps is not None
            self.numbers = [step for step in self.numbers if step in first or (asked and step not in self.kept)]
        self._models = RecordedModels(options, run)
        self.repeated: list[int] = []
        self._mixing = Mixing(run)
        self._translation: Translation | None = None

    def first_writers(self) -> Writers:
        """Return the run's first step, whatever steps are to be verified."""
        first = self.run.steps_with_extras[0]
        return list(StepReader(self.run, [first], None, self.attempt).read(first))

    def translate(self, translation: Translation) -> None:
        """From here on, records have the reference's names and shapes."""
        self._translation, self._models = translation, RecordedModels(self._options, self.run)

    def _translated(self, writers: Writers) -> Writers:
        by = self._translation
        return [(index, by.records(index, records)) for index, records in writers] if by else writers

    def first_of_each_model(self) -> list[ModelStep]:
        """Return the first step that can be replayed. Training goes before evaluation."""
        for step in self:
            if whole := [each for each in step.models if is_whole(each)]:
                return list(
                    {each.model: each for each in sorted(whole, key=lambda each: not each.is_eval)}.values()
                )
        if kept := self.kept_models():
            return kept
        if self.obstacles:
            number, reason = min(self.obstacles.items())
            raise EasyDebugError(f"step {number} of {self.run.path} cannot be replayed: {reason}.")
        which = f" at --steps {self._options.steps.text}" if self._options.steps else ""
        raise EasyDebugError(
            f"{self.run.path} has no whole weights and inputs of a model{which}, and verify needs them. "
            f"Record them with: {how_to_record(self.run)}"
        )

    def kept_models(self) -> list[ModelStep]:
        """Return what was written because a step went wrong. A large model's replicas leave its weights to one."""
        found = []
        for number in (each for each in self.kept if each not in self.obstacles):
            writers = self._translated(StepReader(self.run, [number], None, self.attempt).read_kept(number))
            found += [each for each in self._models.steps(number, writers) if each.passes]
        for weights in (each.held[Role.PARAM] for each in found):
            for name, records in weights.items():
                weights[name] = [each for each in records if each.record.level is Level.TENSOR] or records
        return found

    def __iter__(self) -> Iterator[Step]:
        """An update is judged by the step after it, so that is read ahead."""
        recorded = set(self.run.steps_with_extras)
        wanted = sorted({later for step in self.numbers for later in (step, step + 1) if later in recorded})
        reader, ledger = StepReader(self.run, wanted, None, self.attempt), Ledger(self.run, self._options)
        self.repeated = reader.repeated
        last: dict[Index, int] = {}
        ahead: dict[int, tuple[Writers, list[ModelStep]]] = {}
        for number in self.numbers:
            for each in (number, number + 1):
                if each in recorded and each not in ahead:
                    writers = [writer for writer in reader.read_with_updates(each) if writer[0].worker is None]
                    if each not in self.numbers and any(record.partial for _, own in writers for record in own):
                        writers = []
                    ahead[each] = writers, self._models.steps(each, self._translated(writers))
            own, models = ahead.pop(number)
            for model in models:
                model.mixing, model.routing = (
                    self._mixing.lines(model.shares, routes) for routes in (False, True)
                )
            for index, records in own:
                ledger.take(ProcessStep(index, number, records, follows=last.get(index) == number - 1))
                last[index] = number
            ledger.end_step()
            following = {each.model: each for each in ahead.get(number + 1, ((), []))[1] if not each.is_eval}
            yield Step(number, models, following, ledger.updates)
            ahead = {each: ahead[each] for each in ahead if each in self.numbers}
