"""Which weights were paired by their values."""

from __future__ import annotations

import re
from collections.abc import Mapping

from easy_debug.base.text import count

_SHOWN = 8
_LAYER = re.compile(r"(?<![^. ])\d+(?=\.)")


def lines(origins: Mapping[str, str], detailed: bool) -> list[str]:
    """Layers that are paired alike share a line. Those that were rearranged come first."""
    if not origins:
        return []
    alike: dict[str, list[str]] = {}
    for line in (f"{name} = {origin}" for name, origin in origins.items()):
        # Only a number that both sides share is left out, or layers in another order would not show.
        layer = "" if detailed else next(iter(_LAYER.findall(line)), "")
        is_shared = all(_LAYER.findall(name)[:1] == [layer] for name in re.split(" [=+] ", line))
        pattern = " ".join(_LAYER.sub("*", word, count=1) for word in line.split(" ")) if is_shared else line
        alike.setdefault(pattern, []).append(line)
    entries = [pattern if len(own) > 1 else own[0] for pattern, own in alike.items()]
    if not detailed:
        entries.sort(key=lambda entry: ("elements" in entry, "," not in entry and "+" not in entry))
    shown = entries if detailed else entries[:_SHOWN]
    rest = " (--detailed lists all)" if len(shown) < len(entries) else ""
    return [f"{count(len(origins), 'tensor')} paired by value{rest}:", *(f"  {entry}" for entry in shown)]
