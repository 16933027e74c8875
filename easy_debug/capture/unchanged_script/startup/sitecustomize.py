"""Python imports this at its start, in each subprocess of a script under `easy-debug run`."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
try:
    # The subprocess may be any Python, with or without this package.
    if sys.version_info >= (3, 10) and importlib.util.find_spec("easy_debug"):
        importlib.import_module("easy_debug.capture.unchanged_script.subprocesses").take_over()
finally:
    # This file has hidden any other of its name.
    if importlib.machinery.PathFinder.find_spec(__name__):
        del sys.modules[__name__]
        importlib.import_module(__name__)
