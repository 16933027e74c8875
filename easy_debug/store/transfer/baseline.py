"""Copies a run to where it is committed with the code."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from collections.abc import Hashable
from pathlib import Path

from easy_debug.schema import checksum, codec
from easy_debug.store.runs.locate import local_index_names
from easy_debug.store.runs.run import Run

# Git must neither convert the line ends, which checksums cover, nor skip a dump for its extension.
_FOR_GIT = {".gitattributes": "* binary\n", ".gitignore": "!*\n"}
_OF_MACHINE = ("host", "pid", "command", "variables")


def _without_machine(line: bytes, project: Path) -> bytes:
    """Drop what tells of the machine and its user, from the header or an event."""
    fields = json.loads(line)
    if "phase" in fields and "event" not in fields:
        return line
    fields = {name: value for name, value in fields.items() if name not in (*_OF_MACHINE, checksum.FIELD)}
    if fields.get("event") == "source":
        path = Path(fields["path"])
        fields["path"] = path.relative_to(project).as_posix() if path.is_relative_to(project) else path.name
    return checksum.added(codec.encode(fields))


def _contents(run: Run) -> list[Hashable]:
    return [
        (
            index.rank,
            record.step,
            record.role,
            record.name,
            record.level,
            *[(leaf.path, leaf.signature) for leaf in record.leaves],
        )
        for record, index in run.select().stored()
    ]


def holds_the_same(a: Run, b: Run) -> bool:
    return _contents(a) == _contents(b)


def replace(folder: Path, run: Run, project: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The old one stays until the new one is whole.
    with tempfile.TemporaryDirectory(prefix=".renewing-", dir=folder.parent) as scratch:
        new = Path(shutil.copytree(run.path, Path(scratch, "new")))
        for index in (new / name for name in local_index_names(str(new))):
            lines = index.read_bytes().splitlines(keepends=True)
            index.write_bytes(b"".join(_without_machine(line, project) for line in lines))
        for name, text in _FOR_GIT.items():
            (new / name).write_text(text)
        old = Path(scratch, "old")
        try:
            if folder.exists():
                os.rename(folder, old)
            os.rename(new, folder)
        finally:
            if old.exists() and not folder.exists():
                os.rename(old, folder)
