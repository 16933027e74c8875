"""What the same layer of a model's other blocks says about a value on which ranks disagree."""

from __future__ import annotations

import re
from collections.abc import Hashable

from easy_debug.analysis.matching.step_of_one_run import Side
from easy_debug.schema.record import Site

# The list of blocks, a block's number in it, and a layer within the block.
_IN_BLOCK = re.compile(r"((?:[^.]*\.)*?)(\d+)(\..+)")


def _do_ranks_agree(side: Side, site: Site, path: str) -> bool | None:
    """Of the ranks that share a part of the batch. None if no two do, or if a layout says how their values relate."""
    cells: dict[Hashable, list[Hashable]] = {}
    for micro, stored in side.gathered.get(site, ()):
        for leaf in stored.leaves:
            if leaf.path == path and stored.record.layout_of(leaf) is None:
                cells.setdefault((side.stage(stored.rank), side.cell(stored.rank, micro)), []).append(
                    leaf.signature
                )
    shared = [signatures for signatures in cells.values() if len(signatures) > 1]
    return all(len(set(signatures)) == 1 for signatures in shared) if shared else None


def _blocks(side: Side, site: Site, blocks: str) -> dict[str, set[tuple[str, str]]]:
    """Return the layers of each block, with their classes, by the block's number."""
    key = site.role, blocks
    if key not in side.blocks:
        found = side.blocks[key] = {}
        for other, records in side.gathered.items():
            match = _IN_BLOCK.fullmatch(other.name) if other.role is site.role else None
            if match and match[1] == blocks:
                found.setdefault(match[2], set()).add((match[3], records[0][1].record.owner_type))
    return side.blocks[key]


def siblings_agree(side: Side, site: Site, path: str) -> bool:
    """Whether ranks disagree on this value though it is no partial sum by design, as blocks of the same build show."""
    match = _IN_BLOCK.fullmatch(site.name) if site.role.traits.of_call else None
    if match is None or _do_ranks_agree(side, site, path) is not False:
        return False
    blocks, own, layer = match.groups()
    builds = _blocks(side, site, blocks)
    siblings = (number for number, build in builds.items() if number != own and build == builds[own])
    votes = [_do_ranks_agree(side, site._replace(name=f"{blocks}{number}{layer}"), path) for number in siblings]
    return votes.count(True) > votes.count(False)
