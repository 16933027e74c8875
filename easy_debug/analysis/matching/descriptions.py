"""Values that describe a batch and are no results: masks, positions, their tables, and counts."""

from __future__ import annotations

import functools
from collections.abc import Hashable

from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.step_of_one_run import PlacedLeaf, Sides
from easy_debug.analysis.tokens import attention
from easy_debug.analysis.tokens.batch import Batch, is_integer
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import ancestors_of
from easy_debug.schema.roles import Role

DESCRIBES = "masks, positions and counts are judged by the outputs that they lead to"
AT_ENCLOSING = "what does not have one row for each token is judged at the enclosing module"


def is_number(leaf: Leaf) -> bool:
    return leaf.size == 1 and len(leaf.shape) < 2


def describes(role: Role, leaf: Leaf) -> bool:
    """As far as a leaf tells it by itself."""
    is_discrete = is_integer(leaf) or leaf.dtype == "bool"
    return role.traits.of_call and (
        attention.is_mask(leaf) or (role is Role.INPUT and (is_discrete or is_number(leaf)))
    )


class Descriptions:
    """Of one step. It is shown the values in the order of execution."""

    def __init__(self, sides: Sides):
        self._sides = sides
        # The modules that were given integers, and the baseline's tensors that were found to describe the batch.
        self._given_integers: set[str] = set()
        self._known: set[Hashable] = set()

    @functools.cached_property
    def _with_weights(self) -> set[str]:
        sites = (site for side in self._sides for records in side.by_rank.values() for site in records)
        names = {site.name for site in sites if site.role is Role.PARAM}
        return {module for name in names for module in ancestors_of(name) if module}

    def has_weights(self, module: str) -> bool:
        """Any module may, if no weights were recorded."""
        return not module or module in self._with_weights or not self._with_weights

    def _holds(self, pair: Pair, leaf: Leaf, batch: Batch, is_table: bool) -> bool:
        role, name = pair.role, pair.site.name
        if name == batch.calls[0].stream.model:
            return role is Role.INPUT and (leaf.path in batch.describing or attention.is_mask(leaf))
        if role is Role.INPUT:
            self._given_integers.update([name] * is_integer(leaf))
            return describes(role, leaf) or leaf.signature in self._known or is_table
        is_made_of_positions = not self.has_weights(name) and (is_table or name in self._given_integers)
        return role is Role.OUTPUT and (
            describes(role, leaf) or is_made_of_positions or leaf.signature in self._known
        )

    def take(self, pair: Pair, leaves: list[PlacedLeaf], batch: Batch, is_table: bool) -> bool:
        """Take the baseline's leaves. A table has one row for each column of the batch, whatever its tokens."""
        if holds := self._holds(pair, leaves[0].leaf, batch, is_table):
            self._known.update(placed.leaf.signature for placed in leaves)
        return holds


def why_needless(pair: Pair, is_by_token: bool) -> str:
    """Take a leaf of a model of text that only one side has, or that fits in no way."""
    if pair.role is Role.TOKENS and is_by_token and pair.lacking is not None:
        return "the generated tokens are compared with those that the other side was given"
    records = [stored for stored in (pair.stored, pair.counterpart) if stored]
    leaves = [leaf for stored in records for leaf in stored.leaves if leaf.path == pair.leaf]
    if not (leaves and pair.leaf and pair.role.traits.of_call) or pair.is_models_output:
        return ""
    if any(map(attention.are_weights, leaves)):  # Only some kernels return them.
        return AT_ENCLOSING
    if pair.role is not Role.INPUT:
        return ""
    # A kernel may need no mask, and the tensors of a cache are given only from the second call on.
    return DESCRIBES if all(map(attention.is_mask, leaves)) or (is_by_token and pair.lacking is not None) else ""
