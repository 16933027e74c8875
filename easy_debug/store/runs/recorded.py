"""One captured value."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from easy_debug.analysis.findings.finding import place
from easy_debug.base.errors import NoValueError
from easy_debug.store.formats import detection as files
from easy_debug.store.runs.value_files import DROPPED, StoredLeaf, ValueFile
from easy_debug.tensors.leaves import Entry, entry_type
from easy_debug.tensors.statistics import Stats

if TYPE_CHECKING:
    from easy_debug.store.runs.index import Index


class Record:
    """A line of an index. Only `load` reads the value."""

    __slots__ = ("line", "index")

    def __init__(self, line: dict[str, Any], index: Index):
        self.line, self.index = line, index

    @property
    def name(self) -> str:
        return self.line["name"]

    @property
    def step(self) -> int:
        return self.line["step"]

    @property
    def phase(self) -> str:
        return self.line["phase"]

    @property
    def rank(self) -> int:
        return self.index.rank

    @property
    def attempt(self) -> int:
        return self.index.attempt

    @property
    def call(self) -> int:
        return self.line.get("call", 0)

    @property
    def source(self) -> str | None:
        return self.line.get("source")

    @property
    def leaves(self) -> list[Entry]:
        return self.line["leaves"]

    def _only(self, key: str) -> Any:
        return self.leaves[0].get(key) if len(self.leaves) == 1 else None

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Like `dtype` and `stats`, None unless the record has exactly one leaf."""
        shape = self._only("shape")
        return None if shape is None else tuple(shape)

    @property
    def dtype(self) -> str | None:
        return self._only("dtype")

    @property
    def stats(self) -> Stats | None:
        stats = self._only("stats")
        return None if stats is None else Stats(stats)

    def value_file(self, entry: Entry | None = None) -> ValueFile | None:
        line, index = self.line, self.index
        name = line.get("file") or (entry and entry.get("file"))
        if not name:
            return None
        excuse = DROPPED if index.dropped.get(line["step"], -1) > line["seq"] else None
        return ValueFile(index.place, index.folder + name, line.get("size"), line.get("frame"), excuse)

    def _why_no_value(self) -> str:
        line = self.line
        if "gap" in line:
            return f"not recorded: {line['gap']}"
        return (
            f"not kept: {line['dropped']}"
            if "dropped" in line
            else f"recorded at level {line.get('level', 'stats')}"
        )

    def stored(self, entry: Entry) -> StoredLeaf:
        file = self.value_file(entry)
        siblings = None if "offset" in entry or file is None else self.leaves
        value = self.line["values"][entry["path"]] if "values" in self.line else None
        return StoredLeaf(entry, file, "" if file else self._why_no_value(), siblings, value)

    def load(self, allow_pickle: bool = False) -> Any:
        """Return the value, after checking its digest. A watcher's record of several tensors is a dict."""
        try:
            if "values" in self.line:
                return files.load_file(self.line["path"], allow_pickle)
            if file := self.value_file():
                value = file.load(self.leaves)
                if file.name.endswith(".txt"):
                    return value
                return (
                    files.load_file(file.path, allow_pickle)
                    if os.path.isfile(file.path)
                    else files.for_user(value)
                )
            if not self.leaves:
                raise NoValueError(self._why_no_value())
            values = {entry["path"]: files.for_user(self.stored(entry).load()) for entry in self.leaves}
        except NoValueError as error:
            raise NoValueError(
                f"{place(self.phase, self.name)} at step {self.step} has no value: {error}"
            ) from None
        return (
            next(iter(values.values())) if len(values) == 1 and (self.phase != "dump" or "" in values) else values
        )

    def __repr__(self) -> str:
        what = entry_type(self.leaves[0]) if len(self.leaves) == 1 else f"{len(self.leaves)} leaves"
        return f"<Record {self.phase} {self.name!r}, step {self.step}, rank {self.rank}, {what}>"
