"""What the writer and the readers of a run agree on: file names, and lines of JSON."""

from __future__ import annotations

import json
import re
from typing import Any

try:
    import orjson
except ImportError:  # Slower, but recording then needs no compiled package beyond torch and NumPy.
    orjson = None  # type: ignore[assignment]

FORMAT = "easy-debug"
VERSION = 1
INDEX_NAME = re.compile(r"(?:(.*?)/)??(rank_\d+/)?index-(\w+)\.jsonl", re.DOTALL)
TEMPORARY = ".tmp"


def index_name(writer: str) -> str:
    return f"index-{writer}.jsonl"


def rank_folder(rank: int) -> str:
    return f"rank_{rank:05d}"


def encode_line(line: dict[str, Any]) -> bytes:
    if orjson is not None:
        try:
            return orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)
        except TypeError:  # A lone surrogate, or an integer past 64 bits.
            pass
    return json.dumps(line, separators=(",", ":")).encode() + b"\n"


def decode_line(data: bytes) -> Any:
    if orjson is not None:
        try:
            return orjson.loads(data)
        except ValueError:
            pass
    return json.loads(data)
