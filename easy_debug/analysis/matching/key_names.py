"""Gives the leaves of two values the names that they pair by, and picks those that the user asked for."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.findings.outcome import Outcome
from easy_debug.analysis.options import Options
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import some, suggestion
from easy_debug.tensors.trees import Path

# By dotted path: the keys that lead to a leaf, and its value.
Leaves = dict[str, tuple[Path, Any]]
_LONGEST_PREFIX = 3
# Each takes a pass over all keys.
_MOST_PREFIXES_TRIED = 200


def renamed(leaves: Leaves, options: Options) -> Leaves:
    old_names: dict[str, str] = {}
    for name in leaves:
        new = options.renamed(name)
        if old_names.setdefault(new, name) != name:
            raise EasyDebugError(
                f"--rename gives both {old_names[new]!r} and {name!r} the name {new!r}. Narrow its pattern."
            )
    return {new: leaves[name] for new, name in old_names.items()}


def _is_under(name: str, key: str) -> bool:
    return name == key or name.startswith(key + ".")


class _Prefix(NamedTuple):
    """Such as `module.`, which may stand inside a path: after the head `model.`."""

    head: str
    text: str

    def removed(self, name: str) -> str | None:
        start = self.head + self.text
        return self.head + name.removeprefix(start) if name.startswith(start) else None

    def added(self, name: str) -> str | None:
        return self.head + self.text + name.removeprefix(self.head) if name.startswith(self.head) else None


def _prefixes(names: list[str], other: Leaves) -> Iterator[_Prefix]:
    """Yield each part of a name without which the other side has it."""
    for name in names:
        parts = [f"{part}." for part in name.split(".")[:-1]]
        for start in range(len(parts)):
            for stop in range(start + 1, min(start + _LONGEST_PREFIX, len(parts)) + 1):
                prefix = _Prefix("".join(parts[:start]), "".join(parts[start:stop]))
                if prefix.removed(name) in other:
                    yield prefix


@dataclass
class Names:
    """Both sides' leaves."""

    sides: list[Leaves]
    options: Options
    # How a name reads, or would read, in the file that has a prefix.
    _prefixed: dict[str, str | None] = field(default_factory=dict)

    def _find_prefix(self, own: Leaves, other: Leaves) -> tuple[_Prefix, dict[str, str]] | None:
        """Find a wrapper's prefix, without which most of the keys under it pair, or most that the other side has."""
        alone = [name for name in own if name not in other]
        # Of `model` and `ema`, which both fit, --keys says which is meant.
        alone.sort(key=lambda name: not any(_is_under(name, key) for key in self.options.keys))
        others_alone = {name: leaf for name, leaf in other.items() if name not in own}
        for prefix in list(dict.fromkeys(_prefixes(alone, others_alone)))[:_MOST_PREFIXES_TRIED]:
            moved = {name: new for name in alone if (new := prefix.removed(name)) is not None}
            paired = sum(new in other for new in moved.values())
            if 2 * paired > min(len(moved), len(others_alone)) and own.keys().isdisjoint(moved.values()):
                return prefix, moved
        return None

    def remove_prefixes(self, outcome: Outcome) -> None:
        for which in Which:
            own, other = self.sides[which], self.sides[which.other]
            if found := self._find_prefix(own, other):
                prefix, moved = found
                self._prefixed |= {name: prefix.added(name) for name in other if name not in own}
                self._prefixed |= {new: name for name, new in moved.items()}
                self.sides[which] = {
                    moved.get(name, name): ((), leaf[1]) if name in moved else leaf for name, leaf in own.items()
                }
                outcome.warn(
                    f"the {which.noun}'s keys have the prefix {prefix.text!r}; they were paired without it"
                )
                outcome.inexact = f"the prefix {prefix.text!r}"

    def chosen(self, names: list[str]) -> list[str]:
        """A key may be spelled as in either file."""
        spellings = {name: {name, self._prefixed.get(name) or name} for name in names}
        wanted: set[str] = set() if self.options.keys else set(names)
        for key in self.options.keys:
            under = [name for name in names if any(_is_under(spelled, key) for spelled in spellings[name])]
            if not under:
                paths = [spelled.split(".") for both in spellings.values() for spelled in both]
                known = {".".join(path[:depth]) for path in paths for depth in (1, key.count(".") + 1)}
                hint = suggestion(key, known) or f" There are {some(sorted(known), 4)}."
                raise EasyDebugError(f"the key {key!r} is in neither file.{hint}")
            wanted.update(under)
        return [name for name in names if name in wanted and self.options.wants(name)]
