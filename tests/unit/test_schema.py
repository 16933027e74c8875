"""The codec, and what the schema promises of every role."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from easy_debug.schema import codec
from easy_debug.schema.collectives import Call, Ended, Ending, Stalled, Started, Waiting
from easy_debug.schema.events import ModelFacts, UnknownEvent
from easy_debug.schema.layouts import (
    Axis,
    Distinct,
    FlatShard,
    Local,
    MeshShard,
    Partial,
    Placement,
    Replicated,
    Shard,
)
from easy_debug.schema.leaf import Leaf, Stats
from easy_debug.schema.levels import Level
from easy_debug.schema.record import Record
from easy_debug.schema.roles import TRAITS, Role

# With lone surrogates, as a file name that is not UTF-8 has.
TEXT = st.text(st.characters(), max_size=8)
SHAPES = st.lists(st.integers(0, 9), max_size=3).map(tuple)
NUMBERS = st.none() | st.floats(allow_nan=False, allow_infinity=False)
LAYOUTS = st.sampled_from(
    [
        None,
        Replicated(),
        Replicated(True, group="0-3"),
        Local(),
        Distinct(),
        Shard(0),
        Partial("sum"),
        FlatShard((2,), 0),
        MeshShard((4,), ("S:0", "R"), (2, 1), "0-1", (0, 0)),
    ]
)
LEAVES = st.builds(
    Leaf,
    path=TEXT,
    dtype=TEXT,
    tensor_shape=st.none() | SHAPES,
    layout=LAYOUTS,
    stats=st.builds(
        Stats,
        min=NUMBERS | st.integers(-(2**63), 2**64 - 1),
        norm=NUMBERS,
        nan_count=st.none() | st.integers(0, 3),
    ),
    offset=st.none() | st.integers(0, 64),
)
RECORDS = st.builds(
    Record,
    step=st.integers(0, 10**17),
    seq=st.integers(0, 9),
    role=st.sampled_from(Role),
    name=TEXT,
    level=st.sampled_from(Level),
    layout=LAYOUTS,
    root=st.sampled_from([None, 0, "train"]),
    leaves=st.lists(LEAVES, max_size=2),
)


def test_every_role_has_one_row_of_traits():
    assert list(TRAITS) == list(Role)


@given(RECORDS)
def test_a_record_comes_back_as_it_was_from_one_line_that_starts_with_its_step(record):
    line = codec.encode(record)
    assert line.count(b"\n") == 1 and codec.step_of(line) == record.step
    assert codec.decode_line(line) == record


@given(
    st.binary(max_size=40)
    | st.recursive(st.none() | st.integers() | TEXT, st.lists).map(lambda x: json.dumps(x).encode())
)
def test_anything_else_is_a_value_error(data):
    for decode in (codec.decode_line, codec.decode_header):
        with pytest.raises(ValueError):
            decode(data)


def test_a_field_of_the_wrong_type_is_refused_and_an_unknown_one_is_not():
    line = {"step": 0, "seq": 0, "phase": "dump", "name": "x", "leaves": []}
    assert codec.decode_line(codec.encode(line | {"later": 1})).name == "x"
    with pytest.raises(ValueError):
        codec.decode_line(codec.encode(line | {"leaves": 3}))
    assert codec.decode_line(b'{"event":"later","seq":4}') == UnknownEvent(seq=4)


@pytest.mark.parametrize(
    "line",
    [
        Call(op="recv", group="0", members="0-1", number=0, id=0, step=0, tag=0, shapes=((),), dtypes=("int64",)),
        *(Ended(0, how, 0.5) for how in Ending),
        Started(2),
        Waiting(3, 1.0, 2.0),
        Stalled("a.py:1"),
    ],
)
def test_a_line_of_the_log_comes_back_as_it_was(line):
    assert codec.decode_log_line(codec.encode_log_line(line)) == line


def test_the_data_group_of_a_run_without_axes_is_the_data_axis():
    facts = codec.decode_line(b'{"event":"watch","seq":0,"data":"0-3"}')
    assert facts.groups == {Axis.DATA: "0-3"}
    assert json.loads(codec.encode(ModelFacts(facts.groups)))["data"] == "0-3"


@pytest.mark.parametrize("text", ["R", "P:sum", "S:1", "S:0:2"])
def test_a_placement_is_written_as_it_was_read(text):
    assert Placement.parse(text).text() == text
