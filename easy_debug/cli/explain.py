"""`easy-debug explain`."""

from __future__ import annotations

import argparse

from easy_debug.report.rule_help import explain_rule, list_rules


def main(arguments: argparse.Namespace) -> int:
    print(list_rules() if arguments.code is None else explain_rule(arguments.code))
    return 0
