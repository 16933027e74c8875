"""Weights that were padded so that they divide among the ranks, as a vocabulary is, and what they make."""

from __future__ import annotations

from easy_debug.analysis.findings.evidence import Which
from easy_debug.analysis.resharding.assembly import Assembly, Whole
from easy_debug.analysis.resharding.recipes import How, Recipe, Shape
from easy_debug.schema.record import Site
from easy_debug.schema.roles import Role


def _unequal_dim(a: Shape, b: Shape) -> int | None:
    dims = [dim for dim, (x, y) in enumerate(zip(a, b)) if x != y]
    return dims[0] if len(a) == len(b) and len(dims) == 1 else None


def _is_zero_from(whole: Assembly, dim: int, start: int) -> bool:
    box = tuple(slice(start if number == dim else 0, size) for number, size in enumerate(whole.shape))
    return all(stored.has_value for stored in whole.leaves()) and not Whole(whole).read(box).any()


def _is_padded(real: Recipe, recipe: Recipe, dim: int) -> bool:
    """Ranks hold equal pieces in a row, of which most is real, or all else is zero. Replicas make no longer tensor."""
    whole = recipe.build_plainly()
    is_in_a_row = {recipe.inner.how, recipe.outer.how} <= {How.SAME, How.CONCATENATED}
    pieces = {tile.copies[0].stored.leaf.signature for tile in whole.tiles}
    sizes = {len(tile.region[dim]) for tile in whole.tiles}
    is_cut = is_in_a_row and len(pieces) > 1 and len(sizes) == 1 and sizes != {whole.shape[dim]}
    return is_cut and (2 * real.shape[dim] > whole.shape[dim] or _is_zero_from(whole, dim, real.shape[dim]))


class PaddedShards:
    """Only a weight can show padding. Other values may then be padded from the same size to the same size."""

    def __init__(self) -> None:
        # The source's size and the baseline's, with the first weight that has them.
        self._sizes: dict[tuple[int, int], str] = {}

    def common_shape(self, source: Shape, baseline: Shape) -> Shape | None:
        if source == baseline:
            return source
        dim = _unequal_dim(source, baseline)
        is_known = dim is not None and (source[dim], baseline[dim]) in self._sizes
        return tuple(map(min, source, baseline)) if is_known else None

    def fits(self, site: Site, sources: list[Recipe], baselines: list[Recipe]) -> list[tuple[Recipe, Recipe]]:
        """Take the ways to join a value's pieces, of which none gives both sides one shape."""
        both = [(a, b) for a in sources for b in baselines]
        for a, b in both if site.role is Role.PARAM else ():
            dim = _unequal_dim(a.shape, b.shape)
            if dim is not None and (_is_padded(a, b, dim) if a.shape < b.shape else _is_padded(b, a, dim)):
                self._sizes.setdefault((a.shape[dim], b.shape[dim]), site.name)
                break
        return [(a, b) for a, b in both if self.common_shape(a.shape, b.shape)]

    def notes(self) -> list[str]:
        return [
            f"inferred: the {Which(b > a).noun} pads {min(a, b):,} to {max(a, b):,} for its shards, as in {name}; "
            "the padding was not compared"
            for (a, b), name in self._sizes.items()
        ]
