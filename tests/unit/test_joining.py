import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from easy_debug import EasyDebugError
from easy_debug.store.formats.joining import Joiner, Piece
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.trees import Disputed


@st.composite
def cut_arrays(draw):
    """Some shards are empty, and some dims are dealt out in turns."""
    shape = draw(st.lists(st.integers(1, 6), max_size=3))
    whole = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    parts = []
    for size in shape:
        edges = [0, *sorted(draw(st.lists(st.integers(0, size), max_size=2))), size]
        in_turns = [np.arange(start, size, 2) for start in range(2)]
        parts.append(in_turns if draw(st.booleans()) else list(map(range, edges, edges[1:])))
    regions = draw(st.permutations(list(itertools.product(*parts))))
    values = (np.array(whole[np.ix_(*(np.asarray(along, int) for along in region))]) for region in regions)
    return whole, [Piece(f"file{n}", Dense(part), region) for n, (part, region) in enumerate(zip(values, regions))]


@given(cut_arrays(), st.integers(1, 2))
def test_any_cut_joins_to_the_whole(cut, replicas):
    whole, pieces = cut
    assert np.array_equal(Joiner().join("x", whole.shape, pieces * replicas).values(), whole)


@given(cut_arrays())
def test_a_lost_piece_or_a_replica_that_differs_shows(cut):
    whole, pieces = cut
    one = next(piece for piece in pieces if piece.dense.size)
    with pytest.raises(EasyDebugError, match="do not cover"):
        Joiner().join("x", whole.shape, [piece for piece in pieces if piece is not one])
    odd = Piece("odd", Dense(np.array(one.dense.raw + 1)), one.region)
    joined = Joiner().join("x", whole.shape, [*pieces, odd])
    assert isinstance(joined, Disputed) and joined.files == (one.file, "odd")
    assert (joined.versions[1].values() != whole).sum() == one.dense.size


def test_pieces_that_overlap_do_not_make_up_for_a_hole():
    pieces = [Piece.at("file", Dense(np.zeros(2)), [start]) for start in (0, 1)]
    with pytest.raises(EasyDebugError, match="do not cover"):
        Joiner().join("x", [4], pieces)
