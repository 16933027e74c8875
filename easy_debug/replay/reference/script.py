"""Runs a script until it calls its model, and never lets it go on."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from easy_debug import config
from easy_debug.base.errors import EasyDebugError, describe
from easy_debug.capture.runtime.imports import when_imported
from easy_debug.capture.unchanged_script import as_main
from easy_debug.replay.recorded.model_step import ModelStep

# Takes the script's models and optimizers, and returns the exit status.
Use = Callable[[Sequence[Any], Sequence[Any]], int]
_INTERRUPTED = 130


def leave(status: int) -> NoReturn:
    """End the process without the script's `finally` blocks and exit handlers, which may save its state."""
    for child in multiprocessing.active_children():
        child.kill()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)


def _stop(use: Use, models: Sequence[Any], optimizers: Sequence[Any]) -> NoReturn:
    """A thread of its own is outside the script's autocast, `no_grad` and modes."""
    if threading.current_thread() is threading.main_thread():
        # The script's handlers may save a checkpoint.
        signal.signal(signal.SIGINT, lambda *_: leave(_INTERRUPTED))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    statuses: list[int] = []
    thread = threading.Thread(target=lambda: statuses.append(use(models, optimizers)), daemon=True)
    thread.start()
    thread.join()
    leave(statuses[0] if statuses else 2)


def _intercept(wanted: Sequence[ModelStep], use: Use, seen: list[Any]) -> None:
    from easy_debug.replay.reference.interception import Interception

    seen.append(Interception(wanted, functools.partial(_stop, use)))


def run_until_called(words: list[str], is_module: bool, wanted: Sequence[ModelStep], use: Use) -> NoReturn:
    """`wanted` has a step of each recorded model. The process ends with the status that `use` returns."""
    config.switch_off()
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    interceptions: list[Any] = []
    when_imported("torch", functools.partial(_intercept, wanted, use, interceptions))
    advice = (
        "give it the arguments for one device"
        if "WORLD_SIZE" in os.environ
        else "if it wants torchrun's variables, use torchrun --nproc-per-node 1 -m easy_debug verify"
    )
    try:
        as_main.run(words, is_module)
    except Exception as error:
        as_main.report_uncaught(error)
        raise EasyDebugError(
            f"{words[0]} failed before it called its model ({describe(error)}). It must run as one process; {advice}."
        ) from None
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            how = f"status {leaving.code}" if isinstance(leaving.code, int) else repr(str(leaving.code))
            raise EasyDebugError(
                f"{words[0]} exited with {how} before it called its model. Check its arguments."
            ) from None
    for interception in interceptions:
        interception.stop_if_called()
    raise EasyDebugError(
        f"{words[0]} ended without calling a model. Give it the arguments that make it run in this one process."
    )
