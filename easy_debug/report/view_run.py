"""A run's ranks side by side, for a terminal."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from easy_debug.analysis.options import Options
from easy_debug.base.selection import pack_numbers, selects
from easy_debug.base.text import number, shorten, table
from easy_debug.schema.leaf import Leaf, Signature
from easy_debug.schema.roles import place
from easy_debug.store.runs.run import Run
from easy_debug.store.runs.step_reader import StepReader
from easy_debug.tensors.digest import odd_ranks

_MOST_VARIANTS = 8
_COLUMNS = ["ranks", "", "min", "max", "mean", "norm", "non-finite", ""]
# The different values of one leaf, each with the ranks that hold it.
Variants = dict[Signature, tuple[Leaf, list[int]]]


def _cells(leaf: Leaf) -> list[str]:
    if not leaf.is_tensor:
        return [leaf.dtype, "(long)" if leaf.value is None else shorten(leaf.value, 40), "", "", "", ""]
    stats = leaf.stats
    return [
        leaf.type_name,
        *(number(value, 6) for value in (stats.min, stats.max, stats.mean, stats.norm)),
        f"{stats.nonfinite:,}",
    ]


def _rows(name: str, variants: Variants) -> Iterator[list[str]]:
    signatures = {rank: signature for signature, (_, ranks) in variants.items() for rank in ranks}
    odd = odd_ranks(signatures)
    label = f"  {shorten(name, 70)}"
    for leaf, ranks in list(variants.values())[:_MOST_VARIANTS]:
        mark = "<- odd" if ranks[0] in odd and len(odd) < len(signatures) else ""
        yield [label, shorten(pack_numbers(ranks), 24), *_cells(leaf), mark]
        label = ""
    if len(variants) > _MOST_VARIANTS:
        yield ["", f"{len(variants) - _MOST_VARIANTS:,} more", *[""] * (len(_COLUMNS) - 1)]


def view_run(run: Run, options: Options) -> Iterator[str]:
    """Yield a table a step. Equal ranks share a row."""
    steps = [step for step in run.steps if selects(options.steps, step)]
    reader = StepReader(run, steps, options.ranks, options.attempt)
    for step in steps:
        leaves: dict[tuple[str, Hashable], Variants] = {}
        for index, records in reader.read(step):
            for record in options.select(records):
                for leaf in record.leaves:
                    variants = leaves.setdefault(
                        (place(record.role, record.name, leaf.path), (record.micro, record.call)), {}
                    )
                    variants.setdefault(leaf.signature, (leaf, []))[1].append(index.rank)
        if leaves:
            rows = [row for (name, _), variants in leaves.items() for row in _rows(name, variants)]
            yield from table([[f"step {step}", *_COLUMNS], *rows])
