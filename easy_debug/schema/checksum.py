"""The field that ends each line of an index: the xxh3 of all that stands before it."""

from __future__ import annotations

import xxhash

FIELD = "sum"
_MARK = b',"sum":"'
_SUFFIX = _MARK + b'%s"}\n'
_SUFFIX_SIZE = len(_SUFFIX % bytes(16))


def added(line: bytes) -> bytes:
    """Take a JSON object and its newline."""
    body = line[:-2]
    return body + _SUFFIX % xxhash.xxh3_64_hexdigest(body).encode()


def is_in(line: bytes) -> bool:
    return line[-_SUFFIX_SIZE:].startswith(_MARK)


def holds(line: bytes) -> bool:
    return line[-_SUFFIX_SIZE:] == _SUFFIX % xxhash.xxh3_64_hexdigest(line[:-_SUFFIX_SIZE]).encode()


def all_hold(data: bytes, stops: list[int]) -> bool:
    """Take whole lines, and where each stops. This is quicker than asking `holds` of each."""
    ends, digest = [stop - _SUFFIX_SIZE for stop in stops], xxhash.xxh3_64_hexdigest
    digests = tuple([digest(data[start:end]) for start, end in zip([0, *stops], ends)])
    suffixes = b"".join([data[end:stop] for end, stop in zip(ends, stops)])
    return suffixes == (_SUFFIX.decode() * len(stops) % digests).encode()
