"""Settings, from the environment and from a `.env` file."""

from __future__ import annotations

import functools
import io
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from stat import S_ISREG
from typing import Any

from easy_debug.base.errors import EasyDebugError
from easy_debug.base.interruptions import pass_on_interruption
from easy_debug.base.selection import Selection, parse_pattern
from easy_debug.base.text import decode_text
from easy_debug.schema.levels import Level, parse_level

_SWITCH = {"1": True, "true": True, "yes": True, "on": True}
_SWITCH |= {"0": False, "false": False, "no": False, "off": False, "": False}


# In seconds, where EASY_DUMP_WAIT_SECONDS is not set.
USUAL_WAIT = 90.0


@dataclass(frozen=True)
class Settings:
    root: str = "logs"
    path: str = "default"
    run_id: str | None = None
    ranks: Selection | None = None
    steps: Selection | None = None
    include: re.Pattern[str] | None = None
    exclude: re.Pattern[str] | None = None
    level: Level = Level.TENSOR
    max_bytes: int | None = None
    keep_steps: int | None = None
    mirror: tuple[str, ...] = ()
    strict: bool = False
    stall_seconds: float = 10.0
    wait_seconds: float | None = None

    def wants_name(self, name: str) -> bool:
        if self.include is not None and not self.include.search(name):
            return False
        return self.exclude is None or not self.exclude.search(name)


def parse_switch(text: str) -> bool:
    try:
        return _SWITCH[text.strip().lower()]
    except KeyError:
        raise EasyDebugError("use 1, true, yes or on, or 0, false, no or off") from None


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d{1,2})?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match:
        raise EasyDebugError("write a size such as 500MB, 20GB or 2GiB")
    number, prefix, binary = match.groups()
    return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))


def parse_run_id(text: str) -> str:
    if text in ("", ".", "..") or re.search(r"[/\\\x00-\x1f]", text) or len(os.fsencode(text)) > 200:
        raise EasyDebugError(f"the run id {text!r} cannot name a folder; use a short name with no slash")
    return text


def _positive(kind: type) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not re.fullmatch(r"\d+" if kind is int else r"\d*\.?\d+", text) or kind(text) <= 0:
            raise EasyDebugError(f"use a {'whole ' if kind is int else ''}number above 0")
        return kind(text)

    return parse


_PARSERS: dict[str, Callable[[str], Any]] = {
    "root": os.path.expanduser,
    "path": str,
    "run_id": parse_run_id,
    "ranks": Selection.parse,
    "steps": Selection.parse,
    "include": parse_pattern,
    "exclude": parse_pattern,
    "level": lambda text: parse_level(text.lower()),
    "max_bytes": parse_size,
    "keep_steps": _positive(int),
    "mirror": lambda text: tuple(url.strip() for url in text.split(",") if url.strip()),
    "strict": parse_switch,
    "stall_seconds": _positive(float),
    "wait_seconds": _positive(float),
}
NAMES = [f"EASY_DUMP_{field.upper()}" for field in _PARSERS]
_ENABLE = "ENABLE_EASY_DUMP"

# os.environ.get costs a microsecond, and a call that is turned off may cost three.
_environ: dict[Any, Any] = os.environ._data  # type: ignore[attr-defined]
_KEYS = [os.environ.encodekey(name) for name in NAMES]
_ENABLE_KEY = os.environ.encodekey(_ENABLE)
_is_switched_off = False
_ON, _OFF = os.environ.encodevalue("1"), os.environ.encodevalue("0")

# Where `.env` is looked for, once recording has begun under one. Until then it is the working directory.
_home: str | None = None
# What `easy-debug run` has set. It still holds if the job clears its environment.
_kept: dict[str, str] = {}
_dotenv_cache: tuple[str, float, Any, dict[str, str]] = ("", 0.0, None, {})
_settings_cache: tuple[Any, Settings] = (None, Settings())


