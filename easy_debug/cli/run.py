"""`easy-debug run`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import glob
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from easy_debug import config
from easy_debug.base.errors import EasyDebugError, not_found
from easy_debug.base.selection import parse_pattern
from easy_debug.capture.unchanged_script import as_main, start, subprocesses
from easy_debug.cli.farewell import Farewell, say
from easy_debug.ranks.job import job
from easy_debug.schema.file_names import RANK_PREFIX, index_name
from easy_debug.schema.roles import parse_phases

# The runs of the experiment, each with those of its ranks' indexes that are looked at.
_Runs = dict[str, set[str]]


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
    config.keep_environment()


def prepare(arguments: argparse.Namespace) -> Callable[[], int]:
    """Check everything that is ours to get wrong, and return what runs the script. Neither torch nor NumPy is imported."""
    words = arguments.script[1:] if arguments.script[:1] == ["--"] else arguments.script
    if not words:
        raise EasyDebugError("run needs a script, or -m and a module. See `easy-debug run --help`.")
    words = [words[0], *arguments.from_launcher, *words[1:]]
    if not arguments.module and not os.path.exists(words[0]):
        raise not_found(words[0])
    request = start.Request(
        parse_phases(arguments.phases),
        arguments.on_nonfinite,
        arguments.ops,
        not arguments.no_collectives,
        arguments.inside_compiled,
        arguments.repeatable,
    )
    farewell = Farewell(wants_verdict=not arguments.no_check)
    _set_environment(arguments)
    as_main.set_search_path(words[0], arguments.module)
    if arguments.module and importlib.util.find_spec(words[0].partition(".")[0]) is None:
        raise EasyDebugError(f"there is no module named {words[0]}. Check the name and the working directory.")
    start.start(request)
    subprocesses.pass_on(request)
    return functools.partial(_launch, words, arguments.module, farewell)


def _lifetime() -> Any:
    """Return the module that holds the session, if the script has come far enough to need it."""
    return sys.modules.get("easy_debug.capture.recording.lifetime")


def _launch(words: list[str], is_module: bool, farewell: Farewell) -> int:
    # If the script spawns its ranks, the run is one that we did not make.
    earlier_runs, has_failed = _runs(), True
    try:
        as_main.run(words, is_module)
    except Exception as error:
        uncaught = error
        _mark_failure(error, earlier_runs)
    except KeyboardInterrupt as interrupt:
        _mark_failure(interrupt, earlier_runs)
        as_main.hide_our_frames(interrupt)
        raise
    except SystemExit as leaving:
        if has_failed := leaving.code not in (None, 0):
            _mark_failure(leaving, earlier_runs)
        raise
    else:
        has_failed = False
        return 0
    finally:
        _say_what_next(earlier_runs, farewell, has_failed)
    return as_main.report_uncaught(uncaught)


def _mark_failure(error: BaseException, earlier_runs: _Runs) -> None:
    """End the run with the error. A job that has recorded nothing yet gets a run that says so."""
    with contextlib.suppress(Exception):
        from easy_debug.capture.recording import lifetime

        with contextlib.suppress(Exception):
            is_launcher = job.who().world_size == 1 and not lifetime.has_recorded() and _new_run(earlier_runs)
            if not is_launcher:
                lifetime.begin_run_of_failed_job()
        lifetime.finish(error)


def _runs() -> _Runs:
    settings = config.settings()
    experiment = glob.escape(os.path.join(settings.root, settings.path))
    runs: _Runs = {folder: set() for folder in glob.glob(os.path.join(experiment, "*"))}
    # A run with a name that was given is used again, and then only its indexes are new.
    for folder in runs:
        if os.path.basename(folder) == settings.run_id:
            runs[folder].update(glob.glob(f"{glob.escape(folder)}/{RANK_PREFIX}*/{index_name('*')}"))
    return runs


def _new_run(earlier_runs: _Runs) -> str | None:
    return next((folder for folder, indexes in _runs().items() if earlier_runs.get(folder) != indexes), None)


def _say_what_next(earlier_runs: _Runs, farewell: Farewell, has_failed: bool) -> None:
    if job.who().rank and os.environ.get("LOCAL_RANK") != "0":
        return
    session = _lifetime() and _lifetime().existing()
    folder = session.run_folder if session else _new_run(earlier_runs)
    may_still_train = sum(not thread.daemon for thread in threading.enumerate()) > 1
    if not (start.has_found_model() or may_still_train) and (session or not folder):
        say("no model was called, so none was recorded")
    if folder:
        farewell.announce(folder, has_failed)
