"""Pickles, read without importing or calling anything that they name."""

from __future__ import annotations

import _compat_pickle
import collections
import datetime
import decimal
import pickle
import struct
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from easy_debug.base.errors import DamagedError, EasyDebugError
from easy_debug.store.formats import pickled_numpy
from easy_debug.store.formats.buffers import Cursor
from easy_debug.tensors.dense import Dense
from easy_debug.tensors.trees import StandIn

Builder = Callable[..., Any]


class Global(str):
    """The name of a class or function. It is only ever text."""


def _keys(keys: Iterable[Any]) -> list[Any]:
    """Refuse keys whose hash would take forever or overflow the stack."""
    keys = list(keys)
    for key in keys:
        pending, seen = [key], 0
        while pending and type(key) in (tuple, frozenset):
            part = pending.pop()
            if type(part) in (tuple, frozenset):
                seen += len(part)
                if seen > 1000:
                    raise EasyDebugError("a key in it has more than 1,000 parts")
                pending.extend(part)
    return keys


def _sized(value: Any) -> Any:
    if type(value) not in (list, tuple, bytes, bytearray, set, frozenset):
        raise TypeError("not a sequence")
    return value


def _mapping(kind: Any) -> Builder:
    def build(pairs: Any = ()) -> Any:
        pairs = list(pairs.items() if isinstance(pairs, dict) else _sized(pairs))
        _keys(pair[0] for pair in pairs)
        return kind(dict(pairs))

    return build


def _bytes(data: Any = b"", encoding: str = "latin1") -> bytes:
    if isinstance(data, str) and encoding in ("latin1", "latin-1"):
        return data.encode("latin1")
    return bytes(_sized(data))


def _moment(kind: Any) -> Builder:
    return lambda state, *zone: kind(_bytes(state), *zone)


_BUILDERS: dict[str, Builder] = {
    "builtins.set": lambda items=(): set(_keys(_sized(items))),
    "builtins.frozenset": lambda items=(): frozenset(_keys(_sized(items))),
    "builtins.complex": complex,
    "builtins.range": range,
    "builtins.bytes": _bytes,
    "builtins.bytearray": lambda *args: bytearray(_bytes(*args)),
    "builtins.dict": _mapping(dict),
    "builtins.list": lambda items=(): list(_sized(items)),
    "_codecs.encode": _bytes,
    "collections.OrderedDict": _mapping(collections.OrderedDict),
    "collections.Counter": _mapping(collections.Counter),
    "collections.defaultdict": lambda factory=None: {},
    "collections.deque": lambda items=(), maxlen=None: collections.deque(_sized(items), maxlen),
    "datetime.date": _moment(datetime.date),
    "datetime.time": _moment(datetime.time),
    "datetime.datetime": _moment(datetime.datetime),
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "decimal.Decimal": decimal.Decimal,
    "pathlib.PosixPath": lambda *parts: "/".join(parts).replace("//", "/"),
    "pathlib._local.PosixPath": lambda *parts: "/".join(parts).replace("//", "/"),
    **pickled_numpy.BUILDERS,
}
_NEW = ("copyreg.__newobj__", "copyreg._reconstructor")


