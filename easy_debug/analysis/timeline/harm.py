"""Whether a value on which two sides agree is spoilt all the same."""

from __future__ import annotations

from easy_debug.schema.leaf import Leaf
from easy_debug.schema.roles import Role


def nan_matters(role: Role) -> bool:
    """An input may hold NaNs by design, as missing targets do, and an op's output may be masked later."""
    traits = role.traits
    return traits.must_be_finite or traits.reduced or traits.freeform


def is_spoilt(role: Role, leaf: Leaf) -> bool:
    """A buffer or a file may hold an infinity by design, as a running minimum does."""
    return leaf.is_harmful and (role.traits.must_be_finite or (bool(leaf.counts.nan) and nan_matters(role)))
