import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from easy_debug.schema.layouts import FlatShard, MeshShard
from easy_debug.tensors import fingerprint, samples
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.leaves import tensor_leaf
from easy_debug.tensors.shards import shard_region

shapes = st.lists(st.integers(1, 40), min_size=1, max_size=3).map(tuple)


def sampled(array, layout=None):
    dense = Dense(array)
    dense.layout = layout
    leaf = tensor_leaf("", dense)
    leaf.samples = samples.take(leaf, dense)
    return list(zip(*samples.decode(leaf)))


def counting(shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@given(shapes)
def test_a_whole_has_256_different_samples_or_all_its_elements(shape):
    found = sampled(counting(shape))
    assert len(set(found)) == min(256, np.prod(shape)) and all(position == value for position, value in found)
    assert sampled(np.asfortranarray(counting(shape))) == found


@given(shapes, st.integers(1, 5), st.integers(0, 2), st.sampled_from([1, 2]))
def test_the_shards_on_a_mesh_hold_the_samples_of_the_whole(shape, ranks, dim, blocks):
    whole, found = counting(shape), []
    for rank in range(ranks):
        layout = MeshShard(shape, (f"S:{dim % len(shape)}:{blocks}",), (ranks,), "", (rank,))
        found += sampled(whole[np.ix_(*map(fingerprint.as_array, shard_region(layout)))], layout)
    assert sorted(found) == sampled(whole)


@given(shapes, st.integers(1, 5))
def test_flat_shards_hold_the_samples_of_the_whole(shape, ranks):
    whole = counting(shape)
    pieces = [piece for piece in np.array_split(whole.ravel(), ranks) if piece.size]
    assert [one for piece in pieces for one in sampled(piece, FlatShard(shape, int(piece[0])))] == sampled(whole)


@given(st.integers(1, 5000))
def test_the_quick_exact_digest_is_the_specified_one(size):
    array = np.random.default_rng(size).standard_normal(size, np.float32)
    assert fingerprint.exact_digest_of_words(array.view(np.int32)) == fingerprint.exact_digest(Dense(array))


@given(shapes, st.integers(1, 3), st.integers(0, 2), st.sampled_from([1, 2]), st.integers(1, 3))
def test_flat_shards_of_shards_hold_the_samples_and_the_sketch_of_the_whole(shape, ranks, dim, blocks, stretches):
    whole, found, sketch = counting(shape), [], 0
    for rank in range(ranks):
        mesh = MeshShard(shape, (f"S:{dim % len(shape)}:{blocks}",), (ranks,), "", (rank,))
        shard, offset = whole[np.ix_(*map(fingerprint.as_array, shard_region(mesh)))], 0
        for piece in filter(len, np.array_split(shard.ravel(), stretches)):
            layout, offset = FlatShard(shard.shape, offset, mesh), offset + piece.size
            found += sampled(piece, layout)
            sketch += fingerprint.sketch(Dense(piece), layout)
    assert sorted(found) == sampled(whole) and np.array_equal(sketch, fingerprint.sketch(Dense(whole), None))
