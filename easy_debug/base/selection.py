"""Sets of steps or ranks, and name patterns."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from easy_debug.base.errors import EasyDebugError

_OPEN = 2**63


@dataclass(frozen=True)
class Selection:
    """Lists and inclusive ranges, such as `0,4-7`, `100-` and `*/50`."""

    text: str
    ranges: tuple[range, ...]

    @classmethod
    def parse(cls, text: str) -> Selection:
        ranges = []
        for part in text.split(","):
            match = re.fullmatch(r"\s*(?:\*|(\d+)\s*(?:(-)\s*(\d*))?)\s*(?:/\s*(0*[1-9]\d*))?\s*", part, re.ASCII)
            if not match:
                raise EasyDebugError(f"{text!r} is not a list of ranges; write it like 0,4-7 or 100- or */50")
            first, dash, last, every = match.groups()
            start = int(first or 0)
            is_open = not last and (dash or every or first is None)
            stop = _OPEN if is_open else int(last or start) + 1
            if stop <= start:
                raise EasyDebugError(f"the range {part.strip()!r} runs backwards; put the smaller number first")
            ranges.append(range(start, stop, int(every or 1)))
        return cls(text, tuple(ranges))

    @classmethod
    def of(cls, value: Any) -> Selection | None:
        """Take a number, numbers, or text; None selects everything."""
        if value is None or isinstance(value, Selection):
            return value
        if isinstance(value, str):
            return cls.parse(value) if value else cls("", ())
        if isinstance(value, range) and len(value) > 1 and value.step > 0 and value.start >= 0:
            return cls(f"{value[0]}-{value[-1]}/{value.step}", (value,))
        try:
            numbers = sorted({operator.index(n) for n in (value if isinstance(value, Iterable) else [value])})
        except TypeError:
            numbers = [-1]
        if numbers and numbers[0] < 0:
            raise EasyDebugError(f"{value!r} is not a rank or step; give numbers from 0, or text like '0,4-7'")
        return cls.of(pack_numbers(numbers))

    def __contains__(self, number: int) -> bool:
        return any(number in part for part in self.ranges)

    def starting_at(self, first: int) -> Selection:
        """Return those of its numbers that are at least `first`."""
        parts = (part[max(0, -((part.start - first) // part.step)) :] for part in self.ranges)
        return Selection(f"{self.text} from {first}", tuple(parts))

    def overlaps(self, first: int, last: int) -> bool:
        """Whether it holds any number from `first` to `last`."""
        for part in self.ranges:
            strides = max(0, -((part.start - first) // part.step))
            if (number := part.start + strides * part.step) <= last and number in part:
                return True
        return False


def selects(selection: Selection | None, number: int) -> bool:
    return selection is None or number in selection


def pack_numbers(numbers: Sequence[int]) -> str:
    """Write numbers in their order, with runs as `0-7` or `0-14/2`."""
    parts = []
    start = 0
    while start < len(numbers):
        end = start
        stride = numbers[start + 1] - numbers[start] if start + 1 < len(numbers) else 0
        while stride > 0 and end + 1 < len(numbers) and numbers[end + 1] - numbers[end] == stride:
            end += 1
        if stride == 1:
            parts.append(f"{numbers[start]}-{numbers[end]}")
        elif end - start >= 3:
            parts.append(f"{numbers[start]}-{numbers[end]}/{stride}")
        else:
            end = start
            parts.append(str(numbers[start]))
        start = end + 1
    return ",".join(parts)


@functools.lru_cache(maxsize=4096)
def unpack_numbers(text: str) -> tuple[int, ...]:
    return tuple(number for part in Selection.parse(text).ranges for number in part[: 1 << 20])


def name_numbers(noun: str, numbers: Iterable[int]) -> str:
    """Return "rank 2" or "ranks 0-1,3"."""
    ordered = sorted(set(numbers))
    text = pack_numbers(ordered)
    if len(text) > 48:
        text = f"{text[:40].rpartition(',')[0]},... ({len(ordered):,} in all)"
    return f"{noun}{'' if len(ordered) == 1 else 's'} {text}"


def name_ranks(ranks: Iterable[int]) -> str:
    return name_numbers("rank", ranks)


def lines_by_rank(texts: Mapping[int, str]) -> list[str]:
    """Give ranks with the same text one line, the smallest group first."""
    groups: dict[str, list[int]] = {}
    for rank, text in sorted(texts.items()):
        groups.setdefault(text, []).append(rank)
    return [
        f"{name_ranks(ranks)}: {text}" for text, ranks in sorted(groups.items(), key=lambda group: len(group[1]))
    ]


def parse_pattern(pattern: Any) -> re.Pattern[str]:
    """Take a regular expression, or several, of which any may match."""
    if isinstance(pattern, re.Pattern):
        return pattern
    if isinstance(pattern, (list, tuple, set)):
        pattern = "|".join(f"(?:{parse_pattern(part).pattern})" for part in pattern) or "(?!)"
    try:
        return re.compile(pattern)
    except (re.error, TypeError) as error:
        raise EasyDebugError(f"{pattern!r} is not a regular expression ({error}); .* matches anything") from None


def optional_pattern(pattern: Any) -> re.Pattern[str] | None:
    return None if pattern is None else parse_pattern(pattern)
