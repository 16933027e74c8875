"""Runs the benchmarks, all or those named, and prints a table. The temporary folder needs 6 GB."""

import importlib
import os
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))
sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

# A module is imported only for its own benchmarks, so that the GPU's needs none of the others' packages.
BY_MODULE = {
    "capturing": ("dumps", "watch", "ops", "memory", "size", "growth", "collectives", "gpu"),
    "at_scale": ("llama",),
    "peer": ("msprobe",),
    "reading": ("compare", "merges", "big_files", "scale", "sharded_modules"),
    "aligning": ("tokens", "by_value"),
    "laws": ("laws",),
    "verifying": ("verifying",),
    "pages": ("pages",),
    "detection": ("smallest_fault",),
}
MODULES = {name: module for module, names in BY_MODULE.items() for name in names}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(MODULES):
        sys.exit(f"there is no benchmark {unknown.pop()}; choose from {', '.join(MODULES)}")
    print("| Work | Measured | Target | Detail |\n|---|---|---|---|", flush=True)
    for name in sys.argv[1:] or MODULES:
        benchmark = getattr(importlib.import_module(MODULES[name]), name)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            benchmark()
