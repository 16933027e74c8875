"""Between the schema's types and lines of JSON. Every decoder raises ValueError for a line that it cannot read."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from easy_debug.schema import checksum
from easy_debug.schema.collectives import Call, Ended, Ending, LogLine, Stalled, Started, Waiting
from easy_debug.schema.events import Event, UnknownEvent
from easy_debug.schema.header import VERSION, Header
from easy_debug.schema.leaf import Leaf
from easy_debug.schema.record import Record

RECORD_PREFIX = b'{"step":'
# What follows the step of an extra record.
EXTRA_MARK = b',"extra"'

_encoder = msgspec.json.Encoder()
_any = msgspec.json.Decoder()
_records = msgspec.json.Decoder(Record)
_EVENTS = {kind.__struct_config__.tag: kind for kind in Event.__subclasses__()}


class NewerFormatError(Exception):
    def __init__(self, version: int):
        self.version = version


def encode(line: Header | Record | Event | Call | dict[str, Any]) -> bytes:
    try:
        return _encoder.encode(line) + b"\n"
    except (
        UnicodeEncodeError
    ):  # A file name that is not UTF-8 holds lone surrogates, which only escapes can carry.
        return json.dumps(msgspec.to_builtins(line), separators=(",", ":")).encode() + b"\n"


def encode_index_line(line: Header | Record | Event) -> bytes:
    return checksum.added(encode(line))


def _fields(data: bytes) -> dict[str, Any]:
    try:
        fields = _any.decode(data)
    except (msgspec.DecodeError, UnicodeError):
        fields = json.loads(data)
    if not isinstance(fields, dict):
        raise ValueError("the line is no JSON object")
    return fields


def _convert(fields: dict[str, Any], kind: Any) -> Any:
    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from None


def decode_header(data: bytes) -> Header:
    fields = _fields(data)
    # Looked at first, since a later version may have another header.
    version = fields.get("version")
    if type(version) is int and version > VERSION:
        raise NewerFormatError(version)
    header = _convert(fields, Header)
    if not (header.version and header.writer):
        raise ValueError("the line is no header")
    if checksum.is_in(data) and not checksum.holds(data):
        raise ValueError("the header does not match its checksum")
    return header


def rewrite_header(data: bytes, **changes: Any) -> bytes:
    """Return a header as a merge leaves it. A change to None removes a field. Fields that we do not know are kept."""
    removed = {checksum.FIELD, *(name for name, value in changes.items() if value is None)}
    line = encode({name: value for name, value in (_fields(data) | changes).items() if name not in removed})
    return checksum.added(line) if checksum.is_in(data) else line


def decode_records(data: bytes) -> list[Record]:
    """Decode whole lines that are all records. One call for all is much faster than one a line."""
    try:
        return _records.decode_lines(data)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ValueError(str(error)) from None


def decode_line(data: bytes) -> Record | Event:
    """Decode a line of an index after its header."""
    fields = _fields(data)
    if type(fields.get("seq")) is not int:
        raise ValueError("the line has no number")
    if "event" not in fields:
        return _convert(fields, Record)
    kind = _EVENTS.get(str(fields["event"]))
    return _convert(fields, kind) if kind else UnknownEvent(seq=fields["seq"])


def step_of(data: bytes) -> int | None:
    """Return the step of a record's line without parsing the rest, or None for another line."""
    digits = data[len(RECORD_PREFIX) : data.find(b",")]
    return int(digits) if data.startswith(RECORD_PREFIX) and digits.isdigit() else None


def as_json(line: Record | Call) -> dict[str, Any]:
    """Return a line as the format page describes it, for users who want every field."""
    return json.loads(encode(msgspec.to_builtins(line)))


def encode_leaves(leaves: list[Leaf]) -> str:
    return encode({"leaves": leaves}).decode()


def decode_leaves(text: str) -> list[Leaf]:
    return _convert(_fields(text.encode()), dict[str, list[Leaf]])["leaves"]


def encode_log_line(line: LogLine) -> bytes:
    if isinstance(line, Call):
        return encode(line)
    if isinstance(line, Ended):
        return encode({line.how: line.id, "waited": line.waited})
    if isinstance(line, Started):
        return encode({"started": line.id})
    if isinstance(line, Waiting):
        return encode({"waiting": line.id, "waited": line.waited, "time": line.time})
    return encode({"stalled": line.source, "code": line.code})


def decode_log_line(data: bytes) -> LogLine | None:
    """Return None for a kind of line that a later release wrote."""
    fields = _fields(data)
    if "op" in fields:
        return _convert(fields, Call)
    for how in Ending:
        if how.value in fields:
            return _convert(fields | {"id": fields[how.value], "how": how}, Ended)
    if "started" in fields:
        return _convert({"id": fields["started"]}, Started)
    if "waiting" in fields:
        return _convert(fields | {"id": fields["waiting"]}, Waiting)
    return (
        _convert({"source": fields["stalled"], "code": fields.get("code")}, Stalled)
        if "stalled" in fields
        else None
    )
