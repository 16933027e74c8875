"""What the user asked of a comparison."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import Selection, optional_pattern, parse_pattern
from easy_debug.tensors.difference import Bounds
from easy_debug.tensors.shards import Layout, parse_layout

Rules = tuple[tuple[re.Pattern[str], Any], ...]


def _rules(given: Any, flag: str, parse: Callable[[Any], Any]) -> Rules:
    """Take a mapping, or texts of the form PATTERN=VALUE."""
    pairs = []
    for item in (
        given.items() if isinstance(given, Mapping) else [given] if isinstance(given, str) else given or ()
    ):
        if isinstance(item, str):
            # Shard(dim=1) has an equals sign of its own.
            match = re.fullmatch(r"(.*)(?<!\(dim)=(.*)", item, re.DOTALL)
            if not match:
                raise EasyDebugError(f"{item!r} has no '='; write {flag}")
            item = match.groups()
        pairs.append((parse_pattern(item[0]), parse(item[1])))
    return tuple(pairs)


def _tolerance(value: Any) -> float:
    try:
        if float(value) >= 0:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise EasyDebugError(f"{value!r} is not a tolerance; give a number from 0 up, such as 1e-3")


def _matches(pattern: re.Pattern[str], name: str, leaf: str) -> bool:
    return bool(pattern.search(name) or (leaf and pattern.search(f"{name}.{leaf}" if name else leaf)))


@dataclass(frozen=True)
class Options:
    exact: bool = False
    bounds: Bounds | None = None
    tolerances: Rules = ()
    steps: Selection | None = None
    ranks: Selection | None = None
    include: re.Pattern[str] | None = None
    exclude: re.Pattern[str] | None = None
    layouts: Rules = ()
    renames: Rules = ()
    keys: tuple[str, ...] = ()
    attempt: int | None = None
    allow_pickle: bool = False
    workers: int = 1
    dask: str | None = None
    _matched: set[str] = field(default_factory=set, compare=False)

    @classmethod
    def of(
        cls,
        *,
        exact: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        tolerance: Any = None,
        steps: Any = None,
        ranks: Any = None,
        include: Any = None,
        exclude: Any = None,
        layout: Any = None,
        rename: Any = None,
        keys: Any = None,
        attempt: int | None = None,
        allow_pickle: bool = False,
        workers: int | None = None,
        dask: str | None = None,
    ) -> Options:
        """Take the command's flags, as keywords."""
        bounds = None if rtol is None and atol is None else (_tolerance(rtol or 0), _tolerance(atol or 0))
        if exact and (bounds or tolerance):
            raise EasyDebugError("--exact allows no tolerance; leave out one of them")
        if workers is not None and workers < 1:
            raise EasyDebugError(f"--workers {workers} is too few; give 1 or more")
        return cls(
            exact=exact,
            bounds=bounds,
            tolerances=_rules(tolerance, "--tolerance PATTERN=ERROR", _tolerance),
            steps=Selection.of(steps),
            ranks=Selection.of(ranks),
            include=optional_pattern(include),
            exclude=optional_pattern(exclude),
            layouts=_rules(layout, "--layout PATTERN=LAYOUT", parse_layout),
            renames=_rules(rename, "--rename PATTERN=NAME", str),
            keys=(keys,) if isinstance(keys, str) else tuple(map(str, keys or ())),
            attempt=attempt,
            allow_pickle=allow_pickle,
            workers=workers or 1,
            dask=dask,
        )

    def wants(self, name: str, leaf: str = "") -> bool:
        if self.include is not None and not _matches(self.include, name, leaf):
            return False
        return self.exclude is None or not _matches(self.exclude, name, leaf)

    def _first(self, rules: Rules, name: str, leaf: str) -> Any:
        for pattern, value in rules:
            if _matches(pattern, name, leaf):
                self._matched.add(pattern.pattern)
                return value
        return None

    def unmatched(self) -> list[str]:
        """Return a warning for each layout that nothing was given."""
        patterns = [pattern.pattern for pattern, _ in self.layouts if pattern.pattern not in self._matched]
        return [f"--layout {pattern!r} applied to nothing" for pattern in patterns]

    def layout(self, name: str, leaf: str) -> Layout | None:
        return self._first(self.layouts, name, leaf)

    def tolerance(self, name: str, leaf: str) -> float | None:
        return self._first(self.tolerances, name, leaf)

    def renamed(self, name: str) -> str:
        for pattern, replacement in self.renames:
            try:
                name = pattern.sub(replacement, name)
            except (re.error, IndexError) as error:
                raise EasyDebugError(f"--rename cannot put in {replacement!r}: {error}") from None
        return name
