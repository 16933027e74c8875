"""The job's own frames, from a traceback or from what `faulthandler` wrote of all threads."""

from __future__ import annotations

import re
from typing import NamedTuple

_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^ +File "(.*)", line (\d+),? in (.*)$', re.MULTILINE)
# The run may come from another machine, so only a path's shape tells whose it is. A user's folder may have our name.
_OURS = re.compile(
    r"(?:^|/)easy_debug/(?:(?:adapters|capture|cli|device|interactive)/|(?:__main__|easy_dump)\.py$)"
    r"|/bin/easy-debug$|^<frozen runpy>$|/runpy\.py$"
)
_LIBRARY = re.compile(r".*/(?:(?:site|dist)-packages|lib/python[\d.]+t?)/|(?=<)")
_MOST_FRAMES = 40


class Frame(NamedTuple):
    is_users: bool
    text: str


def _frames(text: str) -> list[Frame]:
    frames = []
    for path, line, function in _FRAME.findall(text):
        if not _OURS.search(path):
            library = _LIBRARY.match(path)
            frames.append(Frame(not library, f"{path[library.end() if library else 0 :]}:{line} in {function}"))
    return frames


def job_frames(stack: str) -> list[Frame]:
    """Return them innermost first. Of several threads, those that run the user's code, the main one first."""
    traceback, *threads = _THREAD.split(stack)
    if not threads:
        return _frames(traceback.rpartition("Traceback (most recent call last)")[2])[::-1][:_MOST_FRAMES]
    main, *others = map(_frames, reversed(threads))
    busy = (frames for frames in others if any(frame.is_users for frame in frames))
    rest = [frame for frames in busy for frame in (Frame(False, "Another thread:"), *frames[:_MOST_FRAMES])]
    return [*main[:_MOST_FRAMES], *rest[: 2 * _MOST_FRAMES]]
