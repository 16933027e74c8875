"""`easy-debug run`."""

from __future__ import annotations

import argparse
import functools
import glob
import importlib.util
import os
import runpy
import shlex
import sys
from collections.abc import Callable

from easy_debug import config
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.selection import parse_pattern
from easy_debug.base.text import escape
from easy_debug.capture.recording import session
from easy_debug.interactive.console import write_whole
from easy_debug.ranks.job import job
from easy_debug.store.formats.detection import not_found


def _set_environment(arguments: argparse.Namespace) -> None:
    """Through the environment, so that the script's own easy_dump calls and its children follow too."""
    os.environ["ENABLE_EASY_DUMP"] = "1"
    for name in ("level", "steps", "ranks", "include", "exclude", "root", "path", "run_id"):
        if (value := getattr(arguments, name)) is not None:
            os.environ[f"EASY_DUMP_{name.upper()}"] = (
                parse_pattern(value).pattern if isinstance(value, list) else value
            )
    # The script may change its working directory.
    os.environ["EASY_DUMP_ROOT"] = os.path.abspath(config.settings().root)


def prepare(arguments: argparse.Namespace) -> Callable[[], int]:
    """Check everything that is ours to get wrong, and return what runs the script."""
    words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not words:
        raise EasyDebugError("run needs a script, or -m and a module. See `easy-debug run --help`.")
    if arguments.module:
        sys.path[0] = os.getcwd()
        if importlib.util.find_spec(words[0].partition(".")[0]) is None:
            raise EasyDebugError(f"there is no module named {words[0]}. Check the name and the working directory.")
    elif not os.path.exists(words[0]):
        raise not_found(words[0])
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(words[0]))
    _set_environment(arguments)
    from easy_debug.capture.unchanged_script.discovery import start

    found = start(arguments.phases, arguments.on_nonfinite, arguments.ops, not arguments.no_collectives)
    return functools.partial(_launch, words, arguments.module, found)


def _launch(words: list[str], is_module: bool, found: list[object]) -> int:
    # If the script spawns its ranks, the run is one that we did not make.
    sys.argv, before = list(words), _runs()
    try:
        if is_module:
            runpy.run_module(words[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(words[0], run_name="__main__")
    except Exception as error:
        session.finish(error)
        raise
    finally:
        _say_what_next(bool(found), before)
    return 0


def _runs() -> set[str]:
    settings = config.settings()
    return set(glob.glob(os.path.join(glob.escape(os.path.join(settings.root, settings.path)), "*")))


def _say_what_next(found_model: bool, before: set[str]) -> None:
    now, rank = session.existing(), job.who().rank
    if rank and os.environ.get("LOCAL_RANK") != "0":
        return
    folder = now.run_folder if now else next(iter(_runs() - before), None)
    lines = [] if found_model or (folder and not now) else ["no model was called, so none was recorded"]
    if folder:
        folder = folder if os.path.relpath(folder).startswith("..") else os.path.relpath(folder)
        lines += [f"the run is in {folder}", f"next: easy-debug check {shlex.quote(folder)}"]
    write_whole("".join(f"easy-debug: {escape(line)}\n" for line in lines), sys.stderr)
