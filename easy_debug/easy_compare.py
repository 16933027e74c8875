"""`compare_values` and `load_file`. Run with `python -m`, the same as `easy-debug compare`."""

import sys

from easy_debug.api import compare_values
from easy_debug.store.formats.detection import load_file

__all__ = ["compare_values", "load_file"]

if __name__ == "__main__":
    from easy_debug.cli.main import main

    sys.exit(main(["compare", *sys.argv[1:]]))
