"""`easy-debug view`."""

from __future__ import annotations

import argparse
import contextlib
import glob
import os
import sys
from collections.abc import Iterator

from easy_debug.analysis.options import Options
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import byte_size, escape
from easy_debug.cli.failures import INCONCLUSIVE, complain
from easy_debug.cli.output import flags
from easy_debug.report.view_file import view_tree, warnings
from easy_debug.report.view_run import view_run
from easy_debug.store.formats.detection import read_tree
from easy_debug.store.runs.locate import is_run
from easy_debug.store.runs.run import open_run


def _expanded(patterns: list[str]) -> list[str]:
    """A name that exists is itself, whatever characters it has."""
    return [
        path
        for pattern in patterns
        for path in ([] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))) or [pattern]
    ]


def _lines(path: str, options: Options, max_depth: int | None) -> Iterator[str]:
    if is_run(path):
        run = open_run(path, allow_pickle=options.allow_pickle)
        lines = view_run(run, options)
        if (first := next(lines, None)) is None:
            raise EasyDebugError(f"{run.path} has no record that matches. `easy-debug ls` shows what it has.")
        yield from (f"run {run.path}", first)
        yield from lines
    else:
        contents = read_tree(path, options.allow_pickle)
        yield f"{path}  ({contents.format}{f', {byte_size(os.path.getsize(path))}' if os.path.isfile(path) else ''})"
        yield from (f"  {line}" for line in view_tree(contents.value, max_depth))
        yield from (f"warning: {warning}" for warning in warnings(contents.value))


def main(arguments: argparse.Namespace) -> int:
    options, paths, status = Options.of(**flags(arguments)), _expanded(arguments.paths), 0
    target = arguments.output
    if target and os.path.exists(target) and any(os.path.exists(p) and os.path.samefile(p, target) for p in paths):
        raise EasyDebugError(f"{target} is among the files to view, and would be overwritten. Choose another -o.")
    with open(target, "w", encoding="utf-8") if target else contextlib.nullcontext(sys.stdout) as out:
        for number, path in enumerate(paths):
            try:
                for at, line in enumerate(_lines(path, options, arguments.max_depth)):
                    print("\n" * (number > 0 and at == 0) + escape(line), file=out)
            except EasyDebugError as error:
                out.flush()
                complain(str(error))
                status = INCONCLUSIVE
    return status
