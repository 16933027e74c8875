"""`easy-debug merge`."""

from __future__ import annotations

import argparse

from easy_debug.base.selection import Selection
from easy_debug.base.text import byte_size, count, escape
from easy_debug.cli.failures import INCONCLUSIVE, complain
from easy_debug.config import parse_run_id
from easy_debug.store.runs.listing import describe_ranks
from easy_debug.store.runs.run import open_run
from easy_debug.store.transfer.merge import merge

_SHOWN = 10


def main(arguments: argparse.Namespace) -> int:
    merged = merge(
        arguments.sources,
        arguments.output,
        steps=Selection.of(arguments.steps),
        ranks=Selection.of(arguments.ranks),
        run_id=None if arguments.run_id is None else parse_run_id(arguments.run_id),
    )
    run = open_run(arguments.output)
    lines = [
        f"merged {count(len(merged.sources), 'source')} into {arguments.output} ({run.id}): "
        f"{count(merged.files, 'new file')}, {byte_size(merged.size)}",
        *(f"  from {source}" for source in merged.sources[:_SHOWN]),
        *(f"  {line}" for line in describe_ranks(run)),
    ]
    print("\n".join(map(escape, lines)))
    for message in merged.damage[:_SHOWN]:
        complain(message)
    if len(merged.damage) > _SHOWN:
        complain(f"{len(merged.damage) - _SHOWN:,} more files are damaged or missing")
    return INCONCLUSIVE if merged.damage else 0
