"""The `easy-debug` command. Each command's module is imported only when it runs, so that help is quick."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
from collections.abc import Sequence

from easy_debug.base.errors import EasyDebugError, describe
from easy_debug.base.text import escape
from easy_debug.cli.arguments import parse

INCONCLUSIVE = 2


def complain(message: str) -> None:
    print(f"error: {escape(message)}", file=sys.stderr)


def _fail(message: str, as_json: bool) -> int:
    complain(message)
    if as_json:
        empty = {"schema": 1, "verdict": "inconclusive", "compared": 0, "first": None, "findings": []}
        rest: dict[str, object] = {
            "differences": 0,
            "first_inexact": None,
            "notes": [],
            "checks": [],
            "suspicions": [],
            "filters": {},
        }
        print(json.dumps(empty | {"summary": message, "warnings": [message]} | rest))
    return INCONCLUSIVE


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    as_json = "--json" in argv and "run" not in argv[: 1 + argv[0].startswith("--local")]
    try:
        arguments = parse(argv)
    except EasyDebugError as error:
        return _fail(str(error), as_json)
    command = importlib.import_module(f"easy_debug.cli.{arguments.command}")
    if arguments.command == "run":
        try:
            launch = command.prepare(arguments)
        except EasyDebugError as error:
            return _fail(str(error), False)
        return launch()  # What the script raises is its own.
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        status = command.main(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return getattr(arguments, "status", 0)
    except KeyboardInterrupt:
        return 130
    except EasyDebugError as error:
        return _fail(str(error), as_json)
    except OSError as error:
        return _fail(f"{error.filename or 'a file'}: {error.strerror or error}. Check the path.", as_json)
    except Exception as error:
        # Python's own exit status for this is 1, which would read as a finding.
        if os.environ.get("EASY_DEBUG_TRACEBACK"):
            raise
        return _fail(
            f"the input is damaged, or this is our bug ({describe(error)}); EASY_DEBUG_TRACEBACK=1 shows more",
            as_json,
        )
