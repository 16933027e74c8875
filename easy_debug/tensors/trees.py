"""Any value as a tree of dicts, lists and tuples, with tensors and scalars as its leaves."""

from __future__ import annotations

import copyreg
import dataclasses
import datetime
import decimal
import enum
import os
import re
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from typing import Any

import numpy as np

from easy_debug.base.errors import EasyDebugError
from easy_debug.base.interruptions import pass_on_interruption
from easy_debug.base.text import shorten
from easy_debug.tensors import torch_tensors
from easy_debug.tensors.dense import Dense

MAX_DEPTH = 200
# Shared references may repeat this many nodes, and a hundred times the distinct ones.
MAX_REPEATED = 1_000_000
# Longer lists of numbers are compared as one array.
LONG_LIST = 64
CLASS_KEY = "__class__"
# Starts the text that stands for a value which cannot be read. As text, it survives every file format.
UNSEEN_PREFIX = "only a repr was seen: "
SCALARS = (type(None), bool, int, float, complex, str, bytes)
Path = tuple[Any, ...]


class StandIn:
    """An object from a pickle, whose class was never imported: its name and its fields."""

    def __init__(self, class_name: str, args: tuple[Any, ...] = ()):
        self.class_name = class_name
        self.args = args
        self.state: Any = None
        self.items: list[Any] = []
        self.entries: dict[Any, Any] = {}

    @property
    def fields(self) -> dict[Any, Any]:
        fields: dict[Any, Any] = dict(enumerate([*self.args, *self.items]))
        state = self.state
        # Classes with __slots__ pickle a pair of dicts.
        paired = type(state) is tuple and len(state) == 2 and all(s is None or type(s) is dict for s in state)
        for part in state if paired else [state]:
            if isinstance(part, dict):
                fields.update(part)
            elif part is not None:
                fields["__state__"] = part
        return fields | self.entries

    def __getattr__(self, name: str) -> Any:
        if "entries" in self.__dict__ and not name.startswith("__") and name in (fields := self.fields):
            return fields[name]
        raise AttributeError(name)

    def __getitem__(self, key: Any) -> Any:
        return self.fields[key]

    def __repr__(self) -> str:
        return f"<{self.class_name} with fields {', '.join(map(str, self.fields))}>"


@dataclasses.dataclass(eq=False)
class Disputed:
    """A leaf of a checkpoint whose replicas disagree: two of its files, and the value by each."""

    files: tuple[str, str]
    versions: tuple[Any, Any]

    def __str__(self) -> str:
        return f"the replicas in {self.files[0]} and {self.files[1]} disagree"


_READABLE = (Dense, Disputed, StandIn, Mapping, MappingView, tuple, list, deque, set, frozenset)


def _qualified(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '?')}.{getattr(thing, '__qualname__', type(thing).__name__)}"


def _unseen(value: Any) -> str:
    return UNSEEN_PREFIX + shorten(stable_repr(value))


def is_unseen(leaf: Any) -> bool:
    return type(leaf) is str and leaf.startswith(UNSEEN_PREFIX)


def _as_pickled(value: Any) -> StandIn | str:
    """Return a live object's class and fields, as its pickle would hold them, or the text that stands for it."""
    if dataclasses.is_dataclass(value):
        stand_in = StandIn(_qualified(type(value)))
        stand_in.state = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        return stand_in
    if isinstance(value, Iterator):  # Reading it would use it up.
        return _unseen(value)
    try:
        reducer = copyreg.dispatch_table.get(type(value))
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(2)
        if isinstance(reduced, str):  # A global, such as torch.channels_last.
            return reduced
        padded: Any = (*reduced, None, None, None)
        maker, args, state, items, entries = padded[:5]
        if getattr(maker, "__name__", "") == "__newobj__":
            maker, args = args[0], args[1:]
        stand_in = StandIn(_qualified(maker) if isinstance(maker, type) else _qualified(type(value)), tuple(args))
        stand_in.state, stand_in.items, stand_in.entries = state, list(items or ()), dict(entries or ())
    except Exception as error:
        pass_on_interruption(error)
        return _unseen(value)
    return stand_in