def _find_dotenv(folder: str) -> tuple[str, int, int] | None:
    while True:
        path = os.path.join(folder, ".env")
        # Not `os.path.isfile`, which would swallow a time-out that the job's signal handler raises.
        if os.access(path, os.F_OK) and S_ISREG((stat := os.stat(path)).st_mode):
            return path, stat.st_mtime_ns, stat.st_size
        if folder == os.path.dirname(folder):
            return None
        folder = os.path.dirname(folder)


def read_dotenv(path: str) -> dict[str, str]:
    """Return our variables in a `.env` file. Other programs' lines are none of our business."""
    from dotenv.main import resolve_variables
    from dotenv.parser import parse_stream

    with open(path, "rb") as file:
        bindings = list(parse_stream(io.StringIO(decode_text(file.read()), newline=None)))
    ours = {_ENABLE, *NAMES}
    for binding in bindings:
        word = re.match(r"\s*(?:export\s+|set\s+)?(\w+)", binding.original.string)
        if word and word[1] in ours and (binding.error or binding.value is None):
            raise EasyDebugError(f"{path}: cannot read the line that sets {word[1]}; write {word[1]}=VALUE")
    values = resolve_variables([(b.key, b.value) for b in bindings if b.key], override=False)
    return {name: value for name, value in values.items() if name in ours and value is not None}


def _dotenv() -> dict[str, str]:
    global _dotenv_cache
    try:
        folder = _home or os.getcwd()
    except FileNotFoundError:
        return {}
    cached_folder, expires, stamp, values = _dotenv_cache
    now = time.monotonic()
    if folder != cached_folder or now > expires:
        try:
            found = _find_dotenv(folder)
            if found != stamp:
                values = read_dotenv(found[0]) if found else {}
        except OSError as error:  # Someone else's file further up, which we may not read.
            pass_on_interruption(error)
            found, values = None, {}
        _dotenv_cache = (folder, now + 1.0, found, values)
    return values


def _parsed(name: str, text: str, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(text.strip())
    except EasyDebugError as error:
        raise EasyDebugError(f"{name}={text!r} cannot be understood: {error}") from None


_encoded = functools.cache(os.environ.encodekey)


def variable(name: str) -> str:
    """Return a variable of the environment, or "", without the cost of a KeyError where it is not set."""
    return os.environ[name] if _encoded(name) in _environ else ""


def switch_off() -> None:
    """For the rest of the process, whatever the script then sets."""
    global _is_switched_off
    os.environ[_ENABLE], _is_switched_off = "0", True


def enabled() -> bool:
    raw = _environ.get(_ENABLE_KEY)
    if raw == _OFF or _is_switched_off:
        return False
    if raw == _ON:
        return True
    text = (_kept or _dotenv()).get(_ENABLE) if raw is None else os.environ[_ENABLE]
    is_on = text is not None and _parsed(_ENABLE, text, parse_switch)
    if is_on:
        keep_dotenv()
    return is_on


def keep_environment() -> None:
    _kept.update({name: os.environ[name] for name in (_ENABLE, *NAMES) if name in os.environ})


def keep_dotenv() -> None:
    """Go on using the `.env` file that is in force now, wherever the job changes its directory to."""
    if _dotenv():
        set_home(_dotenv_cache[0])


def home() -> str | None:
    return _home


def set_home(folder: str | None) -> None:
    global _home
    _home = folder


def settings() -> Settings:
    """Return the settings in force now; the same object for as long as they do not change."""
    global _settings_cache
    from_file = _dotenv()
    key = (list(map(_environ.get, _KEYS)), from_file)
    if key != _settings_cache[0]:
        fields = {}
        for (field, parse), name in zip(_PARSERS.items(), NAMES):
            text = os.environ.get(name, _kept.get(name, from_file.get(name, "")))
            if text.strip():
                fields[field] = _parsed(name, text, parse)
        _settings_cache = (key, Settings(**fields))
    return _settings_cache[1]
