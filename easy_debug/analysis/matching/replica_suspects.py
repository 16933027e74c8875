"""A quick look at a step that a comparison has read: under which names may declared replicas differ?"""

from __future__ import annotations

from collections.abc import Hashable

from easy_debug.analysis.matching.ranks import declared_class
from easy_debug.analysis.matching.step_of_one_run import Side
from easy_debug.analysis.options import Options
from easy_debug.schema.layouts import Layout, Replicated
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role


class ReplicaSuspects:
    """It runs on every record of every comparison. It may name too much, since the rules then look closely."""

    def __init__(self, options: Options):
        self._options = options
        self._classes: dict[Layout | None, Hashable | None] = {}
        # Whether any two ranks held a value that was declared replicated.
        self.has_compared = False

    def _forced(self, side: Side, site: Site, leaf: Leaf) -> Layout | None:
        """A layout from the command line holds only among ranks that share a stage and a part of the batch."""
        forced = None if site.role.traits.is_term else self._options.layout(site.name, leaf.path)
        is_one_group = side.topology.share_count == 1 and len(set(side.topology.stages.values())) == 1
        return None if isinstance(forced, Replicated) and not is_one_group else forced

    def names(self, side: Side) -> set[str]:
        suspects: set[str] = set()
        firsts: dict[tuple[Site, str, Hashable], Leaf] = {}
        classes, is_forced, declared = self._classes, bool(self._options.layouts), 0
        for records in side.by_rank.values():
            for site, (record, _) in records.items():
                for leaf in record.leaves:
                    layout = (is_forced and self._forced(side, site, leaf)) or leaf.layout or record.layout
                    if layout is None:
                        continue
                    try:
                        replicas = classes[layout]
                    except KeyError:
                        replicas = classes[layout] = declared_class(layout)
                    if replicas is not None:
                        declared += 1
                        first = firsts.setdefault((site, leaf.path, replicas), leaf)
                        if first is not leaf and first.signature != leaf.signature:
                            suspects.add(site.name)
        self.has_compared |= declared > len(firsts)
        # Where all ranks have each such leaf, none lacks a gradient.
        if declared != len(firsts) * len(side.by_rank):
            suspects |= _without_gradient(side, {key[0].name for key in firsts if key[0].role is Role.GRAD})
        return suspects


def _without_gradient(side: Side, gradients: set[str]) -> set[str]:
    """Return the names whose gradient some rank lacks, unless it is seen to hold other parameters only."""
    suspects: set[str] = set()
    grad, param = Role.GRAD, Role.PARAM
    for records in side.by_rank.values() if gradients else ():
        if lacking := gradients.difference([site.name for site in records if site.role is grad]):
            suspects |= lacking.intersection([site.name for site in records if site.role is param] or lacking)
    return suspects
