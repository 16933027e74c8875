"""Fuzzes the file parsers: pip install atheris, then python tests/fuzz.py CORPUS -max_total_time=300.

Any input must be shown, or refused with an EasyDebugError, quickly and in little memory.
"""

import os
import sys
import tempfile

import atheris

with atheris.instrument_imports(include=["easy_debug"]):
    from easy_debug.analysis.commands.compare_files import compare_trees
    from easy_debug.analysis.options import Options
    from easy_debug.base.errors import EasyDebugError
    from easy_debug.report.view_file import view_tree
    from easy_debug.store.formats.detection import read_tree

PATH = os.path.join(tempfile.mkdtemp(), "input")


def one_input(data):
    with open(PATH, "wb") as file:
        file.write(data)
    try:
        tree = read_tree(PATH).value
    except EasyDebugError:
        return
    list(view_tree(tree))
    assert compare_trees(tree, read_tree(PATH).value, Options()).verdict != "different"


if __name__ == "__main__":
    atheris.Setup(sys.argv, one_input)
    atheris.Fuzz()
