"""Arguments come back as they went in, and samples of plain shards find their places in the whole."""

import collections
import enum

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from easy_debug.analysis.resharding.recipes import Cell, Piece, Recipe, recipes
from easy_debug.capture.probes.arguments import describe_arguments
from easy_debug.capture.probes.filters import tensors_in
from easy_debug.replay.lockstep import arguments, containers
from easy_debug.replay.recorded import joining
from easy_debug.replay.values import loaded
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record
from easy_debug.schema.roles import Role
from easy_debug.store.runs.read_values import StoredLeaf
from easy_debug.tensors import samples
from easy_debug.tensors.dense import Dense

Point = collections.namedtuple("Point", "x y")
Mode = enum.Enum("Mode", "FAST EXACT", module=__name__)
TENSOR, CPU = torch.ones(1), torch.device("cpu")
KEYS = st.sampled_from("abc")
PLAIN = st.none() | st.booleans() | st.integers(-9, 9) | st.floats(allow_nan=False) | st.text(max_size=3)
VALUES = st.recursive(
    PLAIN | st.sampled_from([TENSOR, Mode.EXACT, torch.bfloat16, CPU]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.builds(Point, inner, inner)
        | st.dictionaries(KEYS, inner).flatmap(
            lambda items: st.sampled_from([items, collections.OrderedDict(items), collections.UserDict(items)])
        )
    ),
    max_leaves=8,
)


def record_with(described):
    return Record(step=0, role=Role.INPUT, name="", arguments=described, leaves=[])


@given(st.lists(VALUES, max_size=3).map(tuple), st.dictionaries(KEYS, VALUES))
def test_arguments_are_made_again(args, kwargs):
    tensors = {value.path: value.content for value in (*tensors_in(args), *tensors_in(kwargs))}
    assert repr(arguments.rebuilt(record_with(describe_arguments(args, kwargs)), tensors, CPU)) == repr(
        (args, kwargs)
    )


@given(VALUES)
def test_every_tensor_is_replaced_and_the_original_stays(value):
    other, before = torch.zeros(1), repr(value)
    new = containers.replaced(value, {id(TENSOR): other})
    assert repr(value) == before and repr(new) == before.replace("tensor([1.])", "tensor([0.])")


def test_a_class_that_a_run_names_is_neither_imported_nor_called(monkeypatch):
    monkeypatch.setattr(collections.Counter, "__init__", pytest.fail)
    named = [
        {"type": kind, "items": [["a", 1]]} for kind in ("this.Zen", "subprocess.Popen", "collections.Counter")
    ]
    args, _ = arguments.rebuilt(record_with({"args": named, "kwargs": {}}), {}, CPU)
    assert [dict(each) for each in args] == [{"a": 1}] * 3 and "this" not in __import__("sys").modules


@given(st.integers(2, 3), st.integers(1, 4), st.integers(1, 40))
def test_samples_of_plain_shards_lie_where_the_joined_tensor_has_them(ranks, rows, columns):
    pieces = []
    for rank in range(ranks):
        dense = Dense(np.random.default_rng(rank).random((6 * rows, columns), np.float32))
        leaf = Leaf("", "float32", dense.shape, digest=str(rank))
        leaf.samples = samples.take(leaf, dense)
        pieces.append(Piece(StoredLeaf(leaf, None, value=dense), rank, Cell(0, 0), 0, None))
    for whole in map(Recipe.build_plainly, recipes(pieces, Role.PARAM, "")):
        positions, values = joining.sampled(whole)
        assert np.array_equal(loaded(whole, torch.float32, CPU).numpy().ravel()[positions], values)
