"""Printing and logging from several ranks."""

from __future__ import annotations

import io
import logging
import sys
from typing import Any

from easy_debug.base.selection import Selection, selects
from easy_debug.interactive.exchange import exchange
from easy_debug.ranks.job import job

_logger = logging.getLogger("easy_debug")
_FORMAT = "%(asctime)s %(levelname)s %(filename)s:%(lineno)d [rank %(rank)d] %(message)s"


def _render(args: tuple[Any, ...], print_kwargs: dict[str, Any]) -> str:
    text = io.StringIO()
    print(*args, **{**print_kwargs, "file": text})
    return text.getvalue()


def write_whole(text: str, file: Any = None) -> None:
    """One write, so that another rank's text cannot land in the middle of it."""
    if (file := file or sys.stdout) is not None:
        file.write(text)
        file.flush()


def rank_print(*args: Any, dst: Any = 0, **print_kwargs: Any) -> None:
    """Print on the given rank or ranks. `dst=None` means all."""
    if selects(Selection.of(dst), job.who().rank):
        write_whole(_render(args, print_kwargs), print_kwargs.get("file"))


def rank_log(msg: object, *args: Any, level: int = logging.INFO, dst: Any = 0) -> None:
    """Log on the given rank or ranks. `dst=None` means all."""
    if selects(Selection.of(dst), job.who().rank):
        if _logger.hasHandlers():
            _logger.log(level, msg, *args, stacklevel=2)
        elif level >= logging.INFO:
            # With no handler, logging would drop the line that the user asked for.
            _RankHandler().handle(
                _logger.makeRecord(_logger.name, level, *_logger.findCaller(stacklevel=2)[:2], msg, args, None)
            )


class _RankHandler(logging.StreamHandler):
    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter(_FORMAT))

    def format(self, record: logging.LogRecord) -> str:
        # Asked each time, since the process group may come up after logging does.
        record.rank = job.who().rank
        return super().format(record)


def configure_logging(level: int | str = logging.INFO) -> None:
    """Make log lines on the console carry time, level, file, line and rank. Other handlers stay."""
    root = logging.getLogger()
    for handler in list(root.handlers):
        on_console = type(handler) is logging.StreamHandler and handler.stream in (sys.stdout, sys.stderr)
        if on_console or isinstance(handler, _RankHandler):
            root.removeHandler(handler)
    root.addHandler(_RankHandler())
    root.setLevel(level)


def print_in_order(*args: Any, group: Any = None, **print_kwargs: Any) -> None:
    """Collective. Print every rank's text, whole and in rank order."""
    # One rank prints it all: torchrun's --tee reads each rank's output at its own pace.
    exchange(
        "print_in_order",
        group,
        _render(args, print_kwargs),
        lambda texts: write_whole("".join(texts[rank] for rank in sorted(texts)), print_kwargs.get("file")),
    )