def stable_repr(value: Any) -> str:
    """Return repr() without memory addresses, which differ between equal runs."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value))


def _as_leaf(value: Any) -> Any:
    """Return the leaf or small tree that a value stands for, or the value if it has children."""
    if isinstance(value, np.generic):
        if isinstance(value, (np.void, np.datetime64, np.timedelta64)) or type(value.item()) not in SCALARS:
            return _as_leaf(np.asarray(value))
        return value.item()
    if isinstance(value, np.ma.MaskedArray):
        return {"data": value.filled(), "mask": np.ma.getmaskarray(value)}
    if isinstance(value, np.ndarray):
        value = Dense(np.asarray(value))
    if isinstance(value, Dense):
        if value.raw.dtype.names:
            return {name: Dense(value.raw[name], backing=value.backing) for name in value.raw.dtype.names}
        return value.raw.tolist() if value.raw.dtype.hasobject else value
    return _as_scalar(value)


def _name_of(code: Any) -> str:
    if isinstance(code, types.ModuleType):
        return code.__name__
    # Different lambdas and closures have the same name.
    is_anonymous = isinstance(code, types.FunctionType) and (code.__closure__ or code.__name__ == "<lambda>")
    return _unseen(code) if is_anonymous and "<" in code.__qualname__ else _qualified(code)


def _as_scalar(value: Any) -> Any:
    """Return the plain scalar that a value stands for, or else the value."""
    if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)):
        return _name_of(value)
    if isinstance(value, (bytearray, memoryview)):
        return bytes(value)
    if isinstance(value, (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, range)):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if type(value).__module__ == "torch" and type(value).__name__ in ("dtype", "layout", "qscheme", "device"):
        return str(value)
    if not isinstance(value, enum.Enum):
        kind: Any = next((kind for kind in SCALARS if isinstance(value, kind)), None)
        if kind is not None:
            return "".join([value, ""]) if kind is str else kind(value)
    return value


def _children(value: Any) -> tuple[type, Iterable[tuple[Any, Any]]]:
    if isinstance(value, Mapping):
        return dict, value.items()
    if isinstance(value, tuple):
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
        return (dict, zip(names, value)) if names and len(names) == len(value) else (tuple, enumerate(value))
    if isinstance(value, (list, deque, MappingView)):
        return list, enumerate(value)  # type: ignore[arg-type]
    if isinstance(value, (set, frozenset)):
        return list, enumerate(sorted(value, key=stable_repr))
    return dict, [(CLASS_KEY, value.class_name), *value.fields.items()]


def _plain_key(key: Any) -> Any:
    if type(key) in SCALARS:
        return key
    if isinstance(key, tuple):
        return tuple(map(_plain_key, key))
    if isinstance(key, StandIn):
        return f"{key.class_name}{tuple(map(_plain_key, key.fields.values()))!r}"
    if isinstance(key, (np.generic, str, int)) and type(leaf := _as_leaf(key)) in SCALARS:
        return leaf
    if isinstance(key, Dense):
        return f"tensor({key.values().ravel()[:8].tolist()})"
    if isinstance(key, frozenset):
        return f"frozenset({sorted(map(stable_repr, key))})"
    return stable_repr(key)


class _Normaliser:
    def __init__(self, on_tensor: Callable[[Any], Any]):
        self.on_tensor = on_tensor
        self.open: dict[int, int] = {}
        # The value is kept so that its id is not used again.
        self.done: dict[int, tuple[Any, Any, int]] = {}
        self.nodes = self.repeated = 0

    def walk(self, value: Any, depth: int) -> Any:
        self.nodes += 1
        if type(value) in SCALARS:
            return value
        key = id(value)
        if key in self.done:
            self.repeated += self.done[key][2]
            if self.repeated > MAX_REPEATED + 100 * self.nodes:
                raise EasyDebugError(f"its shared references expand to more than {MAX_REPEATED:,} values")
            return self.done[key][1]
        if key in self.open:
            return f"<cycle: {depth - self.open[key]} up>"
        if depth > MAX_DEPTH:
            raise EasyDebugError(f"it is nested more than {MAX_DEPTH} levels deep")
        before = self.nodes + self.repeated
        self.open[key] = depth
        result = self._convert(value, depth)
        del self.open[key]
        self.done[key] = (value, result, self.nodes + self.repeated - before)
        return result

    def _convert(self, value: Any, depth: int) -> Any:
        if torch_tensors.is_tensor(value):
            return self.on_tensor(value)
        if type(value) not in (dict, list, tuple):
            value = _as_leaf(value)
            if type(value) not in SCALARS and not isinstance(value, _READABLE):
                value = _as_pickled(value)
            if type(value) in SCALARS or isinstance(value, (Dense, Disputed)):
                return value
        kind, children = _children(value)
        if kind is not dict:
            return kind([self.walk(child, depth + 1) for _, child in children])
        tree: dict[Any, Any] = {}
        for key, child in children:
            plain = _plain_key(key)
            tree[f"{plain}#{len(tree)}" if plain in tree else plain] = self.walk(child, depth + 1)
        return tree


def normalise(value: Any, on_tensor: Callable[[Any], Any] = torch_tensors.from_torch) -> Any:
    """Return the tree of a value. An object becomes a dict of its fields; a cycle becomes a note."""
    return _Normaliser(on_tensor).walk(value, 0)


def numbers_as_array(tree: Any) -> Dense | None:
    """Return a number, or a rectangular list of numbers of one type, as an array."""
    level = [tree]
    while level and all(type(node) in (list, tuple) for node in level):
        if len({len(node) for node in level}) > 1:
            return None
        level = [child for node in level for child in node]
    kinds = set(map(type, level))
    if not kinds or not (kinds <= {int, float} or kinds == {bool} or kinds == {complex}):
        return None
    if int in kinds and max(abs(n) for n in level if type(n) is int) >= (2**63 if len(kinds) == 1 else 2**53):
        return None
    return Dense(np.array(tree))


def walk(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the leaves of a tree. An empty container is a leaf, so that it cannot go unnoticed."""
    if type(tree) is dict and tree:
        for key, child in tree.items():
            yield from walk(child, (*path, key))
    elif type(tree) in (list, tuple) and tree:
        array = numbers_as_array(tree) if len(tree) > LONG_LIST else None
        if array is not None:
            array.note = "list"
            yield path, array
        else:
            for index, child in enumerate(tree):
                yield from walk(child, (*path, index))
    else:
        yield path, [] if type(tree) is tuple else tree


def named_leaves(tree: Any) -> dict[str, tuple[Path, Any]]:
    """Return the leaves by dotted path. Keys that read the same, as 1 and "1", are kept apart."""
    groups: dict[str, list[tuple[Path, Any]]] = {}
    for path, leaf in walk(tree):
        groups.setdefault(".".join(map(str, path)), []).append((path, leaf))
    return {
        name if len(group) == 1 else ".".join(map(repr, path)): (path, leaf)
        for name, group in groups.items()
        for path, leaf in group
    }


def flatten(tree: Any) -> dict[str, Any]:
    if isinstance(tree, Dense):
        return {"": tree}
    return {name: leaf for name, (_, leaf) in named_leaves(tree).items()}


def map_dense(change: Callable[[Dense], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {key: map_dense(change, child) for key, child in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(map_dense(change, child) for child in tree)
    return change(tree) if isinstance(tree, Dense) else tree
