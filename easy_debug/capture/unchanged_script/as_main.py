"""Runs a script or a module in this process, as the `python` command would."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import pkgutil
import runpy
import sys
from types import ModuleType, TracebackType

# The command's own main module, whose globals would be cleared if nothing held it.
_replaced: list[ModuleType] = []


def _is_importable(path: str) -> bool:
    """Whether it is a folder or a zip file, in which Python looks for `__main__.py`."""
    return pkgutil.get_importer(path) is not None


def set_search_path(target: str, is_module: bool) -> None:
    """Replace the first entry of `sys.path`, which was made for our command."""
    # Under -P or -I, Python has put no entry there, and adds none but a folder or zip file that it is to run.
    is_safe = getattr(sys.flags, "safe_path", sys.flags.isolated)
    if not is_safe:
        del sys.path[0]
    if not is_module and _is_importable(target):
        sys.path.insert(0, os.path.join(os.getcwd(), target))
    elif not is_safe:
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(target)))


def _new_main() -> ModuleType:
    """It stays in place after the script, for its exit handlers and threads, and for pickle."""
    main = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    _replaced.append(sys.modules["__main__"])
    # Multiprocessing made the second name when it was imported. Spawned children's pickles use it.
    sys.modules["__main__"] = sys.modules["__mp_main__"] = main
    return main


def run(words: list[str], is_module: bool) -> None:
    main, target = _new_main(), words[0]
    sys.argv = list(words)
    if is_module or _is_importable(target):
        # What the interpreter itself calls for these.
        runpy._run_module_as_main(target if is_module else "__main__", alter_argv=is_module)  # type: ignore[attr-defined]
        return
    path = os.path.join(os.getcwd(), target)
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader)
    with open(path, "rb") as file:
        code = pkgutil.read_code(file)
        file.seek(0)
        source = file.read()
    exec(code or compile(source, path, "exec", dont_inherit=True), vars(main))


def _scripts_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None and traceback.tb_frame.f_globals.get("__name__", "").startswith("easy_debug."):
        traceback = traceback.tb_next
    return traceback


def report_uncaught(error: Exception) -> int:
    """Show the script's exception as Python would, without our frames. Return Python's exit status for it."""
    traceback = _scripts_frames(error.__traceback__)
    error = error.with_traceback(traceback)
    sys.last_type, sys.last_value, sys.last_traceback = type(error), error, traceback
    sys.excepthook(type(error), error, traceback)
    return 1


def hide_our_frames(interrupt: KeyboardInterrupt) -> None:
    """It must reach the interpreter, which then ends by the signal. So only its display is changed."""
    traceback, hook = _scripts_frames(interrupt.__traceback__), sys.excepthook

    def show(kind: type[BaseException], error: BaseException, _: TracebackType | None) -> None:
        sys.excepthook = hook
        hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = show
