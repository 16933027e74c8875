"""`easy-debug check`."""

from __future__ import annotations

import argparse

from easy_debug.api import check
from easy_debug.cli.output import flags, show


def main(arguments: argparse.Namespace) -> int:
    return show(check(arguments.run, detailed=arguments.detailed, **flags(arguments)), arguments)
