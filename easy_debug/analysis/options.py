"""What the user asked of a comparison."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import Selection, optional_pattern, parse_pattern
from easy_debug.schema.layouts import Layout, parse_layout
from easy_debug.schema.record import Record
from easy_debug.tensors.difference import Bounds

ByPattern = tuple[tuple[re.Pattern[str], Any], ...]
Ignores = tuple[tuple[str, re.Pattern[str] | None], ...]


def _by_pattern(given: Any, flag: str, parse: Callable[[Any], Any]) -> ByPattern:
    """Take a mapping, or texts of the form PATTERN=VALUE."""
    if isinstance(given, str):
        given = [given]
    pairs = []
    for item in given.items() if isinstance(given, Mapping) else given or ():
        if isinstance(item, str):
            # Shard(dim=1) has an equals sign of its own.
            match = re.fullmatch(r"(.*)(?<!\(dim)=(.*)", item, re.DOTALL)
            if not match:
                raise EasyDebugError(f"{item!r} has no '='; write {flag}")
            item = match.groups()
        pairs.append((parse_pattern(item[0]), parse(item[1])))
    return tuple(pairs)


def _ignores(given: Any) -> Ignores:
    """Take texts of the form CODE or CODE=PATTERN, or a mapping of codes to patterns or None."""
    if given is None:
        return ()
    if isinstance(given, Mapping):
        return tuple((code, optional_pattern(pattern)) for code, pattern in given.items())
    texts = list(given) if isinstance(given, (list, tuple, set, frozenset)) else [given]
    if not all(isinstance(text, str) for text in texts):
        raise EasyDebugError(f"ignore={given!r} is not understood; give CODE, CODE=PATTERN, a list or a dict")
    parts = [text.partition("=") for text in texts]
    for code, equals, pattern in parts:
        if equals and not pattern:
            raise EasyDebugError(f"--ignore {code}= has no pattern; leave out the '=' to silence all of the rule")
    return tuple((code.strip(), parse_pattern(pattern) if equals else None) for code, equals, pattern in parts)


def _tolerance(value: Any) -> float:
    try:
        if float(value) >= 0:
            return float(value)
    except (TypeError, ValueError):
        pass
    raise EasyDebugError(f"{value!r} is not a tolerance; give a number from 0 up, such as 1e-3")


def as_flags(in_force: Mapping[str, Any]) -> str:
    return " ".join(
        f"--{flag} {shlex.quote(str(value))}"
        for flag, given in in_force.items()
        for value in (given if isinstance(given, list) else [given])
    )


def _pattern_texts(given: Any) -> list[str]:
    patterns = given if isinstance(given, (list, tuple, set)) else [given]
    return [parse_pattern(pattern).pattern for pattern in patterns if pattern is not None]


@dataclass
class _NamesMet:
    """What the filters on names have done with those that they were shown."""

    any: bool = False
    included: bool = False
    excluded: bool = False
    admitted: bool = False


@dataclass(frozen=True)
class Options:
    exact: bool = False
    strict: bool = False
    bounds: Bounds | None = None
    tolerances: ByPattern = ()
    steps: Selection | None = None
    ranks: Selection | None = None
    include: re.Pattern[str] | None = None
    exclude: re.Pattern[str] | None = None
    layouts: ByPattern = ()
    renames: ByPattern = ()
    by_value: bool = False
    keys: tuple[str, ...] = ()
    ignored: Ignores = ()
    attempt: int | None = None
    step_offset: int | None = None
    allow_pickle: bool = False
    workers: int = 1
    dask: str | None = None
    # The flags that narrow or loosen a verdict, as they were given.
    in_force: Mapping[str, Any] = field(default_factory=dict, compare=False)
    # Whether names are given as the source has them. Patterns are always written for the renamed ones.
    renames_first: bool = False
    _matched: set[str] = field(default_factory=set, compare=False)
    _met: _NamesMet = field(default_factory=_NamesMet, compare=False)

    @classmethod
    def of(
        cls,
        *,
        exact: bool = False,
        strict: bool = False,
        rtol: float | None = None,
        atol: float | None = None,
        tolerance: Any = None,
        steps: Any = None,
        ranks: Any = None,
        include: Any = None,
        exclude: Any = None,
        layout: Any = None,
        rename: Any = None,
        by_value: bool = False,
        keys: Any = None,
        ignore: Any = None,
        attempt: int | None = None,
        step_offset: int | None = None,
        allow_pickle: bool = False,
        workers: int | None = None,
        dask: str | None = None,
    ) -> Options:
        """Take the command's flags, as keywords."""
        bounds = None if rtol is None and atol is None else (_tolerance(rtol or 0), _tolerance(atol or 0))
        if exact and (bounds or tolerance):
            raise EasyDebugError("--exact allows no tolerance; leave out one of them")
        if by_value and rename:
            raise EasyDebugError(
                "--by-value does not go by names, so --rename would do nothing; leave out one of them"
            )
        if workers is not None and workers < 1:
            raise EasyDebugError(f"--workers {workers} is too few; give 1 or more")
        options = cls(
            exact=exact,
            strict=strict,
            bounds=bounds,
            tolerances=_by_pattern(tolerance, "--tolerance PATTERN=ERROR", _tolerance),
            steps=Selection.of(steps),
            ranks=Selection.of(ranks),
            include=optional_pattern(include),
            exclude=optional_pattern(exclude),
            layouts=_by_pattern(layout, "--layout PATTERN=LAYOUT", parse_layout),
            renames=_by_pattern(rename, "--rename PATTERN=NAME", str),
            by_value=by_value,
            keys=(keys,) if isinstance(keys, str) else tuple(map(str, keys or ())),
            ignored=_ignores(ignore),
            attempt=attempt,
            step_offset=step_offset,
            allow_pickle=allow_pickle,
            workers=workers or 1,
            dask=dask,
        )
        in_force = {
            "steps": options.steps and options.steps.text,
            "ranks": options.ranks and options.ranks.text,
            "include": _pattern_texts(include),
            "exclude": _pattern_texts(exclude),
            "keys": list(options.keys),
            "ignore": [f"{code}={pattern.pattern}" if pattern else code for code, pattern in options.ignored],
            "tolerance": [f"{pattern.pattern}={limit:g}" for pattern, limit in options.tolerances],
            "rtol": None if rtol is None else float(rtol),
            "atol": None if atol is None else float(atol),
        }
        return replace(
            options, in_force={flag: given for flag, given in in_force.items() if given not in (None, [])}
        )

    @property
    def filters_names(self) -> bool:
        return self.include is not None or self.exclude is not None

    def select(self, records: list[Record]) -> list[Record]:
        """Return the records that the filters on names admit, each with just the leaves that they admit."""
        if not self.filters_names:
            return records
        selected = []
        for record in records:
            leaves = [leaf for leaf in record.leaves if self.wants(record.name, leaf.path)]
            if leaves or (not record.leaves and self.wants(record.name)):
                selected.append(structs.replace(record, leaves=leaves))
        return selected

    def ignores(self, code: str, name: str | None = None, leaf: str = "") -> bool:
        """Without a name, whether all of the rule is silenced."""
        patterns = [pattern for ignored, pattern in self.ignored if ignored == code]
        return any(
            pattern is None or (name is not None and self._matches(pattern, name, leaf)) for pattern in patterns
        )

    def wants(self, name: str, leaf: str = "") -> bool:
        if self.include is None and self.exclude is None:
            return True
        met = self._met
        met.any = True
        if self.include is not None and not self._matches(self.include, name, leaf):
            return False
        is_excluded = self.exclude is not None and self._matches(self.exclude, name, leaf)
        met.included = True
        met.excluded |= is_excluded
        met.admitted |= not is_excluded
        return not is_excluded

    def _matches(self, pattern: re.Pattern[str], name: str, leaf: str) -> bool:
        if self.renames_first:
            name, leaf = self.renamed(name), self.renamed(leaf)
        return bool(pattern.search(name) or (leaf and pattern.search(f"{name}.{leaf}" if name else leaf)))

    def flag(self, name: str) -> str:
        """Return one of the flags in force, as a command line would have it."""
        return as_flags({name: self.in_force.get(name, [])})

    def why_no_name_passed(self) -> str | None:
        if not self._met.any or self._met.admitted:
            return None
        if not self._met.included:
            return f"{self.flag('include')} matches nothing. Check it against the names that `ls` or `view` lists."
        return f"{self.flag('exclude')} leaves nothing to compare. Narrow the pattern."

    @property
    def excluded_nothing(self) -> bool:
        return self.exclude is not None and self._met.admitted and not self._met.excluded

    def _first(self, entries: ByPattern, name: str, leaf: str) -> Any:
        for pattern, value in entries:
            if self._matches(pattern, name, leaf):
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
