"""Doubts the activations of a step whose ids were not kept, and may be the same text in another arrangement."""

from __future__ import annotations

import math

from easy_debug.analysis.matching.pair import Pair
from easy_debug.analysis.matching.step_of_one_run import Side, Sides
from easy_debug.analysis.matching.step_tokens import entries
from easy_debug.analysis.tokens import attention
from easy_debug.analysis.tokens.batch import is_integer
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.roles import Role


def _ids(side: Side, pair: Pair) -> list[Leaf]:
    own = (
        stored for stored in entries(side) if stored.record.is_eval == (pair.stored and pair.stored.record.is_eval)
    )
    leaves = (leaf for stored in own if stored.record.name == pair.site.name for leaf in stored.leaves)
    return list({leaf.signature: leaf for leaf in leaves if leaf.path == pair.leaf}.values())


def _may_be_same_text(source: list[Leaf], baseline: list[Leaf]) -> bool:
    """Other orders keep the norm. Other lengths may be padding."""
    a, b = (math.hypot(*(leaf.stats.norm or 0 for leaf in side)) for side in (source, baseline))
    sizes = [sum(leaf.size for leaf in side) for side in (source, baseline)]
    lengths = {leaf.shape[-1] for leaf in (*source, *baseline)}
    return math.isclose(a, b, rel_tol=1e-6) or len(lengths) > 1 or sizes[0] != sizes[1]


def _differs(pair: Pair) -> bool:
    differences = (result.difference for result in pair.results)
    return bool(pair.shapes or pair.trouble) or any(each is None or each.outside for each in differences)


def _is_unread_text(pair: Pair) -> bool:
    records = [stored for stored in (pair.stored, pair.counterpart) if stored]
    leaves = [(stored, leaf) for stored in records for leaf in stored.leaves if leaf.path == pair.leaf]
    is_text = all(
        stored.record.is_model_input and is_integer(leaf) and len(leaf.shape) == 2 for stored, leaf in leaves
    )
    return is_text and not all(stored.stored(leaf).has_value for stored, leaf in leaves)


def _are_other_masks(pair: Pair) -> bool:
    """Kernels that take masks in other forms also compute other values for the padding."""
    leaves = [side.leaf for task in pair.tasks[:1] for side in task.fits[0]]
    is_estimate = any(result.difference and result.difference.is_estimate for result in pair.results)
    return is_estimate and all(map(attention.is_mask, leaves)) and leaves[0].dtype != leaves[1].dtype


def _follows_batch(pair: Pair) -> bool:
    """Weights and their gradients do not, unless a whole step is on one side only."""
    is_lone_step = not all(side.by_rank for side in pair.sides or ())
    return is_lone_step or pair.role.traits.of_call or pair.role in (Role.LOSS, Role.TOKENS, Role.DUMP)


class UnreadTokens:
    def __init__(self) -> None:
        # The lanes of this step that cannot be lined up, and those in which padding may differ.
        self._unaligned: set[str] = set()
        self._padded: set[str] = set()
        self._remedy, self._has_doubted = "", False

    def start_step(self, step: int, sides: Sides) -> None:
        """Without updates, the calls of one text may lie in any steps."""
        trains = all(side.optimizers for side in sides)
        self._has_doubted |= bool(self._unaligned or self._padded)
        self._unaligned, self._padded = set() if trains else self._unaligned, set()
        if not self._has_doubted:
            self._remedy = f"record both with `easy-debug run --level tensor{f' --steps {step}' * trains}`"

    def doubt(self, pair: Pair) -> None:
        """Take each measured pair, in order."""
        lane = pair.site.lane
        if pair.role is Role.INPUT and pair.sides and _is_unread_text(pair) and _differs(pair):
            self._unaligned.update([lane] * _may_be_same_text(*(_ids(side, pair) for side in pair.sides)))
        elif pair.role is Role.INPUT and _are_other_masks(pair):
            self._padded.add(lane)
        if lane in self._unaligned and _follows_batch(pair):
            pair.trouble = f"cannot be aligned: the batches may hold the same tokens; {self._remedy}"
        elif lane in self._padded and _follows_batch(pair):
            pair.uncertain = f"the masks have other forms, so the padding may differ; {self._remedy}"