class _Reader(pickle._Unpickler):
    """Python's own unpickler, with each opcode that would call or change an object replaced."""

    dispatch: ClassVar[Any] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]
    read: Callable[[int], bytes]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, cursor: Cursor, builders: Mapping[str, Builder], persistent: Builder | None):
        super().__init__(_Strict(cursor), encoding="latin1")
        self.builders, self.persistent = builders, persistent

    def find_class(self, module: str, name: str) -> Global:
        if type(module) is not str or type(name) is not str:
            raise TypeError("a name is not text")
        if (module, name) in _compat_pickle.NAME_MAPPING:
            module, name = _compat_pickle.NAME_MAPPING[module, name]
        module = _compat_pickle.IMPORT_MAPPING.get(module, module).replace("numpy.core", "numpy._core")
        return Global(f"{module}.{name}")

    def get_extension(self, code: int) -> None:
        self.stack.append(Global(f"<extension {code}>"))

    def persistent_load(self, key: Any) -> Any:
        return self.persistent(key) if self.persistent else StandIn("<persistent id>", (key,))

    def make(self, maker: Any, args: Any) -> Any:
        args = tuple(_sized(args))
        if not isinstance(maker, Global):
            return StandIn("<call>", (maker, *args))
        if maker in _NEW and args and isinstance(args[0], Global):
            return self.make(args[0], args[1:]) if maker == _NEW[0] else _reconstructed(args[0], args[2])
        if maker.startswith("torch._tensor._rebuild_from_type") and maker in self.builders:
            return self.builders[maker](self.make(args[0], args[2]), args[1], args[3])
        if maker in self.builders:
            return self.builders[maker](*args)
        if maker in _BUILDERS:
            try:
                return _BUILDERS[maker](*args)
            except TypeError:  # Such as a time zone of a class that we do not know.
                if maker.startswith("numpy"):
                    raise
        return StandIn(str(maker), args)

    def _instantiate(self, maker: Any, args: Any) -> None:
        self.stack.append(self.make(maker, args))

    def load_call(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = self.make(self.stack[-1], args)

    def load_call_with_keywords(self) -> None:
        keywords = self.stack.pop()
        self.load_call()
        self._set(self.stack[-1], [part for pair in keywords.items() for part in pair])

    def load_build(self) -> None:
        state = self.stack.pop()
        target = self.stack[-1]
        if isinstance(target, pickled_numpy.PickledDtype):
            target.restore(state)
        elif isinstance(target, StandIn):
            target.state = state
        elif isinstance(target, Dense) and not target.is_tensor:
            pickled_numpy.restore_array(target, state)

    def _set(self, target: Any, flat: list[Any]) -> None:
        entries = target.entries if isinstance(target, StandIn) else target
        if not isinstance(entries, dict):
            raise TypeError("items set on something that is no dict")
        for key, value in zip(_keys(flat[::2]), flat[1::2], strict=True):
            entries[key] = value

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, set):
            target.update(_keys(items))
        else:
            (target.items if isinstance(target, StandIn) else target).extend(items)

    def load_setitem(self) -> None:
        value, key = self.stack.pop(), self.stack.pop()
        self._set(self.stack[-1], [key, value])

    def load_setitems(self) -> None:
        flat = self.pop_mark()
        self._set(self.stack[-1], flat)

    def load_dict(self) -> None:
        flat = self.pop_mark()
        self.stack.append({})
        self._set(self.stack[-1], flat)

    def load_append(self) -> None:
        self._extend([self.stack.pop()])

    def load_appends(self) -> None:
        self._extend(self.pop_mark())

    def load_frozenset(self) -> None:
        items = _keys(self.pop_mark())
        self.stack.append(frozenset(items))

    def load_bytearray8(self) -> None:
        # The stock one allocates what the file claims before it reads.
        self.stack.append(bytearray(self.read(struct.unpack("<Q", self.read(8))[0])))

    dispatch[pickle.REDUCE[0]] = dispatch[pickle.NEWOBJ[0]] = load_call
    dispatch[pickle.NEWOBJ_EX[0]] = load_call_with_keywords
    dispatch[pickle.BUILD[0]] = load_build
    dispatch[pickle.SETITEM[0]] = load_setitem
    dispatch[pickle.SETITEMS[0]] = load_setitems
    dispatch[pickle.DICT[0]] = load_dict
    dispatch[pickle.APPEND[0]] = load_append
    dispatch[pickle.APPENDS[0]] = dispatch[pickle.ADDITEMS[0]] = load_appends
    dispatch[pickle.FROZENSET[0]] = load_frozenset
    dispatch[pickle.BYTEARRAY8[0]] = load_bytearray8


class _Strict:
    """Refuses a read past the end, which the unpickler would take for a short value."""

    def __init__(self, cursor: Cursor):
        self.cursor = cursor

    def read(self, size: int) -> bytes:
        cursor = self.cursor
        start = cursor.position
        if start + size > cursor.stop:
            raise DamagedError("it is truncated: its pickle ends early")
        cursor.position = start + size
        return bytes(cursor.buffer[start : start + size])

    def readline(self) -> bytes:
        cursor = self.cursor
        end = cursor.buffer.find(b"\n", cursor.position, min(cursor.stop, cursor.position + (1 << 28)))
        return self.read((cursor.stop if end < 0 else end) + 1 - cursor.position)


def _reconstructed(kind: Global, contents: Any) -> StandIn:
    """Stand in for what `copyreg._reconstructor` makes: a subclass of a built-in type, with that type's contents."""
    made = StandIn(str(kind), contents if type(contents) is tuple else ())
    if type(contents) is dict:
        made.entries = contents
    elif contents is not None and type(contents) is not tuple:
        made.items = contents if type(contents) is list else [contents]
    return made


def read_pickle(
    cursor: Cursor, builders: Mapping[str, Builder] | None = None, persistent: Builder | None = None
) -> Any:
    """Read one pickle, and leave the cursor behind it."""
    return _Reader(cursor, builders or {}, persistent).load()
