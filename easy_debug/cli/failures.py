"""Whatever goes wrong in a command ends as one line, and as JSON if that was asked for."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Callable
from typing import TextIO

from easy_debug.base.errors import EasyDebugError, describe
from easy_debug.base.text import escape

INCONCLUSIVE = 2


def complain(message: str) -> None:
    print(f"error: {escape(message)}", file=sys.stderr)


def fail(message: str, as_json: bool, output: TextIO | None = None) -> int:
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
        print(json.dumps(empty | {"summary": message, "warnings": [message]} | rest), file=output)
    return INCONCLUSIVE


def answered(command: Callable[[], int], arguments: argparse.Namespace, output: TextIO) -> int:
    """Return the command's exit status. `output` is where it prints."""
    as_json = getattr(arguments, "json", False)
    try:
        status = command()
        output.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), output.fileno())
        return getattr(arguments, "status", 0)
    except KeyboardInterrupt:
        return 130
    except EasyDebugError as error:
        return fail(str(error), as_json, output)
    except OSError as error:
        return fail(f"{error.filename or 'a file'}: {error.strerror or error}. Check the path.", as_json, output)
    except Exception as error:
        # Python's own exit status for this is 1, which would read as a finding.
        if os.environ.get("EASY_DEBUG_TRACEBACK"):
            raise
        return fail(
            f"the input is damaged, or this is our bug ({describe(error)}); EASY_DEBUG_TRACEBACK=1 shows more",
            as_json,
            output,
        )
