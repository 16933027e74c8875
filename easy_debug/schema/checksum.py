"""The field that ends each line of an index: the xxh3 of all that stands before it."""

from __future__ import annotations

import xxhash

FIELD = "sum"
_MARK = b',"sum":"'
_SUFFIX = _MARK + b'%b"}\n'
_SUFFIX_SIZE = len(_SUFFIX % bytes(16))


def added(line: bytes) -> bytes:
    """Take a JSON object and its newline."""
    body = line[:-2]
    return body + _SUFFIX % xxhash.xxh3_64_hexdigest(body).encode()


def is_in(line: bytes) -> bool:
    return line[-_SUFFIX_SIZE:].startswith(_MARK)


def holds(line: bytes) -> bool:
    return line[-_SUFFIX_SIZE:] == _SUFFIX % xxhash.xxh3_64_hexdigest(line[:-_SUFFIX_SIZE]).encode()
