"""JSON, JSON Lines and plain text."""

from __future__ import annotations

import json
import re
from typing import Any

from easy_debug.base.errors import DamagedError, EasyDebugError

_WORDS = {"True": True, "False": False, "None": None}
# No leading zeros: "007" is a name.
_INTEGER = re.compile(r"[+-]?(0|[1-9]\d{0,4000})", re.ASCII)
_FLOAT = re.compile(r"[+-]?(((0|[1-9]\d*)(\.\d*)?|\.\d+)(e[+-]?\d+)?|inf|infinity|nan)", re.ASCII | re.IGNORECASE)


def _keep_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        # The last one wins, as everywhere else, but a difference in the others must still show.
        value |= {f"{key}#{n}": item for n, (key, item) in enumerate(pairs) if item is not value[key]}
    return value


def read_json(text: str, lines: bool = False) -> Any:
    """Return one document, or the list of them if there are several or the file is JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_keep_duplicates)
    blank = re.compile(r"[\s\ufeff\x1a]*")
    values, position = [], 0
    try:
        while (position := blank.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            value, position = decoder.raw_decode(text, position)
            values.append(value)
    except json.JSONDecodeError as error:
        cut = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        raise (DamagedError if cut else EasyDebugError)(
            f"it is {'truncated' if cut else 'not valid'} JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        ) from None
    if not values:
        raise EasyDebugError("it is empty")
    return values if lines or len(values) > 1 else values[0]


def parse_number(word: str) -> Any:
    if _INTEGER.fullmatch(word):
        return int(word)
    if _FLOAT.fullmatch(word):
        return float(word)
    if re.fullmatch(r"\([-+.\deinfa]+j\)|-?[\d.]+j", word):
        try:
            return complex(word)
        except ValueError:
            pass
    return None


def read_text(text: str) -> Any:
    """Return the text, or the one scalar that it spells."""
    word = text.strip()
    number = parse_number(word) if len(word) < 5000 else None
    return _WORDS.get(word, text) if number is None else number
