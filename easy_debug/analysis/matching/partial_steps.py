"""At level auto, most steps have the records of few tensors. What one side then lacks is not missing."""

from __future__ import annotations

from dataclasses import replace

from easy_debug.analysis.matching.step_of_one_run import Side, Sides
from easy_debug.base.text import count
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role


def _is_partial(side: Side) -> bool:
    return side.facts.auto and any(
        stored.record.partial for own in side.by_rank.values() for stored in own.values()
    )


def _is_in_each_step(record: Record) -> bool:
    is_evaluation = record.is_eval and record.role is Role.INPUT
    return record.is_lasting and not is_evaluation and record.role is not Role.RNG


def _narrowed(side: Side) -> Side:
    by_rank = {
        rank: {site: stored for site, stored in own.items() if _is_in_each_step(stored.record)}
        for rank, own in side.by_rank.items()
    }
    return replace(side, by_rank=by_rank)


class PartialSteps:
    def __init__(self) -> None:
        self.steps: list[int] = []

    def narrowed(self, step: int, sides: Sides) -> Sides:
        if not any(map(_is_partial, sides)):
            return sides
        self.steps.append(step)
        return _narrowed(sides[0]), _narrowed(sides[1])

    def notes(self) -> list[str]:
        what = "only the batch, the loss, the optimizer's settings and dumps were compared"
        return [f"level auto: in {count(len(self.steps), 'step')}, {what}"] if self.steps else []
