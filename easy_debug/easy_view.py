"""`python -m easy_debug.easy_view`, the same as `easy-debug view`."""

import sys

from easy_debug.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["view", *sys.argv[1:]]))
