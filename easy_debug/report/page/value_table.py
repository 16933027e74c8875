"""The page's values as columns, in which each text and each tensor is a number."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from easy_debug.analysis.findings.values import State, Tensor, Value, Values
from easy_debug.report.page.plain import changes, clean, size
from easy_debug.report.wording import budgets
from easy_debug.schema.roles import Role

_ROLES = {role: number for number, role in enumerate(Role)}


def _chosen(values: Values, linked: set[Value], most: int) -> tuple[list[Value], int]:
    """Return those that fit, and the number of the rest. What other views lead to goes first, and then each output."""
    others = [value for value in values if value not in linked]
    if len(others) > most:
        upstream = {(tensor, value.step) for value in linked for tensor in value.producers}
        others.sort(
            key=lambda value: (
                (value.tensor, value.step) not in upstream,
                value.tensor[0].role is not Role.OUTPUT,
                value.state <= State.CLOSE,
                value.order,
            )
        )
    kept = sorted([*linked, *others[:most]], key=lambda value: (value.step or 0, value.order))
    return kept, values.dropped + sum(value.count for value in others[most:])


class ValueTable:
    def __init__(self, values: Values, linked: Iterable[Value | None], most: int):
        self._values, self._unlisted = _chosen(values, set(filter(None, linked)), most)
        self._numbers = {value: number for number, value in enumerate(self._values)}
        self._texts: dict[str, int] = {"": 0}
        self._tensors: dict[Tensor, int] = {}

    def number(self, value: Value | None) -> int | None:
        return None if value is None else self._numbers[value]

    def _text(self, text: str | None) -> int:
        return self._texts.setdefault(text or "", len(self._texts))

    def _tensor(self, tensor: Tensor) -> int:
        return self._tensors.setdefault(tensor, len(self._tensors))

    def _offsets(self, tensors: Sequence[Tensor], own: int) -> list[int]:
        return [self._tensor(tensor) - own for tensor in tensors]

    def _value_columns(self) -> dict[str, Any]:
        values, text = self._values, self._text
        tensors = [self._tensor(value.tensor) for value in values]
        return {
            "tensor": changes(tensors),
            "step": [value.step for value in values],
            "state": [value.state for value in values],
            "count": [value.count for value in values],
            "error": [size(value.error) for value in values],
            "limit": [size(value.limit) for value in values],
            "ranks": [text(value.ranks) for value in values],
            "wrong_ranks": [text(value.wrong_ranks) for value in values],
            "type": [text(value.type_name) for value in values],
            "source": [text(value.line and value.line.label) for value in values],
            "code": [text(value.line and value.line.text) for value in values],
            "note": [text(value.note) for value in values],
            "budget": [text(budgets.describe(value.allowed) if value.allowed else "") for value in values],
            "producers": [self._offsets(value.producers, own) for value, own in zip(values, tensors)],
            "maybe": [self._offsets(value.maybe, own) for value, own in zip(values, tensors)],
        }

    def _tensor_columns(self) -> dict[str, Any]:
        sites = [site for site, _ in self._tensors]
        return {
            "role": [_ROLES[site.role] for site in sites],
            "name": changes([self._text(site.name) for site in sites]),
            "leaf": [self._text(leaf) for _, leaf in self._tensors],
            "lane": [self._text(site.lane) for site in sites],
            "micro": [site.micro for site in sites],
            "call": [site.call for site in sites],
        }

    def contents(self) -> dict[str, Any]:
        values, tensors = self._value_columns(), self._tensor_columns()
        ranks = {*values["ranks"], *values["wrong_ranks"]}
        return {
            "values": values,
            "tensors": tensors,
            # The script reads packed ranks, so they stay whole.
            "texts": [text if number in ranks else clean(text) for text, number in self._texts.items()],
            "states": [state.name.lower() for state in State],
            "roles": [
                {
                    "key": role.value,
                    "phase": role.phase,
                    "label": role.traits.label,
                    "is_freeform": role.traits.freeform,
                    "of_parameter": role.traits.of_parameter or role is Role.UPDATE,
                }
                for role in _ROLES
            ],
            "is_thinned": any(value.count > 1 for value in self._values),
            "unlisted_values": self._unlisted,
        }
