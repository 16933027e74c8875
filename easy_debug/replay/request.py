"""What the user asked of `verify`. All that can be wrong with it is found before a script is started."""

from __future__ import annotations

import os
from typing import Any

from easy_debug.analysis.engine import registry
from easy_debug.analysis.options import Options
from easy_debug.base.errors import EasyDebugError
from easy_debug.base.text import suggestion
from easy_debug.replay.recorded.steps import Steps
from easy_debug.store.runs.run import open_run

DTYPES = ("float32", "float64", "same")
_FLAGS = (
    "steps",
    "include",
    "exclude",
    "layout",
    "rename",
    "by_value",
    "tolerance",
    "ignore",
    "strict",
    "attempt",
)


def outside_run(path: Any, run: str, flag: str) -> str:
    """Return the path in full, since the script may change the working directory."""
    full, inside = os.path.abspath(path), os.path.realpath(run)
    if os.path.commonpath([os.path.realpath(full), inside]) == inside:
        raise EasyDebugError(
            f"{flag} {path} lies in the run, and verify writes nothing there. Give another place."
        )
    return full


class Request:
    def __init__(self, run: Any, dtype: Any = None, save: Any = None, owns_models: bool = False, **flags: Any):
        """With `owns_models`, nothing will use the models again."""
        if unknown := [flag for flag in flags if flag not in _FLAGS]:
            raise EasyDebugError(f"verify has no flag {unknown[0]!r}.{suggestion(unknown[0], _FLAGS)}")
        self.dtype = dtype and str(dtype).removeprefix("torch.")
        if self.dtype not in (None, *DTYPES):
            raise EasyDebugError(f"the reference cannot be run in {self.dtype}; use {', '.join(DTYPES)}")
        self.options, self.owns_models = Options.of(**flags), owns_models
        registry.refuse_unknown_codes(self.options)
        self.steps = Steps(open_run(run), self.options)
        self.folder = None if save is None else outside_run(save, self.steps.run.path, "--save")
        if self.folder is not None and os.path.isfile(self.folder):
            raise EasyDebugError(f"--save {save} is a file. Give a folder.")
        self.firsts = self.steps.first_of_each_model()
