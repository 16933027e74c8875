"""`easy-debug verify`."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TextIO

from easy_debug.base.errors import EasyDebugError, not_found
from easy_debug.capture.unchanged_script import as_main
from easy_debug.cli.failures import answered
from easy_debug.cli.output import flags, show
from easy_debug.replay.reference import script
from easy_debug.replay.request import Request, outside_run
from easy_debug.report.report import Report


def _take_standard_output() -> TextIO:
    """From here on, what the script or its libraries write there goes to standard error."""
    sys.stdout.flush()
    own = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    return own


def _answer(output: TextIO, arguments: argparse.Namespace, action: Callable[[], int]) -> int:
    sys.stdout.flush()
    status = answered(action, arguments, output)
    with contextlib.suppress(BrokenPipeError):
        output.flush()
    return status


def _verify(
    request: Request,
    arguments: argparse.Namespace,
    output: TextIO,
    home: str,
    models: Sequence[Any],
    optimizers: Sequence[Any],
) -> int:
    def action() -> int:
        from easy_debug.replay.verification import verify

        os.chdir(home)
        outcome = verify(request, {str(at): model for at, model in enumerate(models)}, optimizers)
        if not arguments.html and any(word.partition("=")[0] == "--html" for word in arguments.script):
            outcome.warn(
                "no page was written: --html stands after the script, which gets it. Put it before the run."
            )
        return show(Report(outcome, arguments.detailed), arguments, output)

    return _answer(output, arguments, action)


def main(arguments: argparse.Namespace) -> NoReturn:
    words = arguments.script
    if int(os.environ.get("WORLD_SIZE") or 1) > 1:
        raise EasyDebugError("verify runs the script as one process. Start it with --nproc-per-node 1.")
    if not arguments.module and not os.path.exists(words[0]):
        raise not_found(words[0])
    request = Request(arguments.run, arguments.dtype, arguments.save, owns_models=True, **flags(arguments))
    if arguments.html:
        arguments.html = outside_run(arguments.html, request.steps.run.path, "--html")
    as_main.set_search_path(words[0], arguments.module)
    if arguments.module and importlib.util.find_spec(words[0].partition(".")[0]) is None:
        raise EasyDebugError(f"there is no module named {words[0]}. Check the name and the working directory.")
    output = _take_standard_output()
    use = functools.partial(_verify, request, arguments, output, os.getcwd())
    run = functools.partial(
        script.run_until_called,
        [words[0], *arguments.from_launcher, *words[1:]],
        arguments.module,
        request.firsts,
        use,
    )
    script.leave(_answer(output, arguments, run))
