"""How ranks or runs differ in torch's settings, their packages, their variables and their command lines."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec import structs

from easy_debug.base.selection import name_ranks
from easy_debug.base.text import shorten, some
from easy_debug.schema.events import Environment, SettingsInForce
from easy_debug.store.runs.index import Index
from easy_debug.store.runs.run import Run

_UNSET = "unset"
# Torchrun sets these where the user has not, so their absence from one process says nothing.
_SET_BY_LAUNCHER = ("OMP_NUM_THREADS", "TORCH_NCCL_ASYNC_ERROR_HANDLING")
# An argument that tells a process which rank it is. Lightning adds those of Hydra.
_OWN_ARGUMENT = re.compile(r"--([\w-]+[_-])?rank(=.*)?|hydra\..*")
_MOST_SHOWN = 3
Changes = dict[str, tuple[str, str]]


class Facts(NamedTuple):
    """A name that is absent is not known, as of a package that was not imported."""

    settings: dict[str, str]
    packages: dict[str, str]
    # Both are None in a run of version 1.
    variables: dict[str, str] | None
    arguments: list[str] | None


class RunChanges(NamedTuple):
    settings: Changes
    environment: Changes
    command: tuple[str, str] | None


def _settings(index: Index) -> dict[str, str]:
    """Return the values that each setting had while values were made."""
    in_force = [event.settings for event in index.events(SettingsInForce)] or [index.header.settings]
    values: dict[str, set[str]] = {"autocast": set(), "cpu_matmul": set()} if index.events(SettingsInForce) else {}
    for settings in in_force:
        for name, value in structs.asdict(settings).items():
            if value is not None:
                values.setdefault(name, set()).add(str(value))
    return {name: " and ".join(sorted(texts)) or "off" for name, texts in values.items()}


def _shared_arguments(command: list[str]) -> Iterator[str]:
    for flag, word in zip(command, command[1:]):
        is_value = _OWN_ARGUMENT.fullmatch(flag) and "=" not in flag
        if not (is_value or _OWN_ARGUMENT.fullmatch(word)):
            yield word


def facts_of(index: Index) -> Facts:
    events = index.events(Environment)
    packages = index.header.versions | {
        name: version for event in events for name, version in event.packages.items()
    }
    if not (events and events[0].command):  # A committed baseline has no command and no variables.
        return Facts(_settings(index), packages, None, None)
    return Facts(_settings(index), packages, events[0].variables, list(_shared_arguments(events[0].command)))


def _changes(source: dict[str, str], baseline: dict[str, str]) -> Changes:
    return {name: (value, baseline[name]) for name, value in source.items() if baseline.get(name, value) != value}


def _changed_variables(source: Facts, baseline: Facts, may_be_unset: Collection[str] = ()) -> Changes:
    if source.variables is None or baseline.variables is None:
        return {}
    unset = {name: _UNSET for name in sorted(source.variables | baseline.variables) if name not in may_be_unset}
    return _changes(unset | source.variables, unset | baseline.variables)


def _changed_arguments(source: Facts, baseline: Facts) -> tuple[str, str] | None:
    if source.arguments is None or baseline.arguments is None or source.arguments == baseline.arguments:
        return None
    a, b = (
        f"`{shorten(shlex.join(each), 100)}`" if each else "none"
        for each in (source.arguments, baseline.arguments)
    )
    return a, b


def between_runs(source_run: Run, baseline_run: Run) -> RunChanges:
    source, baseline = (
        facts_of(next(iter(run.newest().values()), run.indexes[0])) for run in (source_run, baseline_run)
    )
    settings, packages = _changes(source.settings, baseline.settings), _changes(source.packages, baseline.packages)
    packages.pop("easy_debug", None)
    if "torch" in packages:
        settings["torch"] = packages.pop("torch")
    variables = _changed_variables(source, baseline, _SET_BY_LAUNCHER)
    return RunChanges(settings, packages | variables, _changed_arguments(source, baseline))


def _groups(indexes: Iterable[Index]) -> list[tuple[Facts, list[int]]]:
    """Return the ranks that are alike, the largest group first."""
    groups: dict[str, tuple[Facts, list[int]]] = {}
    for index in indexes:
        # A rank that recorded no value says only how it stood before the script had made its settings.
        if index.events(SettingsInForce) or index.header.version < 2:
            facts = facts_of(index)
            groups.setdefault(repr(facts), (facts, []))[1].append(index.rank)
    return sorted(groups.values(), key=lambda group: -len(group[1]))


def across_ranks(run: Run, ranks: Collection[int]) -> Iterator[str]:
    groups = _groups(index for rank, index in run.newest().items() if rank in ranks)
    lines: dict[str, list[int]] = {}
    for facts, odd in groups[1:]:
        usual = groups[0][0]
        changes = _changes(facts.settings, usual.settings) | _changes(facts.packages, usual.packages)
        changes |= _changed_variables(facts, usual)
        if arguments := _changed_arguments(facts, usual):
            changes["arguments"] = arguments
        if changes:
            text = some([f"{name} {a} against {b}" for name, (a, b) in changes.items()], _MOST_SHOWN)
            lines.setdefault(text, []).extend(odd)
    for text, odd in list(lines.items())[:_MOST_SHOWN]:
        yield f"settings differ between {name_ranks(odd)} and {name_ranks(groups[0][1])}: {text}"
