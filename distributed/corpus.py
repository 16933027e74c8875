"""A frozen corpus: the gallery's runs, recorded once, with all that was said of them.

python distributed/corpus.py freeze FOLDER     record what FOLDER lacks, and keep today's reports
python distributed/corpus.py check FOLDER      judge the same runs again, and show each report that changed

Freeze before a change to analysis that should alter no verdict, and check after each step of it.
"""

from __future__ import annotations

import argparse
import difflib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import gallery

import easy_debug as ed

LEVELS = ("tensor", "fingerprint")
CASES = gallery.fault_cases("faulty") + gallery.fault_cases("correct") + gallery.correct_cases()


def reports(root: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield a label and the lines of each report: the detailed text, then the fields of the first finding."""
    for level in LEVELS:
        for case in CASES:
            run = root / level / case.folder
            found = {"check": ed.check(run, detailed=True)}
            for baseline in case.baselines:
                found[baseline.folder] = ed.compare_runs(run, root / level / baseline.folder, detailed=True)
            for against, report in found.items():
                first = report.to_json()["first"] or {}
                fields = [f"{name}: {value}" for name, value in first.items()]
                yield f"{level} {case.folder} {against}", [*str(report).splitlines(), *fields]


def freeze(root: Path) -> int:
    for level in LEVELS:
        if not (root / level).exists():
            gallery.record(str(root / level), CASES, level)
    frozen = dict(reports(root))
    (root / "reports.json").write_text(json.dumps(frozen, indent=0))
    print(f"{len(frozen)} reports frozen")
    return 0


def check(root: Path, ignored: str) -> int:
    frozen = json.loads((root / "reports.json").read_text())
    changed = 0
    for label, lines in reports(root):
        before, after = (re.sub(ignored, "", "\n".join(side)).splitlines() for side in (frozen[label], lines))
        if before != after:
            changed += 1
            print("\n".join(list(difflib.unified_diff(before, after, label, "now", n=0, lineterm=""))[:12]))
    print(f"{changed} of {len(frozen)} reports changed")
    return int(changed > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("freeze", "check"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ignore", default="", metavar="PATTERN", help="leave out text that is meant to change")
    arguments = parser.parse_args()
    folder = arguments.folder.resolve()
    sys.exit(freeze(folder) if arguments.action == "freeze" else check(folder, arguments.ignore))
