"""What another recorder costs the same step."""

from __future__ import annotations

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

from gpt import SMALL, gpt, trainer
from timing import ratio, show

_PACKAGE = "mindstudio-probe"
_WORK = "Step with every module's statistics under msprobe"


def _measure() -> None:
    from msprobe.pytorch import PrecisionDebugger

    plain, model = gpt(SMALL), gpt(SMALL)
    step = trainer(model, SMALL)[1]
    # L0 is its name for the level of modules.
    debugger = PrecisionDebugger(task="statistics", level="L0", dump_path=os.path.abspath("dumps"))

    def probed() -> None:
        debugger.start(model=model)
        step()
        debugger.stop()
        debugger.step()

    ratio(f"{_WORK} {importlib.metadata.version(_PACKAGE)}", None, probed, trainer(plain, SMALL)[1], 25)
    # A peer that recorded nothing would look cheap.
    dumps = [json.loads(path.read_text())["data"] for path in Path("dumps").rglob("dump.json")]
    assert len(dumps) > 25 and all(len(dump) >= len(list(model.modules())) for dump in dumps)


def msprobe() -> None:
    try:
        importlib.metadata.version(_PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        show(_WORK, "not measured", note=f"needs the package `{_PACKAGE}`")
        return
    # In a process of its own, since it patches torch for good.
    code = f"import sys; sys.path[:] = {sys.path!r}; import peer; peer._measure()"
    told = subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True, check=True).stdout
    # Its log goes to the same stream as our row.
    print(*(line for line in told.splitlines() if _WORK in line), flush=True)
