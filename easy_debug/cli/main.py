"""The `easy-debug` command. Each command's module is imported only when it runs, so that help is quick."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Sequence

from easy_debug.base.errors import EasyDebugError
from easy_debug.cli.arguments import parse
from easy_debug.cli.failures import answered, fail


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    as_json = "--json" in argv and "run" not in argv[: 1 + argv[0].startswith("--local")]
    try:
        arguments = parse(argv)
    except EasyDebugError as error:
        return fail(str(error), as_json)
    command = importlib.import_module(f"easy_debug.cli.{arguments.command}")
    if arguments.command == "run":
        try:
            launch = command.prepare(arguments)
        except EasyDebugError as error:
            return fail(str(error), False)
        return launch()  # What the script raises is its own.
    with contextlib.suppress(AttributeError):
        sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    return answered(functools.partial(command.main, arguments), arguments, sys.stdout)
