"""Runs the benchmarks, all or those named, and prints a table. The temporary folder needs 6 GB."""

import os
import sys
import tempfile
from pathlib import Path

# The GPU benchmark runs from a bare checkout too, with torch and NumPy alone.
sys.path.append(str(Path(__file__).resolve().parent.parent))
sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

import aligning
import at_scale
import capturing
import detection
import laws
import peer
import reading
import verifying

ALL = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(
            capturing.dumps,
            capturing.watch,
            capturing.ops,
            capturing.memory,
            capturing.size,
            capturing.growth,
            capturing.collectives,
            capturing.gpu,
            at_scale.llama,
            peer.msprobe,
        ),
        *(
            reading.compare,
            reading.merges,
            reading.big_files,
            reading.scale,
            reading.sharded_modules,
            aligning.tokens,
            aligning.by_value,
            laws.laws,
            verifying.verifying,
            detection.smallest_fault,
        ),
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(ALL):
        sys.exit(f"there is no benchmark {unknown.pop()}; choose from {', '.join(ALL)}")
    print("| Work | Measured | Target | Detail |\n|---|---|---|---|")
    for name in sys.argv[1:] or ALL:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            ALL[name]()
