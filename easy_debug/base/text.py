"""Text from users, and numbers for them."""

from __future__ import annotations

import codecs
import difflib
from collections.abc import Iterable, Sequence

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def wide_encoding(data: bytes) -> str | None:
    """Return the UTF-16 or UTF-32 encoding that the data starts in, if any."""
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:16]
    if len(head) >= 2:
        for zeros, letters, encoding in ((1, 0, "utf-16-le"), (0, 1, "utf-16-be")):
            if not any(head[zeros::2]) and all(byte >= 9 for byte in head[letters::2]):
                return encoding
    return None


def decode_text(data: bytes) -> str:
    """Decode text as editors save it. Different bytes never become the same stand-in character."""
    try:
        return data.decode(wide_encoding(data) or "utf-8-sig")
    except UnicodeDecodeError:
        pass
    try:
        return data.decode("cp1252")
    except UnicodeDecodeError:
        return data.decode("latin-1")


def escape(text: str) -> str:
    """Show control characters instead of sending them to the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shorten(text: str, width: int = 100) -> str:
    if len(text) <= width:
        return text
    return f"{text[: width * 2 // 3]}...{text[-(width // 3 - 3) :]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Sequence[str], most: int = 3) -> str:
    shown = ", ".join(shorten(name) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def byte_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:.1f} TB"


def number(value: object, digits: int = 4) -> str:
    if value is None:
        return "-"
    return f"{value:.{digits}g}" if isinstance(value, (float, complex)) else shorten(repr(value), 60)


def numbers_apart(a: object, b: object) -> tuple[str, str]:
    """Write two numbers with as many digits as it takes to tell them apart."""
    digits = next((d for d in range(4, 17) if number(a, d) != number(b, d)), 17)
    return number(a, digits), number(b, digits)


def number_pair(a: object, b: object) -> str:
    return " against ".join(numbers_apart(a, b))


def tensor_type(dtype: str, shape: Sequence[int]) -> str:
    return f"{dtype}{list(shape)}"


def suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
