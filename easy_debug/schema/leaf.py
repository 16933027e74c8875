"""A tensor or scalar inside a record."""

from __future__ import annotations

import math
from collections.abc import Callable
from enum import Enum
from typing import Any

from msgspec import Struct, field

from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import tensor_type
from easy_debug.schema.layouts import Layout

# What is equal between leaves that were recorded as equal: dtype, a digest or the like, and shape.
Signature = tuple[str, str | None, tuple[int, ...]]


class Stats(Struct, frozen=True, omit_defaults=True, gc=False):
    """The first four cover the finite elements. Each is None if it was not measured, or overflowed."""

    min: int | float | None = None
    max: int | float | None = None
    mean: float | None = None
    norm: float | None = None
    # The format has all three counts or none.
    nan_count: int | None = field(default=None, name="nan")
    inf_count: int | None = field(default=None, name="inf")
    neg_inf_count: int | None = field(default=None, name="neg_inf")
    # Whether the counts only say which kinds occurred.
    rough: bool = False

    @property
    def nan(self) -> int:
        return self.nan_count or 0

    @property
    def inf(self) -> int:
        """Infinities of either sign."""
        return self.inf_count or 0

    @property
    def neg_inf(self) -> int:
        return self.neg_inf_count or 0

    @property
    def nonfinite(self) -> int:
        return self.nan + self.inf


NO_STATS = Stats()
_NONFINITE_FLOATS = {
    "nan": Stats(nan_count=1),
    "inf": Stats(inf_count=1),
    "-inf": Stats(inf_count=1, neg_inf_count=1),
}
_PARSERS: dict[str, Callable[[str], Any]] = {
    "int": lambda text: int(text, 0),
    "float": float,
    "complex": complex,
    "bool": "True".__eq__,
    "str": str,
    "bytes": bytes.fromhex,
    "NoneType": lambda _: None,
    "list": lambda _: [],
    "dict": lambda _: {},
}


class Use(str, Enum):
    """What a dumped value is in its job. Users call it the dump's role."""

    ACTIVATION = "activation"
    GRADIENT = "gradient"
    WEIGHT = "weight"
    METRIC = "metric"


def parse_use(text: object) -> Use:
    if text not in (names := [use.value for use in Use]):
        raise EasyDebugError(f"unknown role {text!r}; use one of {', '.join(names)}")
    return Use(text)


class Mask(Struct, frozen=True, omit_defaults=True, gc=False):
    """Of a fingerprint whose tensor is masked or not finite: a sketch of those places."""

    places: str
    # Where a finite mask dwarfs the other elements, their own sketch and norm.
    rest: str | None = None
    norm: float = 0.0


class Leaf(Struct, omit_defaults=True, gc=False):
    path: str
    dtype: str
    # None for a Python scalar, whose `value` is its text unless that is long.
    tensor_shape: tuple[int, ...] | None = field(default=None, name="shape")
    value: str | None = None
    device: str = "cpu"
    # What the tensor itself told. What was declared is in the record.
    layout: Layout | None = None
    is_array: bool = field(default=False, name="array")
    stats: Stats = NO_STATS
    digest: str | None = None
    sketch: str | None = None
    mask: Mask | None = None
    samples: str | None = None
    # Of an update: the samples just before it, unless they are those that the step's `param` has.
    before: str | None = None
    # And whether the optimizer had no state for the weight before it, and has none after it.
    fresh: bool = False
    stateless: bool = False
    # Its number in the process. The leaves that it was computed from, and those that it may have been.
    id: int = 0
    producers: tuple[int, ...] = ()
    maybe: tuple[int, ...] = ()
    # Whether a ReLU, a maximum or the like lies between its producers and it.
    kinked: bool = False
    # Of a dump: what it is, the coarsest dtype behind it, and whether its graph was followed to the end.
    use: Use | None = field(default=None, name="role")
    arithmetic: str | None = None
    traced: bool = False
    # A watcher's leaf names its file. A dump's lies in the record's.
    file: str | None = None
    offset: int | None = None

    @property
    def is_tensor(self) -> bool:
        return self.tensor_shape is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor_shape or ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def type_name(self) -> str:
        return tensor_type(self.dtype, self.shape) if self.is_tensor else self.dtype

    @property
    def signature(self) -> Signature:
        return self.dtype, self.digest or self.value or self.sketch, self.tensor_shape or ()

    @property
    def is_exact(self) -> bool:
        """Whether an equal signature proves equal bits."""
        return self.digest is not None or self.value is not None

    def inline_value(self) -> Any:
        assert self.value is not None
        return _PARSERS[self.dtype](self.value)

    @property
    def counts(self) -> Stats:
        """Statistics whose counts of NaNs and infinities hold for a Python float too."""
        if self.dtype == "float" and self.value in _NONFINITE_FLOATS:
            return _NONFINITE_FLOATS[self.value]
        return self.stats

    @property
    def finite_norm(self) -> float | None:
        """The norm of the finite elements, which is 0 if there are none. None if it is not known."""
        stats = self.stats
        if stats.norm is None and not stats.rough and (not self.is_tensor or stats.nonfinite == self.size):
            return 0.0
        return stats.norm

    @property
    def is_constant(self) -> bool:
        """A mean as large as the root mean square leaves no room for spread."""
        norm_of_mean = abs(self.stats.mean or 0) * math.sqrt(self.size)
        return math.isclose(norm_of_mean, self.stats.norm or 0, rel_tol=1e-5)

    @property
    def is_mask(self) -> bool:
        """Infinities among one constant, as an attention mask has."""
        stats = self.counts
        constant = (stats.min is not None and stats.min == stats.max) or stats.norm == 0
        return constant and not stats.nan and stats.nonfinite < self.size

    @property
    def is_harmful(self) -> bool:
        """Minus infinity among finite values is a masked score or the log of a zero, until it turns into worse."""
        stats = self.counts
        if not stats.nonfinite or self.is_mask:
            return False
        return stats.nonfinite > stats.neg_inf or stats.nonfinite == self.size
