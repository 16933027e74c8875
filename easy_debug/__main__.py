import sys

from easy_debug.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
